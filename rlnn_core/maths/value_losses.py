"""Losses for a critic that predicts one number. The gradient flows to `values` alone."""

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.maths import kinks
from rlnn_core.maths.reductions import Reduce, reduce_tokens


def squared_value_loss(
    values: A,
    targets: A,
    mask: A | None = None,
    *,
    scale: float = 0.5,
    weights: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """weights · scale · (V − y)², reduced as by `aggregate`. All arrays have one shape.

    >>> import numpy as np
    >>> float(squared_value_loss(np.array([3.0]), np.array([1.0])))
    2.0
    """
    call = Call(values=values, targets=targets, weights=weights, mask=mask)
    errors, counted = read_errors(call, "targets")
    losses = call.setting("scale", scale, checks.POSITIVE) * errors * errors
    return call.result(reduce_weighted(call, losses, counted, reduce, denominator))


def huber_value_loss(
    values: A,
    targets: A,
    mask: A | None = None,
    *,
    delta: float = 1.0,
    weights: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """With e = V − y: ½e² where |e| ≤ δ, and otherwise δ · (|e| − ½δ) (Huber 1964).

    It is weighted and reduced as `squared_value_loss` is.

    >>> import numpy as np
    >>> float(huber_value_loss(np.array([3.0]), np.array([0.0])))
    2.5
    """
    call = Call(values=values, targets=targets, weights=weights, mask=mask)
    errors, counted = read_errors(call, "targets")
    losses = huber(call, errors, call.setting("delta", delta, checks.POSITIVE_LIMIT))
    return call.result(reduce_weighted(call, losses, counted, reduce, denominator))


def clipped_value_loss(
    values: A,
    old_values: A,
    returns: A,
    mask: A | None = None,
    clip_eps: float = 0.2,
    *,
    scale: float = 0.5,
    pessimistic: bool = True,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """PPO's clipped value loss, reduced as by `aggregate`. All arrays have one shape.

        scale · max((V − R)², (clip(V, V_old − ε, V_old + ε) − R)²)

    At a tie the gradient is that of the unclipped error. Without `pessimistic` only the clipped
    error is used. `clip_eps=math.inf` gives the plain squared loss.

    >>> import numpy as np
    >>> float(clipped_value_loss(np.ones(1), np.zeros(1), np.ones(1), clip_eps=0.5))
    0.125
    """
    call = Call(values=values, old_values=old_values, returns=returns, mask=mask)
    losses, _, counted = clipped_errors(call, clip_eps, scale, pessimistic)
    return call.result(reduce_tokens(call, losses, counted, reduce, denominator))


def clipped_errors(
    call: Call[object], clip_eps: object, scale: object, pessimistic: bool
) -> tuple[Array, Array, Array]:
    """Each position's loss, whether the clip removed its gradient, and the mask."""
    call.same_shape()
    xp, counted = call.xp, call.mask()
    clip_eps = call.setting("clip_eps", clip_eps, checks.LIMIT)
    new, old = call.variable("values", counted), call.constant("old_values", counted)
    target, fixed = call.constant("returns", counted), call.engine.stop_gradient(new)
    # Bounds around V_old leave V exact inside them; V_old + (V − V_old) may round and win the max.
    near = xp.minimum(xp.maximum(fixed, old - clip_eps), old + clip_eps)
    free, held = new - target, near - target
    # Sizes are compared, since both squares may overflow.
    pessimistic = checks.switch("pessimistic", pessimistic)
    follows = xp.abs(free) >= xp.abs(held) if pessimistic else near == fixed
    errors = xp.where(follows, free, held)
    losses = call.setting("scale", scale, checks.POSITIVE) * xp.square(errors)
    return losses, ~follows, counted


def huber(call: Call[object], errors: Array, delta: float | Array) -> Array:
    """Written with its slope as a constant factor, so that nothing large is squared."""
    slope = kinks.clip(call.xp, call.engine.stop_gradient(errors), -delta, delta)
    return slope * (errors - 0.5 * slope)


def reduce_weighted(
    call: Call[object], losses: Array, counted: Array, reduce: Reduce, denominator: object
) -> Array:
    if call.given("weights"):
        call.has_shape("weights", losses.shape)
        losses = losses * call.constant("weights", counted)
    return reduce_tokens(call, losses, counted, reduce, denominator)


def read_errors(call: Call[object], targets: str) -> tuple[Array, Array]:
    """`values` less the constant called `targets`, and the mask."""
    call.same_shape()
    counted = call.mask()
    return call.variable("values", counted) - call.constant(targets, counted), counted
