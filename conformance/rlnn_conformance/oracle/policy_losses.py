"""Policy losses. A surrogate is a tuple of its name and its settings."""

import math
from typing import Any

import numpy as np

from rlnn_conformance.oracle.balls import (
    Ball,
    Truth,
    clip,
    indicator,
    minimum,
    sigmoid,
    where,
)
from rlnn_conformance.oracle.distributions import softmax
from rlnn_conformance.oracle.kl import BOUND, estimate, ratio_of, sampler_weights
from rlnn_conformance.oracle.reductions import aggregate, masked
from rlnn_conformance.oracle.sums import total
from rlnn_conformance.oracle.tables import Table, counted
from rlnn_conformance.oracle.tokens import linear_log_probs

_OF_THE_LAYER = ("hidden", "weight", "token_ids", "bias", "temperature", "logit_cap")
Recipe = tuple[str, dict[str, float]]


def _clip_bounds(settings: dict[str, float]) -> tuple[float, float]:
    low, high = settings.get("clip_eps", 0.2), settings.get("clip_eps_high")
    return low, low if high is None else high


def _pessimistic(x: Ball, advantages: Ball, low: Ball, high: Ball) -> tuple[Ball, Truth]:
    """`x`, held back where the advantage pulls it past a bound, and where that is."""
    above, below = (x > high) & (advantages.value > 0), (x < low) & (advantages.value < 0)
    return where(above, high, where(below, low, x)), above | below


def _token_losses(
    surrogate: Recipe, ratio: Ball, advantages: Ball, log_probs: Ball
) -> tuple[Ball, Truth]:
    """The losses, and where the ratio was clipped."""
    name, settings = surrogate
    never = Truth(np.zeros(log_probs.shape, bool), np.zeros((), bool))
    if name == "Reinforce":
        return -advantages * log_probs, never
    if name == "LogRatioClip":
        return -advantages * ratio, never
    if name == "CISPO":
        least, most = settings.get("min_ratio", 0.0), settings.get("max_ratio", 5.0)
        weight = clip(ratio.held, least, most)
        return -weight * advantages * log_probs, never | (ratio < least) | (ratio > most)
    if name == "SAPO":
        taus = settings.get("tau_pos", 1.0), settings.get("tau_neg", 1.05)
        tau = np.where(advantages.value > 0, *taus)
        return -advantages * 4 / tau * sigmoid((ratio - 1) * tau), never
    low, high = _clip_bounds(settings)
    one = ratio.beside(1.0)
    lowest = one - low if low < math.inf else one.beside(-low)
    highest = one + high if high < math.inf else one.beside(high)
    ratio, clipped = _pessimistic(ratio, advantages, lowest, highest)
    if settings.get("dual_clip"):
        ratio = where(advantages.value < 0, minimum(ratio, settings["dual_clip"]), ratio)
    return -advantages * ratio, clipped


def policy_loss(
    log_probs: Ball,
    old_log_probs: Ball,
    advantages: Ball,
    mask: Table | None = None,
    surrogate: Recipe = ("RatioClip", {}),
    ratio: str = "token",
    advantages_per: str = "token",
    weights: Ball | None = None,
    ref_log_probs: Ball | None = None,
    kl_coef: float = 0.0,
    kl_estimator: str = "k3",
    kl_cap: float | None = None,
    bound: float = BOUND,
    loss_cap: float | None = None,
    **reduction: Any,
) -> tuple[Ball, ...]:
    """The loss, and then the metrics clip_fraction, approx_kl and count."""
    counts = counted(log_probs.shape, mask)
    if advantages_per == "row":
        advantages = advantages.unsqueezed().broadcast_to(log_probs.shape)
    log_ratios = gaps = log_probs - old_log_probs
    held_back = None
    if surrogate[0] == "LogRatioClip":
        low, high = _clip_bounds(surrogate[1])
        log_ratios, held_back = _pessimistic(gaps, advantages, gaps.beside(-low), gaps.beside(high))
    if ratio != "token":
        lengths = np.maximum(counts.sum(-1, keepdims=True), 1)
        of_row = total(masked(log_ratios, mask), -1, keepdims=True) / lengths
        log_ratios = of_row if ratio == "row" else of_row.held + (log_ratios - log_ratios.held)
    losses, clipped = _token_losses(surrogate, ratio_of(log_ratios, bound), advantages, log_probs)
    losses = losses if loss_cap is None else minimum(losses, loss_cap)
    losses = losses if weights is None else losses * weights
    if ref_log_probs is not None:
        kl = estimate(kl_estimator, log_probs - ref_log_probs, gaps, kl_cap, bound)
        losses = losses + kl_coef * kl
    return (
        aggregate(losses, mask, **reduction),
        aggregate(indicator(held_back or clipped, losses), mask),
        aggregate(estimate("k3", -gaps.held, gaps, None, bound), mask),
        Ball(float(counts.sum()), 0.0, losses.rounding),
    )


def clipped_policy_loss(**case: Any) -> tuple[Ball, ...]:
    settings: dict[str, float] = {
        k: case.pop(k) for k in ("clip_eps", "clip_eps_high", "dual_clip") if k in case
    }
    return policy_loss(**case, surrogate=("RatioClip", settings))


def linear_policy_loss(**case: Any) -> tuple[Ball, ...]:
    layer = {name: case.pop(name) for name in _OF_THE_LAYER if name in case}
    log_probs = linear_log_probs(**layer, mask=case.get("mask"))
    return policy_loss(log_probs[0] if isinstance(log_probs, tuple) else log_probs, **case)


def ppo_policy_loss(**case: Any) -> Ball:
    return clipped_policy_loss(**case)[0]


def decoupled_policy_loss(sampler_log_probs: Ball, max_weight: float = 5.0, **case: Any) -> Ball:
    old, mask = case["old_log_probs"], case.get("mask")
    weights, _ = sampler_weights(old, sampler_log_probs, mask, high=max_weight, outside="zero")
    return ppo_policy_loss(weights=weights, **case)


def reinforce_loss(log_probs: Ball, **case: Any) -> Ball:
    return policy_loss(log_probs, log_probs.held, surrogate=("Reinforce", {}), **case)[0]


def entropy_bonus(entropy: Ball, coef: float, mask: Table | None = None, **reduction: Any) -> Ball:
    return aggregate(-coef * entropy, mask, **reduction)


def _lower(q_values: Ball, twin_q_values: Ball | None) -> Ball:
    return q_values if twin_q_values is None else minimum(q_values, twin_q_values)


def sac_actor_loss(
    log_probs: Ball,
    q_values: Ball,
    alpha: float,
    mask: Table | None = None,
    twin_q_values: Ball | None = None,
    **reduction: Any,
) -> Ball:
    return aggregate(alpha * log_probs - _lower(q_values, twin_q_values), mask, **reduction)


def discrete_sac_actor_loss(
    logits: Ball,
    q_values: Ball,
    alpha: float,
    mask: Table | None = None,
    twin_q_values: Ball | None = None,
    **reduction: Any,
) -> Ball:
    policy = softmax(logits)
    costs = alpha * policy.log_probs - _lower(q_values, twin_q_values)
    return aggregate(total(policy.probs * costs, -1), mask, **reduction)


def td3_actor_loss(q_values: Ball, mask: Table | None = None, **reduction: Any) -> Ball:
    return aggregate(-q_values, mask, **reduction)
