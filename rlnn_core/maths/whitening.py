"""Zero mean and unit variance."""

import math
from typing import Literal, NamedTuple

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arguments.shortcut import are_shares, is_constant, shortcut
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.maths.magnitudes import gain_for
from rlnn_core.maths.reductions import count, never_zero, zero_masked

DEFAULT_EPS = 1e-8


def whiten(
    x: A,
    mask: A | None = None,
    *,
    ddof: int = 0,
    eps: float = DEFAULT_EPS,
    eps_on: Literal["variance", "std"] = "variance",
) -> A:
    """(x − mean) / √(variance + eps) over all n counted entries, and 0 where masked.

    With `eps_on="std"` the divisor is √variance + eps.
    The variance divides by n − `ddof`, which is 0 or 1. Equal values, and fewer than two, give
    exactly 0. The gradient flows to `x`, through the mean and variance too.

    >>> import numpy as np
    >>> whiten(np.array([1.0, 3.0, 100.0]), np.array([1, 1, 0])).round(4)
    array([-1.,  1.,  0.])
    """
    usual = mask is None and eps_on == "variance" and type(ddof) is int and ddof in (0, 1)
    if (
        usual
        and are_shares(eps)
        and is_constant(x)
        and (fused := shortcut("whiten", (x,), ddof, eps))
    ):
        return fused[0]  # type: ignore[no-any-return]
    call = Call(x=x, mask=mask)
    call.same_shape()
    counted = call.mask()
    return call.result(standardize(call, call.real("x", counted), counted, ddof, eps, eps_on))


def standardize(
    call: Call[object],
    x: Array,
    counted: Array,
    ddof: int,
    eps: float | Array = DEFAULT_EPS,
    eps_on: str = "variance",
) -> Array:
    """`whiten`, for an `x` that is already 0 wherever it does not count."""
    xp, eps = call.xp, call.setting("eps", eps, checks.NON_NEGATIVE)
    checks.choice("eps_on", eps_on, ("variance", "std"))
    floor = eps**0.5 if eps_on == "variance" else eps
    centred, variance, gain = spread(call, x, counted, ddof, floor)
    floor = floor * gain
    if eps_on == "variance":
        std = xp.sqrt(never_zero(xp, variance + floor * floor))
    else:
        root = xp.where(variance == 0, 0.0, xp.sqrt(never_zero(xp, variance)))
        std = never_zero(xp, root + floor)
    return zero_masked(xp, centred * (1.0 / std), counted)


class Spread(NamedTuple):
    """Of the counted entries times `gain`, a constant that keeps their squares in range."""

    centred: Array
    variance: Array
    gain: Array


def spread(
    call: Call[object], x: Array, counted: Array, ddof: int, floor: float | Array = 0.0
) -> Spread:
    """The gain keeps the square of `floor` from overflowing too."""
    xp, ddof = call.xp, checks.whole_number("ddof", ddof, most=1)
    if math.prod(x.shape) == 0:
        return Spread(x, xp.sum(x), xp.sum(x) + 1.0)
    n, fixed = never_zero(xp, count(xp, x, counted)), call.engine.stop_gradient(x)
    low = xp.min(fixed if counted is None else xp.where(counted, fixed, math.inf))
    high = xp.max(fixed if counted is None else xp.where(counted, fixed, -math.inf))
    gain = gain_for(xp, 0.5 * high - 0.5 * low + floor)
    shifted = zero_masked(xp, x - _nearest_zero(xp, low, high), counted) * gain
    centred = zero_masked(xp, shifted - xp.sum(shifted) / n, counted)
    return Spread(centred, xp.sum(centred * centred) / never_zero(xp, n - ddof), gain)


def _nearest_zero(xp: Namespace, low: Array, high: Array) -> Array:
    """The point of the counted values' range that is nearest 0.

    Subtracting it is exact for close values, so that the mean's rounding cannot pass for a spread.
    """
    return xp.where(low > 0, low, xp.where(high < 0, high, 0.0))
