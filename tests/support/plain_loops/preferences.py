"""Losses on preferences, one pair at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plain_loops.reductions import aggregate
from plain_loops.tables import Index, Table, fill


def log_sigmoid(z: float) -> float:
    return -math.log1p(math.exp(-z)) if z > 0 else z - math.log1p(math.exp(z))


def over_pairs(
    like: Table, loss: Callable[[Index], float], mask: Table | None = None, **reduction: Any
) -> Table:
    return aggregate(fill(like.shape, mask, loss), mask, **reduction)


def dpo_loss(
    chosen: Table,
    rejected: Table,
    ref_chosen: Table,
    ref_rejected: Table,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    robust: bool = False,
    **reduction: Any,
) -> Table:
    def loss(at: Index) -> float:
        z = beta * (chosen[at] - ref_chosen[at]) - beta * (rejected[at] - ref_rejected[at])
        right, flipped = -(1 - label_smoothing) * log_sigmoid(z), -label_smoothing * log_sigmoid(-z)
        return (right - flipped) / (1 - 2 * label_smoothing) if robust else right + flipped

    return over_pairs(chosen, loss, **reduction)


def ipo_loss(
    chosen: Table,
    rejected: Table,
    ref_chosen: Table,
    ref_rejected: Table,
    beta: float = 0.1,
    chosen_lengths: Table | None = None,
    rejected_lengths: Table | None = None,
    **reduction: Any,
) -> Table:
    def loss(at: Index) -> float:
        better, worse = chosen[at] - ref_chosen[at], rejected[at] - ref_rejected[at]
        if chosen_lengths is not None and rejected_lengths is not None:
            better, worse = better / (chosen_lengths[at] or 1), worse / (rejected_lengths[at] or 1)
        return (better - worse - 1 / (2 * beta)) ** 2

    return over_pairs(chosen, loss, **reduction)


def simpo_loss(
    chosen: Table,
    rejected: Table,
    beta: float = 2.0,
    margin: float = 0.5,
    label_smoothing: float = 0.0,
    **reduction: Any,
) -> Table:
    def loss(at: Index) -> float:
        z = beta * chosen[at] - beta * rejected[at] - margin
        return -(1 - label_smoothing) * log_sigmoid(z) - label_smoothing * log_sigmoid(-z)

    return over_pairs(chosen, loss, **reduction)


def orpo_loss(
    chosen: Table,
    rejected: Table,
    odds_weight: float = 0.1,
    nll_weight: float = 1.0,
    **reduction: Any,
) -> Table:
    def log_odds(log_prob: float) -> float:
        return log_prob - math.log(-math.expm1(min(log_prob, -1e-7)))

    def loss(at: Index) -> float:
        ranking = log_sigmoid(log_odds(chosen[at]) - log_odds(rejected[at]))
        return -nll_weight * chosen[at] - odds_weight * ranking

    return over_pairs(chosen, loss, **reduction)


def kto_loss(
    log_probs: Table,
    ref_log_probs: Table,
    desirable: Table,
    beta: float = 0.1,
    kl: float = 0.0,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    **reduction: Any,
) -> Table:
    def loss(at: Index) -> float:
        z = beta * (log_probs[at] - ref_log_probs[at] - max(kl, 0))
        if desirable[at]:
            return desirable_weight / (1 + math.exp(z))
        return undesirable_weight / (1 + math.exp(-z))

    return over_pairs(log_probs, loss, **reduction)


def bradley_terry_loss(
    chosen: Table,
    rejected: Table,
    margin: Table | float = 0.0,
    center_coef: float = 0.0,
    **reduction: Any,
) -> Table:
    margins = np.broadcast_to(margin, chosen.shape)

    def loss(at: Index) -> float:
        ranking = log_sigmoid(chosen[at] - rejected[at] - margins[at])
        return center_coef * (chosen[at] + rejected[at]) ** 2 - ranking

    return over_pairs(chosen, loss, **reduction)
