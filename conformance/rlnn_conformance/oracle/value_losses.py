"""Losses for a critic."""

from typing import Any

import numpy as np

from rlnn_conformance.oracle.balls import Ball, Truth, clip, indicator, square, where
from rlnn_conformance.oracle.distributions import softmax
from rlnn_conformance.oracle.reductions import aggregate
from rlnn_conformance.oracle.sums import total
from rlnn_conformance.oracle.tables import Table, counted


def _reduced(
    losses: Ball, mask: Table | None = None, weights: Ball | None = None, **reduction: Any
) -> Ball:
    return aggregate(losses if weights is None else losses * weights, mask, **reduction)


def _metrics(clipped: Truth, values: Ball, mask: Table | None) -> tuple[Ball, Ball]:
    count = Ball(float(counted(values.shape, mask).sum()), 0.0, values.rounding)
    return aggregate(indicator(clipped, values), mask), count


def _huber(error: Ball, delta: float) -> Ball:
    """Its slope is continuous, so neither side of 0 or of ±δ needs a doubt."""
    size = where(error.value < 0, -error, error)
    if (within := size.value <= delta).all():  # Also where δ is infinite.
        return square(error) / 2
    return where(within, square(error) / 2, delta * (size - delta / 2))


def squared_value_loss(values: Ball, targets: Ball, scale: float = 0.5, **rest: Any) -> Ball:
    return _reduced(scale * square(values - targets), **rest)


def huber_value_loss(values: Ball, targets: Ball, delta: float = 1.0, **rest: Any) -> Ball:
    losses = _huber(error := values - targets, delta)
    # As ½q² + δ(|error| − q), with q the lesser of |error| and δ, its slope is q + δ − δ.
    slack = Ball(
        0.0, delta * error.rounding.relative if np.isfinite(delta) else 0.0, error.rounding
    )
    return _reduced(losses.made_from((losses, lambda g: g), (error, lambda g: g * slack)), **rest)


def huber_with_metrics(
    values: Ball, old_values: Ball, returns: Ball, delta: float = 1.0, **rest: Any
) -> tuple[Ball, ...]:
    beyond = _metrics(abs(values - returns) > delta, values, rest.get("mask"))
    return huber_value_loss(values, returns, delta, **rest), *beyond


def clipped_with_metrics(
    values: Ball,
    old_values: Ball,
    returns: Ball,
    clip_eps: float = 0.2,
    scale: float = 0.5,
    pessimistic: bool = True,
    **rest: Any,
) -> tuple[Ball, ...]:
    change = values - old_values
    free = square(values - returns)
    held = square(old_values + clip(change, -clip_eps, clip_eps) - returns)
    outside = abs(change) > clip_eps
    clipped = outside & (held > free) if pessimistic else outside
    # Inside the clip the two errors are one, and a program may use either's rounding.
    losses = scale * where(clipped, held, where(outside.holds, free, held))
    return _reduced(losses, **rest), *_metrics(clipped, values, rest.get("mask"))


def clipped_value_loss(**case: Any) -> Ball:
    return clipped_with_metrics(**case)[0]


def categorical_value_loss(logits: Ball, target_probs: Ball, **rest: Any) -> Ball:
    # A library of distributions holds probabilities as their logarithms, which rounds small ones.
    p = target_probs.value
    size = np.abs(p * np.log(np.where(p > 0, p, 1.0)))
    target_probs = target_probs.widened(size * target_probs.rounding.relative)
    return _reduced(-total(target_probs * softmax(logits).log_probs, -1), **rest)


def quantile_value_loss(
    quantiles: Ball,
    target_quantiles: Ball,
    fractions: Ball | None = None,
    delta: float = 1.0,
    **rest: Any,
) -> Ball:
    count = quantiles.shape[-1]
    taus = (fractions or quantiles.beside((np.arange(count) + 0.5) / count)).unsqueezed()
    gaps = target_quantiles.unsqueezed(-2) - quantiles.unsqueezed()
    losses = where(gaps < 0.0, 1 - taus, taus) * (_huber(gaps, delta) if delta else abs(gaps))
    return _reduced(total(losses, (-2, -1)) / target_quantiles.shape[-1], **rest)
