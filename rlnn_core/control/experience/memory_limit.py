"""Refusing a replay buffer that would run the machine out of memory hours later."""

from contextlib import suppress
from pathlib import Path

from rlnn_core.errors import ConfigError, require_extra

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def require_room(transitions: int, bytes_each: int) -> None:
    needed, present = transitions * bytes_each, memory_limit()
    if needed > present:
        raise ConfigError(
            f"buffer_size={transitions} needs {needed / 1e9:,.1f} GB, at {bytes_each:,} bytes a "
            f"transition, but this machine has {present / 1e9:,.1f} GB; "
            f"buffer_size={present // 2 // bytes_each} would take half of it"
        )


def memory_limit() -> int:
    require_extra("train", "psutil")
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)
