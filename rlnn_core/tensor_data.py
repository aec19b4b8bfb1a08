"""`TensorData`: an array that belongs to no framework."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine.registry import engine_of, load_backend
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, ShapeError, TracingError

_REAL_KINDS = "biuf"


class TensorData:
    """Numbers in host memory, with a shape. It has no arithmetic and no gradients.

    Every rlnn function accepts it and then returns it, having checked its values. `data` is a
    number, nested lists, or any backend's array (on any device, needing a gradient or not), and is
    copied. `shape` lays it out afresh, row by row. `dtype` is a NumPy dtype: floats may round to
    it, but any other change of a value is refused.

    >>> TensorData([1, 2, 3, 4], (2, 2)).numpy()
    array([[1., 2.],
           [3., 4.]], dtype=float32)
    """

    __slots__ = ("_array",)
    __hash__ = None  # type: ignore[assignment]
    _array: HostArray

    def __init__(
        self,
        data: object,
        shape: int | Sequence[int] | None = None,
        *,
        dtype: npt.DTypeLike = np.float32,
    ) -> None:
        array = _converted(_read(data), dtype)
        if shape is not None:
            sizes = _sizes(shape)
            if math.prod(sizes) != array.size:
                raise ShapeError(
                    f"shape {sizes} holds {math.prod(sizes)} values, but data has {array.size}"
                )
            array = array.reshape(sizes)
        self._array = array

    @classmethod
    def zeros(cls, shape: int | Sequence[int]) -> TensorData:
        return wrap(np.zeros(_sizes(shape), np.float32))

    @classmethod
    def ones(cls, shape: int | Sequence[int]) -> TensorData:
        return wrap(np.ones(_sizes(shape), np.float32))

    @classmethod
    def from_native(cls, array: object) -> TensorData:
        """A copy of any backend's array that keeps its dtype. bfloat16 widens to float32."""
        source = _read(array)
        return cls(source, dtype=source.dtype)

    def to_native(self, backend: str, *, device: object = None) -> Array:
        """A copy as an array of `backend`, such as `"torch"`."""
        engine = load_backend(backend)
        array = engine.from_numpy(self._array)
        return array if device is None else engine.to_device(array, device)

    def numpy(self) -> HostArray:
        """The underlying array itself, not a copy."""
        return self._array

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._array.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._array.dtype

    @property
    def ndim(self) -> int:
        return self._array.ndim

    @property
    def numel(self) -> int:
        return self._array.size

    @property
    def is_empty(self) -> bool:
        return self._array.size == 0

    def __float__(self) -> float:
        if self.numel != 1:
            raise ShapeError(f"only one value converts to a float, but the shape is {self.shape}")
        return float(self._array.item())

    def __array__(self, dtype: npt.DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.array(self._array, dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __reduce__(self) -> tuple[object, ...]:
        return TensorData.from_native, (self._array,)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, TensorData):
            return NotImplemented
        return np.array_equal(self._array, other._array, equal_nan=True)

    def __repr__(self) -> str:
        values = np.array2string(self._array, separator=", ", prefix="TensorData(")
        return f"TensorData({values}, shape={self.shape}, dtype={self.dtype})"


def wrap(array: HostArray) -> TensorData:
    """A `TensorData` around a fresh result, without the copy and the checks."""
    data = TensorData.__new__(TensorData)
    data._array = np.asarray(array)
    return data


def _read(data: object) -> HostArray:
    host = _on_host(data)
    try:
        array = np.asarray(host)
    except ValueError as error:
        raise ShapeError(f"data is not rectangular: {error}") from error
    if array.dtype.kind not in _REAL_KINDS:
        raise ArgumentTypeError(
            f"data must hold real numbers, but this {type(data).__name__} holds {array.dtype}"
        )
    return array


def _on_host(data: object) -> object:
    if isinstance(data, (list, tuple)):
        plain = not data or isinstance(data[0], (int, float))
        return data if plain else [_on_host(item) for item in data]
    engine = engine_of(data)
    if engine is None:
        return data
    if not engine.is_concrete(data):
        raise TracingError(
            "data is being traced and has no values; convert it outside the compiler"
        )
    return engine.to_numpy(engine.stop_gradient(data))


def _converted(source: HostArray, dtype: npt.DTypeLike) -> HostArray:
    """A C-ordered copy as `dtype`. Floats may round, but no value may turn into another."""
    try:
        target = np.dtype(dtype)
    except TypeError as error:
        raise ArgumentTypeError(f"dtype must be a NumPy dtype, got {dtype!r}") from error
    if target.kind not in _REAL_KINDS:
        raise ArgumentTypeError(f"dtype must be bool, an integer or a float, got {target}")
    with np.errstate(over="ignore", invalid="ignore"):
        array = np.array(source, dtype=target, order="C")
        if source.dtype == target:
            return array
        if source.dtype.kind == target.kind == "f":
            lost = np.isinf(array) & np.isfinite(source)
        else:
            lost = (array != source) | (array.astype(source.dtype) != source)
    if lost.any():
        raise ArgumentValueError(
            f"data holds {source[lost].flat[0]}, which {target} cannot; "
            f"pass dtype={source.dtype.name!r} to keep it"
        )
    return array


def _sizes(shape: Any) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    except TypeError as error:
        raise ArgumentTypeError(f"shape must be whole numbers, got {shape!r}") from error
    if any(size < 0 for size in sizes):
        raise ShapeError(f"shape must not be negative, got {sizes}")
    return sizes
