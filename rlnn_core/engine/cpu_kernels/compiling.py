"""Compiling a kernel with numba, once for each set of dtypes, and keeping it on disk."""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeAlias

import numba
import numpy as np
from numba import extending

Decorator: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]

intrinsic: Decorator = extending.intrinsic
_register: Any = extending.register_jitable
_njit: Callable[..., Any] = numba.njit
helper: Decorator = _register(error_model="numpy", forceinline=True)
summing: Decorator = _register(error_model="numpy", fastmath={"reassoc"})
"""A helper whose sums may be reordered, and so vectorised."""

index = np.uint64
FLOAT32, FLOAT64 = np.dtype("f"), np.dtype("d")
FLAGS = frozenset(np.dtype(x) for x in ("?", "f", "d", "i4", "i8"))

_KEPT: list[Any] = []
"""An entry point's code lives only as long as its dispatcher."""


@cache
def compiled(kernel: Callable[..., Any], layout: str, *dtypes: np.dtype[Any]) -> Callable[..., Any]:
    """`layout` has a letter for each argument. The call itself checks no types.

    `i` is a flat input, whose dtype is the next of `dtypes`. `o` is a flat output and `x` a number,
    both of the first dtype. `n` is a whole number and `p` an address.
    """
    real, inputs = numba.from_dtype(dtypes[0]), map(numba.from_dtype, dtypes)
    plain = {"o": numba.types.Array(real, 1, "C"), "x": real, "n": numba.int64, "p": numba.uintp}
    signature = tuple(
        # As read-only, so that those arrays and writable ones share their code.
        numba.types.Array(next(inputs), 1, "C", readonly=True) if kind == "i" else plain[kind]
        for kind in layout
    )
    options = {"nogil": True, "error_model": "numpy"}
    try:
        made = _njit([signature], cache=True, **options)(kernel)
    except (RuntimeError, OSError):  # A read-only install with nowhere to keep the cache.
        made = _njit([signature], **options)(kernel)
    entry: Callable[..., Any] = made.overloads[signature].entry_point
    _KEPT.append(made)
    return entry
