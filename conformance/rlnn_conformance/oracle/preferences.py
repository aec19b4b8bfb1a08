"""Losses on preferences."""

from typing import Any

import numpy as np

from rlnn_conformance.oracle.balls import (
    Ball,
    Number,
    exp,
    expm1,
    log,
    minimum,
    sigmoid,
    square,
    where,
)
from rlnn_conformance.oracle.reductions import aggregate
from rlnn_conformance.oracle.tables import Table

SUREST = -1e-7
"""What a mean log-prob is held to inside its odds' denominator."""


def _surprise(z: Ball) -> Ball:
    """−log σ(z). Either side's formula is right, and each is taken where it cannot overflow."""
    behind = z.value < 0
    return where(behind, -z, 0.0) + log(1 + exp(where(behind, z, -z)))


def _smoothed(z: Ball, smoothing: float) -> Ball:
    return (1 - smoothing) * _surprise(z) + smoothing * _surprise(-z)


def dpo_loss(
    chosen: Ball,
    rejected: Ball,
    ref_chosen: Ball,
    ref_rejected: Ball,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    robust: bool = False,
    **reduction: Any,
) -> Ball:
    z = beta * ((chosen - ref_chosen) - (rejected - ref_rejected))
    if not robust:
        return aggregate(_smoothed(z, label_smoothing), **reduction)
    flips = z.beside(label_smoothing)
    unbiased = ((1 - flips) * _surprise(z) - flips * _surprise(-z)) / (1 - 2 * flips)
    return aggregate(unbiased, **reduction)


def ipo_loss(
    chosen: Ball,
    rejected: Ball,
    ref_chosen: Ball,
    ref_rejected: Ball,
    beta: float = 0.1,
    chosen_lengths: Table | int = 1,
    rejected_lengths: Table | int = 1,
    **reduction: Any,
) -> Ball:
    better = (chosen - ref_chosen) / np.maximum(chosen_lengths, 1)
    worse = (rejected - ref_rejected) / np.maximum(rejected_lengths, 1)
    return aggregate(square(better - worse - 1 / (2 * beta)), **reduction)


def simpo_loss(
    chosen: Ball,
    rejected: Ball,
    beta: float = 2.0,
    margin: float = 0.5,
    label_smoothing: float = 0.0,
    **reduction: Any,
) -> Ball:
    return aggregate(_smoothed(beta * (chosen - rejected) - margin, label_smoothing), **reduction)


def orpo_loss(
    chosen: Ball,
    rejected: Ball,
    odds_weight: float = 0.1,
    nll_weight: float = 1.0,
    **reduction: Any,
) -> Ball:
    chosen_misses, rejected_misses = (log(-expm1(minimum(m, SUREST))) for m in (chosen, rejected))
    log_odds_ratio = (chosen - rejected) - (chosen_misses - rejected_misses)
    return aggregate(nll_weight * -chosen + odds_weight * _surprise(log_odds_ratio), **reduction)


def kto_loss(
    log_probs: Ball,
    ref_log_probs: Ball,
    desirable: Table,
    beta: float = 0.1,
    kl: float = 0.0,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    **reduction: Any,
) -> Ball:
    gain = log_probs - ref_log_probs - max(kl, 0.0)
    value = sigmoid(beta * where(desirable, gain, -gain))
    weights = np.where(desirable, desirable_weight, undesirable_weight)
    return aggregate(weights * (1 - value), **reduction)


def bradley_terry_loss(
    chosen: Ball,
    rejected: Ball,
    margin: Number = 0.0,
    center_coef: float = 0.0,
    **reduction: Any,
) -> Ball:
    losses = _surprise(chosen - rejected - margin)
    if center_coef:
        losses = losses + center_coef * square(chosen + rejected)
    return aggregate(losses, **reduction)
