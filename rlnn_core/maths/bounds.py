"""The bounds of a box of actions."""

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array
from rlnn_core.errors import ArgumentValueError


def read_bounds(
    call: Call[object], low: object, high: object
) -> tuple[float | Array, float | Array]:
    """Each is a number, or an array with one entry for each of the action's dimensions."""
    call.needs_axis("the action's dimensions")
    lowest, highest = _bound(call, "low", low), _bound(call, "high", high)
    if isinstance(lowest, float) and isinstance(highest, float):
        ordered = lowest < highest
    else:
        ordered = not call.checking or bool(np.all(call.engine.to_numpy(lowest < highest)))
    if not ordered:
        raise ArgumentValueError(f"low must be below high, got {low} and {high}")
    return lowest, highest


def _bound(call: Call[object], name: str, value: object) -> float | Array:
    if checks.is_number(value) or not checks.has_shape(value) or len(value.shape) == 0:
        return call.setting(name, value, checks.FINITE)
    call.add(name, value)
    call.has_shape(name, call.shape[-1:])
    return call.constant(name)
