"""Critics that predict a distribution of returns, as atoms or quantiles along the last axis."""

import math

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A
from rlnn_core.errors import ArgumentValueError, ShapeError
from rlnn_core.maths import kinks
from rlnn_core.maths.distributions import read_logits
from rlnn_core.maths.reductions import Reduce, widen
from rlnn_core.maths.targets import backup
from rlnn_core.maths.value_losses import huber, reduce_weighted


def categorical_target(
    rewards: A, next_logits: A, *, terminated: A, v_min: float, v_max: float, gamma: float = 0.99
) -> A:
    """C51's target probabilities (Bellemare et al. 2017), on atoms evenly spaced over the range.

    Each atom z moves to clip(r + γ · z, v_min, v_max), and its mass is split linearly between its
    two neighbours. `next_logits` is [..., atoms], for the chosen action. It has no gradient.

    >>> import numpy as np
    >>> reward, logits = np.array([0.25]), np.zeros((1, 2))
    >>> categorical_target(reward, logits, terminated=np.ones(1), v_min=0, v_max=1)
    array([[0.75, 0.25]])
    """
    call = Call(rewards=rewards, next_logits=next_logits, terminated=terminated)
    xp, atoms = call.xp, call.with_last_axis("next_logits", "the atoms")[-1]
    call.same_shape("terminated")
    low, high = (
        checks.number("v_min", v_min, checks.FINITE),
        checks.number("v_max", v_max, checks.FINITE),
    )
    if atoms < 2:
        raise ShapeError(f"next_logits needs at least two atoms on its last axis, got {atoms}")
    if low >= high:
        raise ArgumentValueError(f"v_min must be below v_max, got {low} and {high}")
    ends = call.flags("terminated")
    logits = call.constant("next_logits", ~ends[..., None], allow="finite or -inf")
    places = xp.astype(call.engine.arange(atoms, logits), logits.dtype)
    spacing = (high - low) / (atoms - 1)
    moved = backup(call, xp.broadcast_to(low + spacing * places, logits.shape), ends, gamma)
    landing = kinks.clip(xp, (moved - low) / spacing, 0.0, atoms - 1.0)
    shares = kinks.at_least(xp, 1.0 - xp.abs(landing[..., None, :] - places[:, None]), 0.0)
    masses = xp.exp(call.engine.log_softmax(logits))
    return call.result(xp.sum(shares * masses[..., None, :], axis=-1))


def categorical_value_loss(
    logits: A,
    target_probs: A,
    mask: A | None = None,
    *,
    weights: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """The cross-entropy −Σ target · log softmax(logits) over the last axis.

    `mask` and `weights` lack that axis. The gradient flows to `logits` alone.

    >>> import numpy as np
    >>> round(float(categorical_value_loss(np.zeros((1, 2)), np.array([[1.0, 0.0]]))), 4)
    0.6931
    """
    call = Call(logits=logits, target_probs=target_probs, weights=weights, mask=mask)
    call.same_shape("target_probs")
    xp, (log_probs, counted) = call.xp, read_logits(call)
    target = call.constant("target_probs", widen(counted))
    unused = xp.logical_and(target == 0, log_probs == -math.inf)
    losses = -xp.sum(target * xp.where(unused, 0.0, log_probs), axis=-1)
    return call.result(reduce_weighted(call, losses, counted, reduce, denominator))


def quantile_target(rewards: A, next_quantiles: A, *, terminated: A, gamma: float = 0.99) -> A:
    """`td_target` for each of `next_quantiles`, [..., quantiles]. It has no gradient.

    >>> import numpy as np
    >>> quantile_target(np.ones(1), np.array([[0.0, 2.0]]), terminated=np.zeros(1), gamma=0.5)
    array([[1., 2.]])
    """
    call = Call(rewards=rewards, next_quantiles=next_quantiles, terminated=terminated)
    call.with_last_axis("next_quantiles", "the quantiles")
    call.same_shape("terminated")
    ends = call.flags("terminated")
    return call.result(backup(call, call.constant("next_quantiles", ~ends[..., None]), ends, gamma))


def quantile_value_loss(
    quantiles: A,
    target_quantiles: A,
    mask: A | None = None,
    *,
    fractions: A | None = None,
    delta: float = 1.0,
    weights: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """Quantile regression (Dabney et al. 2018), with u_ij = y_j − θ_i:

        Σ_i mean_j |τ_i − 1[u_ij < 0]| · Huber_δ(u_ij)

    The two arrays may differ in their last axis, which `mask` and `weights` lack. `fractions` holds
    τ, in the shape of `quantiles`; by default they are evenly spaced midpoints. The Huber term is
    not divided by δ, and δ = 0 means |u|. The gradient flows to `quantiles` alone.

    >>> import numpy as np
    >>> float(quantile_value_loss(np.zeros((1, 2)), np.array([[2.0]]), delta=0))
    2.0
    """
    call = Call(
        quantiles=quantiles,
        target_quantiles=target_quantiles,
        fractions=fractions,
        weights=weights,
        mask=mask,
    )
    xp, batch = call.xp, call.without_last_axis("the quantiles")
    targets = call.with_last_axis("target_quantiles", "the quantiles", batch)[-1]
    call.same_shape("fractions")
    call.has_shape("mask", batch)
    delta, counted = checks.number("delta", delta, checks.NON_NEGATIVE), call.mask()
    own = call.variable("quantiles", widen(counted))
    gaps = call.constant("target_quantiles", widen(counted))[..., None, :] - own[..., None]
    if fractions is None:
        tau = (xp.astype(call.engine.arange(call.shape[-1], own), own.dtype) + 0.5) / call.shape[-1]
    else:
        tau = call.constant("fractions", widen(counted))
    sizes = huber(call, gaps, delta) if delta > 0 else kinks.absolute(xp, gaps)
    pairs = xp.where(gaps < 0, 1.0 - tau[..., None], tau[..., None]) * sizes
    losses = xp.sum(xp.sum(pairs, axis=-1), axis=-1) / targets
    return call.result(reduce_weighted(call, losses, counted, reduce, denominator))
