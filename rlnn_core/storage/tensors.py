"""Named arrays in one versioned safetensors file."""

import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import CheckpointError, DivergedError, require_extra
from rlnn_core.storage.files import replace_file, require_version

FORMAT_VERSION = 1
_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


def write_tensors(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """Refuses NaN and +inf, so that a diverged model never replaces a good one. −inf is a mask."""
    require_extra("train", "safetensors")
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    for name, array in arrays.items():
        if array.size and not array.max() < np.inf:
            raise DivergedError(f"{name} is not finite, so nothing was saved in {path.parent}")

    def write(partial: Path) -> None:
        partial.touch()
        usual_mode = partial.stat().st_mode  # safetensors would let only the owner read it.
        contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
        try:
            save_file(contiguous, partial, {"format_version": str(FORMAT_VERSION)})
        except SafetensorError as error:
            raise OSError(str(error)) from error
        partial.chmod(usual_mode)

    replace_file(path, write)


def read_tensors(
    path: Path, wanted: Callable[[str], bool] = lambda name: True
) -> dict[str, HostArray]:
    """Views of the file, so that loading a replay buffer takes no second buffer's memory."""
    require_extra("train", "safetensors")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
            version = (file.metadata() or {}).get("format_version", "")
            number = int(version) if version.isdecimal() else None
            require_version(path, number, FORMAT_VERSION, CheckpointError)
        return {name: x for name, x in mapped(path) if wanted(name)}
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (SafetensorError, KeyError) as error:
        raise CheckpointError(f"{path} is cut short, or is not safetensors: {error}") from error


def mapped(path: Path) -> Iterator[tuple[str, HostArray]]:
    content = np.asarray(np.memmap(path, np.uint8, "c"))
    start = 8 + int(content[:8].view("<u8")[0])
    for name, entry in json.loads(content[8:start].tobytes()).items():
        if name != "__metadata__":
            first, last = entry["data_offsets"]
            stored = content[start + first : start + last].view(_DTYPES[entry["dtype"]])
            yield name, stored.reshape(entry["shape"])
