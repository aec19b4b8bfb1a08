"""Functions with a kink, built from `where` because each framework's own gradient there differs.

At a tie the gradient stays with `x`, and a NaN in `x` comes through.
"""

from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace

MAX_LOG_RATIO = 20.0


def at_most(xp: Namespace, x: Array, high: float | Array) -> Array:
    return xp.where(x > high, high, x)


def at_least(xp: Namespace, x: Array, low: float | Array) -> Array:
    return xp.where(x < low, low, x)


def clip(xp: Namespace, x: Array, low: float | Array, high: float | Array) -> Array:
    return at_most(xp, at_least(xp, x, low), high)


def bound_log_ratio(xp: Namespace, log_ratio: Array) -> Array:
    """Within ±20, so that `exp` stays finite in float32. Beyond that the gradient is 0."""
    return clip(xp, log_ratio, -MAX_LOG_RATIO, MAX_LOG_RATIO)


def relu(xp: Namespace, x: Array) -> Array:
    """The exception to the rule for ties: by custom its gradient at 0 is 0."""
    return xp.where(x <= 0, 0.0, x)


def minimum(xp: Namespace, x: Array, other: Array) -> Array:
    """Here a NaN in either comes through."""
    return xp.where(xp.logical_or(other < x, xp.isnan(other)), other, x)


def absolute(xp: Namespace, x: Array) -> Array:
    """Its gradient at 0 is 0."""
    return xp.where(x < 0, -x, relu(xp, x))
