"""Losses for actors that climb a critic. Keep the critic's weights out of the actor's optimiser."""

import math
from collections.abc import Callable

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.maths import kinks
from rlnn_core.maths.distributions import expectation, read_logits
from rlnn_core.maths.reductions import Reduce, reduce_tokens, widen, zero_masked


def sac_actor_loss(
    log_probs: A,
    q_values: A,
    mask: A | None = None,
    *,
    alpha: float,
    twin_q_values: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """α · log π − min(Q, twin Q) at a reparameterised action (Haarnoja et al. 2018).

    Arrays have one shape. The gradient flows to `log_probs` and to the lower Q, which at a tie is
    `q_values`, and never to `alpha`.

    >>> import numpy as np
    >>> float(sac_actor_loss(np.array([-1.0]), np.array([2.0]), alpha=0.5))
    -2.5
    """
    call = Call(log_probs=log_probs, q_values=q_values, twin_q_values=twin_q_values, mask=mask)
    call.same_shape()
    alpha, counted = call.setting("alpha", alpha, checks.NON_NEGATIVE), call.mask()
    losses = alpha * call.variable("log_probs", counted) - _lower_q(call, call.variable, counted)
    return call.result(reduce_tokens(call, losses, counted, reduce, denominator))


def discrete_sac_actor_loss(
    logits: A,
    q_values: A,
    mask: A | None = None,
    *,
    alpha: float,
    twin_q_values: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """Σ π · (α · log π − min(Q, twin Q)) over the last axis (Christodoulou 2019).

    `mask` lacks that axis. The gradient flows to `logits` alone.

    >>> import numpy as np
    >>> float(discrete_sac_actor_loss(np.zeros((1, 2)), np.array([[1.0, 3.0]]), alpha=0.0))
    -2.0
    """
    call = Call(logits=logits, q_values=q_values, twin_q_values=twin_q_values, mask=mask)
    call.same_shape("q_values", "twin_q_values")
    xp, alpha = call.xp, call.setting("alpha", alpha, checks.NON_NEGATIVE)
    log_probs, counted = read_logits(call)
    lower = _lower_q(call, call.constant, widen(counted))
    losses = expectation(
        xp, log_probs, alpha * xp.where(log_probs == -math.inf, 0.0, log_probs) - lower
    )
    losses = zero_masked(xp, losses, counted)
    return call.result(reduce_tokens(call, losses, counted, reduce, denominator))


def td3_actor_loss(
    q_values: A,
    mask: A | None = None,
    *,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """−Q(s, π(s)), the deterministic policy gradient (Silver et al. 2014; Fujimoto et al. 2018).

    >>> import numpy as np
    >>> float(td3_actor_loss(np.array([1.0, 3.0])))
    -2.0
    """
    call = Call(q_values=q_values, mask=mask)
    call.same_shape()
    counted = call.mask()
    losses = -call.variable("q_values", counted)
    return call.result(reduce_tokens(call, losses, counted, reduce, denominator))


def _lower_q(call: Call[object], read: Callable[[str, Array], Array], counted: Array) -> Array:
    first = read("q_values", counted)
    if not call.given("twin_q_values"):
        return first
    return kinks.minimum(call.xp, first, read("twin_q_values", counted))
