"""Named arrays in one versioned safetensors file."""

from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import CheckpointError, DivergedError, require_extra
from rlnn_core.storage.files import replace_file, require_version

FORMAT_VERSION = 1


def write_tensors(path: Path, arrays: Mapping[str, HostArray]) -> None:
    """Refuses a non-finite value, so that a diverged model never replaces a good one."""
    require_extra("train", "safetensors")
    from safetensors import SafetensorError
    from safetensors.numpy import save_file

    for name, array in arrays.items():
        if array.size and not (np.isfinite(array.min()) and np.isfinite(array.max())):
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
    require_extra("train", "safetensors")
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "numpy") as file:  # type: ignore[no-untyped-call, unused-ignore]
            version = (file.metadata() or {}).get("format_version", "")
            number = int(version) if version.isdecimal() else None
            require_version(path, number, FORMAT_VERSION, CheckpointError)
            return {name: file.get_tensor(name) for name in filter(wanted, file.keys())}
    except OSError as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    except (SafetensorError, TypeError) as error:
        raise CheckpointError(f"{path} is cut short, or is not safetensors: {error}") from error
