"""Offering a call to a fused kernel before its arguments are prepared, which can cost more."""

from collections.abc import Sequence

from rlnn_core.arrays import Array
from rlnn_core.engine import numpy_engine
from rlnn_core.engine.registry import engine_of
from rlnn_core.tensor_data import TensorData, wrap


def shortcut(name: str, arrays: Sequence[Array], *settings: object) -> Sequence[Array] | None:
    """The kernel's outputs, or None if the shared maths must check the call and compute it."""
    if type(arrays[0]) is not TensorData:
        engine = engine_of(arrays[0])
        return None if engine is None else engine.fused(name, arrays, settings)
    views = [x._array for x in arrays if type(x) is TensorData]
    if len(views) < len(arrays):
        return None
    outputs = numpy_engine.ENGINE.on_host(name, views, settings)
    return outputs and [wrap(x) for x in outputs]


def is_constant(x: object) -> bool:
    """A function that has a gradient may take a shortcut only with such an input."""
    return type(x) is TensorData or ((engine := engine_of(x)) is not None and engine.is_constant(x))


def are_shares(first: object, second: object = 0.0) -> bool:
    """Whether they are plain floats in [0, 1], as a kernel takes γ and λ."""
    return type(first) is float is type(second) and 0.0 <= first <= 1.0 and 0.0 <= second <= 1.0


def is_limit(value: object) -> bool:
    return type(value) is float and value >= 0.0


def along_rows(mask: object, axis: object) -> bool:
    return mask is None and type(axis) is int and axis == -1
