"""A handler for XLA's foreign function interface."""

from functools import partial
from typing import Any

import numba
import numpy as np

from rlnn_core.engine.cpu_kernels.compiling import helper, kept_on_disk
from rlnn_core.engine.cpu_kernels.elementwise import pointer
from rlnn_core.engine.cpu_kernels.scans import gae_into, gae_step_by_step
from rlnn_jax.kernels.xla_layout import (
    API_MINOR,
    ARGUMENTS,
    DATA,
    DIMS,
    EXTENSION,
    METADATA,
    METADATA_KIND,
    RANK,
    RESULTS,
    TRAITS,
    VERSION,
)

_array: Any = numba.carray  # type: ignore[attr-defined]
_cfunc: Any = numba.cfunc


@helper
def _word(address: int, offset: int) -> Any:
    return _array(pointer(address), offset + 1, np.int64)[offset]


@helper
def _data(buffers: int, which: int, size: int, dtype: Any) -> Any:
    return _array(pointer(_word(_word(buffers, which), DATA)), size, dtype)


def _gae(frame: int) -> int:
    """Returns no error. XLA first calls it with an extension, to ask for its version."""
    extension = _word(frame, EXTENSION)
    if extension != 0 and _array(pointer(extension), 3, np.int32)[2] == METADATA_KIND:
        metadata = _array(pointer(_word(extension, METADATA)), TRAITS + 1, np.int32)
        metadata[VERSION], metadata[VERSION + 1], metadata[TRAITS] = 0, API_MINOR, 0
        return 0
    given, results = _word(frame, ARGUMENTS), _word(frame, RESULTS)
    lead = _word(given, 0)
    shape = _array(pointer(_word(lead, DIMS)), _word(lead, RANK), np.int64)
    size, settings = shape.prod(), _data(given, 5, 2, np.float32)
    arrays = (
        _data(given, 0, size, np.float32),
        _data(given, 1, size, np.float32),
        _data(given, 2, size, np.float32),
        _data(given, 3, size, np.bool_),
        _data(given, 4, size, np.bool_),
        _data(results, 0, size, np.float32),
        _data(results, 1, size, np.float32),
    )
    if not gae_into(arrays, settings[0], settings[1], shape[-1]):
        gae_step_by_step(arrays, settings[0], settings[1], shape[-1])
    return 0


GAE = kept_on_disk(partial(_cfunc, "int64(int64)", error_model="numpy"), _gae)
