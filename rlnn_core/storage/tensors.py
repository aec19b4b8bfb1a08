"""Named arrays in one versioned safetensors file."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import CheckpointError, DivergedError, RlnnError, require_extra
from rlnn_core.storage.files import replace_file, require_version

FORMAT_VERSION = 1
_DTYPES = {"BOOL": "?", "BF16": "<u2"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)
}


class OnDisk(NamedTuple):
    """One array of a safetensors file. bfloat16 comes as its 16 bits."""

    path: Path
    offset: int
    dtype: str
    shape: tuple[int, ...]

    def view(self, content: HostArray | None = None) -> HostArray:
        """Without the file's `content`, what is read counts as memory only while the view lasts."""
        content = content_of(self.path) if content is None else content
        size = math.prod(self.shape) * np.dtype(self.dtype).itemsize
        return content[self.offset : self.offset + size].view(self.dtype).reshape(self.shape)


def content_of(path: Path) -> HostArray:
    """Each of these keeps the file open, so views that last should share one."""
    return np.asarray(np.memmap(path, np.uint8, "c"))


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


def read_tensors(path: Path) -> dict[str, HostArray]:
    """Views of the file, so that loading a replay buffer takes no second buffer's memory."""
    return _viewed(path, find_tensors(path))


def find_tensors(path: Path) -> dict[str, OnDisk]:
    """In a file that `write_tensors` wrote."""
    metadata, arrays = on_disk(path, CheckpointError)
    version = metadata.get("format_version", "")
    require_version(
        path, int(version) if version.isdecimal() else None, FORMAT_VERSION, CheckpointError
    )
    return arrays


def as_float32(array: HostArray) -> HostArray:
    """A copy of what `mapped` gave. NumPy has no bfloat16, which is the top half of a float32."""
    wide = (array.astype("<u4") << 16).view("<f4") if array.dtype == np.uint16 else array
    return np.array(wide, np.float32, order="C")


def mapped(path: Path, error: type[RlnnError]) -> tuple[dict[str, str], dict[str, HostArray]]:
    """Any safetensors file's metadata, and views of its arrays."""
    metadata, arrays = on_disk(path, error)
    return metadata, _viewed(path, arrays)


def on_disk(path: Path, error: type[RlnnError]) -> tuple[dict[str, str], dict[str, OnDisk]]:
    """Any safetensors file's metadata, and the places of its arrays.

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
        length = path.stat().st_size
    except OSError as cause:
        raise error(f"cannot read {path}: {cause}") from cause
    except SafetensorError as cause:
        raise error(f"{path} is cut short, or is not safetensors: {cause}") from cause
    for name, kind, _ in layout:
        if kind not in _DTYPES:
            raise error(f"{name} in {path} is of type {kind}, which rlnn cannot read")
    sizes = [math.prod(shape) * np.dtype(_DTYPES[kind]).itemsize for _, kind, shape in layout]
    # safetensors opens a file only if its arrays, in this order, run to its end with no gap.
    start, arrays = length - sum(sizes), {}
    for (name, kind, shape), size in zip(layout, sizes, strict=True):
        arrays[name] = OnDisk(path, start, _DTYPES[kind], tuple(shape))
        start += size
    return metadata, arrays


def _viewed(path: Path, arrays: Mapping[str, OnDisk]) -> dict[str, HostArray]:
    content = content_of(path)
    return {name: x.view(content) for name, x in arrays.items()}
