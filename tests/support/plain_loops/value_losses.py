"""Losses for a critic."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from plain_loops.distributions import log_softmax
from plain_loops.reductions import aggregate
from plain_loops.tables import Index, Table, clamp, counted, fill


def _reduced(
    shape: tuple[int, ...],
    loss: Callable[[Index], float],
    mask: Table | None = None,
    weights: Table | None = None,
    **reduction: Any,
) -> Table:
    losses = fill(shape, mask, lambda at: loss(at) * (1.0 if weights is None else weights[at]))
    return aggregate(losses, mask, **reduction)


def _metrics(shape: tuple[int, ...], clipped: Callable[[Index], float], mask: Any) -> list[Table]:
    return [_reduced(shape, clipped, mask), np.array(float(len(counted(shape, mask))))]


def _huber(error: float, delta: float) -> float:
    return error**2 / 2 if abs(error) <= delta else delta * (abs(error) - delta / 2)


def squared_value_loss(values: Table, targets: Table, scale: float = 0.5, **rest: Any) -> Table:
    return _reduced(values.shape, lambda at: scale * (values[at] - targets[at]) ** 2, **rest)


def huber_value_loss(values: Table, targets: Table, delta: float = 1.0, **rest: Any) -> Table:
    return _reduced(values.shape, lambda at: _huber(values[at] - targets[at], delta), **rest)


def huber_with_metrics(
    values: Table, old_values: Table, returns: Table, delta: float = 1.0, **rest: Any
) -> tuple[Table, ...]:
    beyond = _metrics(
        values.shape, lambda at: abs(values[at] - returns[at]) > delta, rest.get("mask")
    )
    return huber_value_loss(values, returns, delta, **rest), *beyond


def clipped_with_metrics(
    values: Table,
    old_values: Table,
    returns: Table,
    clip_eps: float = 0.2,
    scale: float = 0.5,
    pessimistic: bool = True,
    **rest: Any,
) -> tuple[Table, ...]:
    def errors(at: Index) -> tuple[float, float]:
        near = old_values[at] + clamp(values[at] - old_values[at], -clip_eps, clip_eps)
        return float(values[at] - returns[at]) ** 2, float(near - returns[at]) ** 2

    def loss(at: Index) -> float:
        return scale * (max(errors(at)) if pessimistic else errors(at)[1])

    def clipped(at: Index) -> float:
        plain, held = errors(at)
        return bool(abs(values[at] - old_values[at]) > clip_eps) and (
            held > plain or not pessimistic
        )

    return _reduced(values.shape, loss, **rest), *_metrics(values.shape, clipped, rest.get("mask"))


def clipped_value_loss(**case: Any) -> Table:
    return clipped_with_metrics(**case)[0]


def categorical_value_loss(logits: Table, target_probs: Table, **rest: Any) -> Table:
    def loss(at: Index) -> float:
        pairs = zip(target_probs[at], log_softmax(logits[at]), strict=True)
        return -math.fsum(target * log_prob for target, log_prob in pairs)

    return _reduced(logits.shape[:-1], loss, **rest)


def quantile_value_loss(
    quantiles: Table,
    target_quantiles: Table,
    fractions: Table | None = None,
    delta: float = 1.0,
    **rest: Any,
) -> Table:
    def loss(at: Index) -> float:
        total = 0.0
        for i, quantile in enumerate(quantiles[at]):
            tau = (2 * i + 1) / (2 * quantiles.shape[-1]) if fractions is None else fractions[at][i]
            for target in target_quantiles[at]:
                gap = float(target - quantile)
                total += abs(tau - (gap < 0)) * (_huber(gap, delta) if delta else abs(gap))
        return total / len(target_quantiles[at])

    return _reduced(quantiles.shape[:-1], loss, **rest)
