"""Named arrays in one versioned safetensors file."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import CheckpointError, DivergedError, RlnnError, require_extra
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
    metadata, arrays = mapped(path, CheckpointError)
    version = metadata.get("format_version", "")
    require_version(
        path, int(version) if version.isdecimal() else None, FORMAT_VERSION, CheckpointError
    )
    return {name: x for name, x in arrays.items() if wanted(name)}


def as_float32(array: HostArray) -> HostArray:
    """A copy of what `mapped` gave. NumPy has no bfloat16, which is the top half of a float32."""
    wide = (array.astype("<u4") << 16).view("<f4") if array.dtype == np.uint16 else array
    return np.array(wide, np.float32, order="C")


def mapped(path: Path, error: type[RlnnError]) -> tuple[dict[str, str], dict[str, HostArray]]:
    """Any safetensors file's metadata, and views of its arrays. bfloat16 comes as its 16 bits.

    safetensors reads and checks the layout. Its `get_tensor` is not used, because for NumPy that
    copies each array into memory and refuses bfloat16.
    """
    require_extra("train", "safetensors")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
            metadata = file.metadata() or {}
            slices = {name: file.get_slice(name) for name in file.offset_keys()}
            layout = [(name, x.get_dtype(), x.get_shape()) for name, x in slices.items()]
        content = np.asarray(np.memmap(path, np.uint8, "c"))
    except OSError as cause:
        raise error(f"cannot read {path}: {cause}") from cause
    except SafetensorError as cause:
        raise error(f"{path} is cut short, or is not safetensors: {cause}") from cause
    for name, kind, _ in layout:
        if kind not in _DTYPES:
            raise error(f"{name} in {path} is of type {kind}, which rlnn cannot read")
    sizes = [math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize for _, kind, shape in layout]
    # safetensors opens a file only if its arrays, in this order, run to its end with no gap.
    start, arrays = len(content) - sum(sizes), {}
    for (name, kind, shape), size in zip(layout, sizes, strict=True):
        arrays[name] = content[start : start + size].view(_DTYPES[kind]).reshape(shape)
        start += size
    return metadata, arrays
