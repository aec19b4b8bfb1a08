"""Refusing at once a size that would run the machine out of memory, perhaps hours later."""

import os
from contextlib import suppress
from pathlib import Path

from rlnn_core.errors import ConfigError, require_extra

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
_BYTES_A_TRAINED_WEIGHT = 16
"""In float32: itself, its gradient, and Adam's two moments."""


def require_memory(needed: int, settings: str, advice: str = "lower it") -> None:
    """`needed` is a floor, so that nothing is refused that could have run."""
    if needed > (present := memory_limit()):
        raise ConfigError(
            f"{settings} needs {min(needed, 10**300) / 1e9:,.1f} GB, but this machine has "
            f"{present / 1e9:,.1f} GB; {advice}"
        )


def require_room_to_train(weights: int, settings: str) -> None:
    require_memory(weights * _BYTES_A_TRAINED_WEIGHT, settings)


def require_room(transitions: int, bytes_each: int) -> None:
    half = memory_limit() // 2 // bytes_each
    advice = f"at {bytes_each:,} bytes a transition, buffer_size={half} would take half of it"
    require_memory(transitions * bytes_each, f"buffer_size={transitions}", advice)


def memory_limit() -> int:
    require_extra("train", "psutil")
    import psutil

    limits = [psutil.virtual_memory().total]
    for path in _CONTAINER_LIMITS:
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def share_gpus() -> None:
    """Before JAX starts, or it reserves three quarters of a GPU that other processes need."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
