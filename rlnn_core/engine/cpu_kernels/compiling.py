"""Compiling a kernel with numba, once for each set of dtypes, and keeping it on disk."""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from types import FunctionType
from typing import Any, Protocol, TypeAlias, TypeVar

import numba
import numpy as np
from llvmlite import ir
from numba import extending, types

T = TypeVar("T")
Real: TypeAlias = np.floating[Any]
"""A number of the kernel's float dtype."""
Kernel: TypeAlias = Callable[..., bool | None]
"""It writes to its outputs, and returns False if they are not to be used."""


class Context(Protocol):
    """All that rlnn asks of the context that numba gives an intrinsic."""

    def get_value_type(self, kind: types.Type, /) -> ir.Type: ...


Values: TypeAlias = Sequence[ir.Value]
Typed: TypeAlias = tuple[object, Callable[[Context, ir.IRBuilder, Any, Values], ir.Value]]
"""What an intrinsic returns: its signature, and the function that emits its code."""

intrinsic: Callable[[Callable[..., Typed]], Callable[..., Any]] = extending.intrinsic
_njit: Callable[..., Callable[[Kernel], Kernel]] = numba.njit
helper = extending.register_jitable(error_model="numpy", forceinline=True)
fusing = extending.register_jitable(error_model="numpy", forceinline=True, fastmath={"contract"})
"""A helper whose products and sums may be fused, and rounded once."""
summing = extending.register_jitable(error_model="numpy", fastmath={"reassoc"})
"""A helper whose sums may be reordered, and so vectorised."""

index = np.uint64
FLOAT32, FLOAT64 = np.dtype("f"), np.dtype("d")
FLAGS = frozenset(np.dtype(x) for x in ("?", "f", "d", "i4", "i8"))

_KEPT: list[Kernel] = []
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
def compiled(kernel: Kernel, layout: str, *dtypes: np.dtype[Any]) -> Kernel:
    """`layout` has a letter for each argument. The call itself checks no types.

    `i` is a flat input, whose dtype is the next of `dtypes`. `o` is a flat output and `x` a number,
    both of the first dtype. `n` is a whole number and `p` an address.
    """
    real, inputs = numba.from_dtype(dtypes[0]), map(numba.from_dtype, dtypes)
    plain = {"o": types.Array(real, 1, "C"), "x": real, "n": numba.int64, "p": numba.uintp}
    signature = tuple(
        # As read-only, so that those arrays and writable ones share their code.
        types.Array(next(inputs), 1, "C", readonly=True) if kind == "i" else plain[kind]
        for kind in layout
    )
    made = kept_on_disk(partial(_njit, [signature], nogil=True, error_model="numpy"), kernel)
    _KEPT.append(made)
    return _entry_point(made, signature) or made


def _entry_point(dispatcher: Any, signature: tuple[types.Type, ...]) -> Kernel | None:
    """The code behind a dispatcher, which is quicker to call. numba does not promise to show it."""
    try:
        entry: Kernel = dispatcher.overloads[signature].entry_point
    except (AttributeError, LookupError, TypeError):
        return None
    return entry
