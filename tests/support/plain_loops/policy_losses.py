"""Policy losses. A surrogate is a tuple of its name and its settings."""

import math
from typing import Any

import numpy as np

from plain_loops.distributions import log_softmax
from plain_loops.kl import estimate, sampler_weights
from plain_loops.reductions import aggregate
from plain_loops.tables import Index, Table, bounded, clamp, counted, fill, rows
from plain_loops.tokens import linear_log_probs

Recipe = tuple[str, dict[str, float]]


def _clip_bounds(settings: dict[str, float]) -> tuple[float, float]:
    low = settings.get("clip_eps", 0.2)
    return low, settings.get("clip_eps_high") or low


def _token_loss(
    surrogate: Recipe, ratio: float, held_ratio: float, advantage: float, log_prob: float
) -> tuple[float, bool]:
    """The loss, and whether the ratio was clipped."""
    name, settings = surrogate
    if name == "Reinforce":
        return -advantage * log_prob, False
    if name == "LogRatioClip":
        return -advantage * ratio, False
    if name == "CISPO":
        weight = clamp(held_ratio, settings.get("min_ratio", 0.0), settings.get("max_ratio", 5.0))
        return -weight * advantage * log_prob, weight != held_ratio
    if name == "SAPO":
        tau = settings.get("tau_pos", 1.0) if advantage > 0 else settings.get("tau_neg", 1.05)
        return -advantage * 4 / tau / (1 + math.exp(-tau * (ratio - 1))), False
    low, high = _clip_bounds(settings)
    gain = min(ratio * advantage, clamp(ratio, 1 - low, 1 + high) * advantage)
    if settings.get("dual_clip") and advantage < 0:
        gain = max(gain, settings["dual_clip"] * advantage)
    return -gain, (advantage > 0 and ratio > 1 + high) or (advantage < 0 and ratio < 1 - low)


def policy_loss(
    log_probs: Table,
    old_log_probs: Table,
    advantages: Table,
    held: dict[str, Any],
    mask: Table | None = None,
    surrogate: Recipe = ("RatioClip", {}),
    ratio: str = "token",
    advantages_per: str = "token",
    weights: Table | None = None,
    ref_log_probs: Table | None = None,
    kl_coef: float = 0.0,
    kl_estimator: str = "k3",
    kl_cap: float | None = None,
    **reduction: Any,
) -> tuple[Table, ...]:
    """The loss, and then the metrics clip_fraction, approx_kl and count."""
    losses, clipped, drift = np.zeros((3, *log_probs.shape))

    def advantage(at: Index) -> float:
        return float(advantages[at if advantages_per == "token" else at[:-1]])

    def log_ratio(source: Table, at: Index) -> float:
        gap = float(source[at] - old_log_probs[at])
        if surrogate[0] != "LogRatioClip" or advantage(at) == 0:
            return gap
        low, high = _clip_bounds(surrogate[1])
        return min(gap, high) if advantage(at) > 0 else max(gap, -low)

    for row in rows(log_probs.shape, mask):
        now = [log_ratio(log_probs, at) for at in row]
        before = [log_ratio(held["log_probs"], at) for at in row]
        for t, at in enumerate(row):
            fixed = before[t] if ratio == "token" else sum(before) / len(row)
            moving = sum(now) / len(row) if ratio == "row" else fixed + now[t] - before[t]
            own, gap = float(log_probs[at]), float(log_probs[at] - old_log_probs[at])
            loss, clipped[at] = _token_loss(
                surrogate, math.exp(bounded(moving)), math.exp(bounded(fixed)), advantage(at), own
            )
            clipped[at] = clipped[at] or now[t] != gap
            losses[at] = loss * (1.0 if weights is None else weights[at])
            if ref_log_probs is not None:
                x = own - float(ref_log_probs[at])
                losses[at] += kl_coef * estimate(kl_estimator, x, gap, kl_cap)
            drift[at] = math.exp(bounded(gap)) - 1 - bounded(gap)
    count = np.array(float(len(counted(losses.shape, mask))))
    return (
        aggregate(losses, mask, **reduction),
        aggregate(clipped, mask),
        aggregate(drift, mask),
        count,
    )


def clipped_policy_loss(held: dict[str, Any], **case: Any) -> tuple[Table, ...]:
    settings: dict[str, float] = {
        k: case.pop(k) for k in ("clip_eps", "clip_eps_high", "dual_clip") if k in case
    }
    return policy_loss(**case, held=held, surrogate=("RatioClip", settings))


def linear_policy_loss(held: dict[str, Any], **case: Any) -> tuple[Table, ...]:
    names = ("hidden", "weight", "token_ids", "bias", "temperature", "logit_cap")

    def log_probs(given: dict[str, Any]) -> Table:
        layer = {name: given[name] for name in names if name in given}
        return linear_log_probs(**layer, held=held, mask=case.get("mask"))[0]

    rest = {name: x for name, x in case.items() if name not in names}
    return policy_loss(log_probs(case), **rest, held={**held, "log_probs": log_probs(held)})


def ppo_policy_loss(held: dict[str, Any], **case: Any) -> Table:
    return clipped_policy_loss(held, **case)[0]


def decoupled_policy_loss(
    sampler_log_probs: Table, held: dict[str, Any], max_weight: float = 5.0, **case: Any
) -> Table:
    old, mask = case["old_log_probs"], case.get("mask")
    weights, _ = sampler_weights(old, sampler_log_probs, mask, high=max_weight, outside="zero")
    return ppo_policy_loss(held, weights=weights, **case)


def reinforce_loss(log_probs: Table, held: dict[str, Any], **case: Any) -> Table:
    return policy_loss(log_probs, log_probs, held=held, surrogate=("Reinforce", {}), **case)[0]


def entropy_bonus(
    entropy: Table, coef: float, mask: Table | None = None, **reduction: Any
) -> Table:
    return aggregate(fill(entropy.shape, mask, lambda at: -coef * entropy[at]), mask, **reduction)


def sac_actor_loss(
    log_probs: Table,
    q_values: Table,
    alpha: float,
    mask: Table | None = None,
    twin_q_values: Table | None = None,
    **reduction: Any,
) -> Table:
    twin = q_values if twin_q_values is None else twin_q_values
    losses = fill(
        q_values.shape, mask, lambda at: alpha * log_probs[at] - min(q_values[at], twin[at])
    )
    return aggregate(losses, mask, **reduction)


def discrete_sac_actor_loss(
    logits: Table,
    q_values: Table,
    alpha: float,
    mask: Table | None = None,
    twin_q_values: Table | None = None,
    **reduction: Any,
) -> Table:
    twin = q_values if twin_q_values is None else twin_q_values

    def loss(at: Index) -> float:
        actions = zip(log_softmax(logits[at]), q_values[at], twin[at], strict=True)
        return math.fsum(
            math.exp(lp) * (alpha * lp - min(a, b)) for lp, a, b in actions if lp != -math.inf
        )

    return aggregate(fill(logits.shape[:-1], mask, loss), mask, **reduction)


def td3_actor_loss(q_values: Table, mask: Table | None = None, **reduction: Any) -> Table:
    return aggregate(fill(q_values.shape, mask, lambda at: -q_values[at]), mask, **reduction)
