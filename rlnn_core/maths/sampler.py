"""Corrections for a sampler whose probabilities differ from the trainer's."""

from typing import Generic, Literal, NamedTuple

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths import kinks
from rlnn_core.maths.reductions import never_zero, row_lengths, zero_masked


class SamplerWeights(NamedTuple, Generic[A]):
    """What `sampler_weights` returns.

    - `weights`: one for each token, and 0 where masked. Pass them to `policy_loss`.
    - `effective_sample_size`: (Σw)² / Σw², as a number of tokens or of rows.
    """

    weights: A
    effective_sample_size: A


def sampler_weights(
    old_log_probs: A,
    sampler_log_probs: A,
    mask: A | None = None,
    *,
    level: Literal["token", "row"] = "token",
    low: float = 0.0,
    high: float = 2.0,
    outside: Literal["clip", "zero"] = "clip",
) -> SamplerWeights[A]:
    """Importance weights exp(old_log_probs − sampler_log_probs), or their product over each row.

    A weight outside [low, high] is clipped (truncated importance sampling; Ionides 2008) or made 0
    (masked importance sampling). Nothing receives a gradient.

    >>> import numpy as np
    >>> sampler_weights(np.array([-1.0, -1.0]), np.array([-1.0, -9.0])).weights
    array([1., 2.])
    """
    call = Call(old_log_probs=old_log_probs, sampler_log_probs=sampler_log_probs, mask=mask)
    call.same_shape()
    checks.choice("level", level, ("token", "row"))
    checks.choice("outside", outside, ("clip", "zero"))
    low, high = (
        checks.number("low", low, checks.NON_NEGATIVE),
        checks.number("high", high, checks.LIMIT),
    )
    if low > high:
        raise ArgumentValueError(f"low must not be above high, got {low} and {high}")
    xp, counted = call.xp, call.mask()
    gap = call.constant("old_log_probs", counted) - call.constant("sampler_log_probs", counted)
    token_gap, samples = gap, counted
    if level == "row":
        call.needs_axis("level='row'")
        gap, samples = (
            xp.sum(gap, axis=-1, keepdims=True),
            row_lengths(xp, gap, counted)[..., None] > 0,
        )
    weights = xp.exp(kinks.bound_log_ratio(xp, gap))
    if outside == "clip":
        weights = kinks.clip(xp, weights, low, high)
    else:
        weights = xp.where(xp.logical_or(weights < low, weights > high), 0.0, weights)
    weights = zero_masked(xp, weights, samples)
    # Only a limit can take the weights so far from 1 that their squares leave the range.
    unit = min(max(low, 1.0), high)
    shares = weights if unit in (0.0, 1.0) else weights / unit
    size = xp.square(xp.sum(shares)) / never_zero(xp, xp.sum(shares * shares))
    if level == "row":
        weights = zero_masked(xp, weights * xp.ones_like(token_gap), counted)
    return SamplerWeights(call.result(weights), call.result(size))


MAX_BEHAVIOR_WEIGHT = 5.0


def behavior_weights(
    proximal_log_probs: A,
    behavior_log_probs: A,
    mask: A | None = None,
    most: float = MAX_BEHAVIOR_WEIGHT,
) -> SamplerWeights[A]:
    """Those of `decoupled_policy_loss`."""
    return sampler_weights(proximal_log_probs, behavior_log_probs, mask, high=most, outside="zero")
