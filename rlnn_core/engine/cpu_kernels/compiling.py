"""Compiling a kernel with numba, once for each set of dtypes, and keeping it on disk."""

import hashlib
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, TypeAlias, TypeVar

import numba
import numpy as np
from numba import extending

T = TypeVar("T")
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

_SOURCES = sorted(Path(__file__).parent.glob("[a-z]*.py"))
_DIGEST = hashlib.sha256(b"".join(x.read_bytes() for x in _SOURCES)).hexdigest()[:16]
"""Taken on import, so that it describes the code in memory even if the files change later."""


def kept_on_disk(jit: Callable[..., Callable[..., T]], kernel: Callable[..., object]) -> T:
    """`jit(cache=True)(kernel)`, compiled afresh after a change to any file in this folder.

    numba notices a change to the kernel's own file, but not to the helpers that it inlines. It
    files code under the kernel's name, so the name gains a digest of them all.
    """
    renamed = FunctionType(kernel.__code__, kernel.__globals__)
    renamed.__qualname__ = f"{kernel.__qualname__}_{_DIGEST}"
    try:
        return jit(cache=True)(renamed)
    except (RuntimeError, OSError):  # A read-only install with nowhere to keep the cache.
        return jit(cache=False)(kernel)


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
    made = kept_on_disk(partial(_njit, [signature], nogil=True, error_model="numpy"), kernel)
    entry: Callable[..., Any] = made.overloads[signature].entry_point
    _KEPT.append(made)
    return entry
