"""The part of the array API standard that the shared maths calls, as a type."""

import builtins
from collections.abc import Sequence
from typing import Protocol, TypeAlias

from rlnn_core.arrays import Array

Shape: TypeAlias = tuple[int, ...]


class _Unary(Protocol):
    def __call__(self, x: Array, /) -> Array: ...


class _Binary(Protocol):
    def __call__(self, x: Array, other: Array, /) -> Array: ...


class _Reduction(Protocol):
    def __call__(
        self, x: Array, /, *, axis: int | Shape | None = None, keepdims: bool = False
    ) -> Array: ...


class Namespace(Protocol):
    """An engine's `xp`, as its callers see it. A name or keyword that is not here is a type error.

    So the maths cannot come to need more of every engine unnoticed. An engine declares its own
    `xp` as it likes, since no framework's stubs follow the standard to the letter.
    """

    bool: object
    int32: object
    int64: object
    float32: object

    abs: _Unary
    ceil: _Unary
    cos: _Unary
    exp: _Unary
    expm1: _Unary
    isnan: _Unary
    log: _Unary
    matrix_transpose: _Unary
    sin: _Unary
    sqrt: _Unary
    square: _Unary
    tanh: _Unary

    logaddexp: _Binary
    logical_and: _Binary
    logical_or: _Binary
    maximum: _Binary
    minimum: _Binary
    searchsorted: _Binary

    any: _Reduction
    argmax: _Reduction
    count_nonzero: _Reduction
    max: _Reduction
    mean: _Reduction
    min: _Reduction
    sum: _Reduction

    def asarray(self, number: float, /) -> Array: ...
    def ones_like(self, x: Array, /, *, dtype: object = None) -> Array: ...
    def zeros_like(self, x: Array, /, *, dtype: object = None) -> Array: ...
    def astype(self, x: Array, dtype: object, /, *, copy: builtins.bool = True) -> Array: ...
    def result_type(self, *dtypes: object) -> object: ...

    def clip(self, x: Array, low: float | None, high: float | None, /) -> Array: ...
    def where(self, condition: Array, x: Array, otherwise: Array, /) -> Array: ...

    def broadcast_to(self, x: Array, shape: Shape, /) -> Array: ...
    def concat(self, arrays: Sequence[Array], /, *, axis: int) -> Array: ...
    def moveaxis(self, x: Array, source: int, destination: int, /) -> Array: ...
    def permute_dims(self, x: Array, axes: Shape, /) -> Array: ...
    def reshape(self, x: Array, shape: Shape, /) -> Array: ...
    def stack(self, arrays: Sequence[Array], /, *, axis: int = 0) -> Array: ...

    def argsort(self, x: Array, /, *, axis: int = -1, stable: builtins.bool = True) -> Array: ...
    def cumulative_sum(self, x: Array, /, *, axis: int) -> Array: ...
    def sort(self, x: Array, /, *, axis: int = -1) -> Array: ...
    def take(self, x: Array, indices: Array, /, *, axis: int) -> Array: ...
    def take_along_axis(self, x: Array, indices: Array, /, *, axis: int) -> Array: ...
