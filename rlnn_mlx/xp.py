"""`mlx.core` as an array API namespace: the places where it departs from the standard.

No shim can mend `&` and `|`, which under vmap overrun memory if only one side is mapped. So
the shared maths uses `logical_and` and `logical_or`.
"""

import builtins
import math
from typing import Any

import mlx.core as mx

bool = mx.bool_

_SUM_BLOCK = 128
MOST_PLAIN_COPIES = 1024
"""The gradient of up to so many copies is within about 1e-5 even when added left to right."""


def __getattr__(name: str) -> Any:
    member = globals()[name] = getattr(mx, name)
    return member


def astype(x: mx.array, dtype: mx.Dtype, /, *, copy: builtins.bool = True) -> mx.array:
    return x.astype(dtype)


def argmax(x: mx.array, /, *, axis: int) -> mx.array:
    """Signed, where MLX's own would wrap on subtraction, and defined for an empty batch."""
    if x.size == 0 and x.shape[axis] > 0:
        return mx.sum(mx.zeros(x.shape, mx.int32), axis=axis)
    return mx.argmax(x, axis=axis).astype(mx.int32)


def argsort(x: mx.array, /, *, axis: int = -1, stable: builtins.bool = True) -> mx.array:
    """MLX's sort is always stable."""
    return mx.argsort(x, axis=axis)


def searchsorted(ordered: mx.array, values: mx.array, /) -> mx.array:
    """By bisection, since MLX's own cannot be mapped over the sorted array."""
    below = mx.zeros(values.shape, mx.int32)
    for bit in reversed(range(ordered.size.bit_length())):
        probe = below + (1 << bit)
        inside = probe <= ordered.size
        smaller = mx.take(ordered, mx.where(inside, probe, 1) - 1) < values
        below = mx.where(mx.logical_and(inside, smaller), probe, below)
    return below


def sum(x: mx.array, /, *, axis: int | None = None, keepdims: builtins.bool = False) -> mx.array:
    """Adds in blocks. MLX's CPU sum runs left to right, and is 1% out after a million terms."""
    size = x.size if axis is None else x.shape[axis]
    if size <= _SUM_BLOCK or x.size == 0:
        return mx.sum(x, axis=axis, keepdims=keepdims)
    rows = x.reshape(-1) if axis is None else mx.moveaxis(x, axis, -1)
    blocks = math.ceil(size / _SUM_BLOCK)
    padded = mx.pad(rows, [(0, 0)] * (rows.ndim - 1) + [(0, blocks * _SUM_BLOCK - size)])
    total = sum(mx.sum(padded.reshape(*rows.shape[:-1], blocks, _SUM_BLOCK), axis=-1), axis=-1)
    if not keepdims:
        return total
    return total.reshape([1] * x.ndim) if axis is None else mx.expand_dims(total, axis)


def broadcast_to(x: mx.array, shape: tuple[int, ...], /) -> mx.array:
    """Makes many copies in blocks, because the gradient of a broadcast is MLX's own sum."""
    if math.prod(shape) > MOST_PLAIN_COPIES * x.size:
        x = x.reshape((1,) * (len(shape) - x.ndim) + x.shape)
        for axis, size in enumerate(shape):
            x = _repeated(x, axis, size) if x.shape[axis] == 1 else x
    return mx.broadcast_to(x, shape)


def _repeated(x: mx.array, axis: int, size: int) -> mx.array:
    """`x`, whose `axis` has length 1, with `size` copies along it."""
    before, after = x.shape[:axis], x.shape[axis + 1 :]
    if size <= _SUM_BLOCK:
        return mx.broadcast_to(x, (*before, size, *after))
    blocks = math.ceil(size / _SUM_BLOCK)
    copies = _repeated(mx.expand_dims(_repeated(x, axis, blocks), axis + 1), axis + 1, _SUM_BLOCK)
    joined = copies.reshape(*before, blocks * _SUM_BLOCK, *after)
    return joined[(*[slice(None)] * axis, slice(size))]
