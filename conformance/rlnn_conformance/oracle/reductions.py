"""Sums, means and whitening."""

import numpy as np

from rlnn_conformance.oracle.balls import Ball, sqrt, square, where
from rlnn_conformance.oracle.sums import total
from rlnn_conformance.oracle.tables import Table, counted


def masked(x: Ball, mask: Table | None) -> Ball:
    return x if mask is None else where(counted(x.shape, mask), x, 0.0)


def aggregate(
    x: Ball,
    mask: Table | None = None,
    reduce: str = "token_mean",
    denominator: float | None = None,
) -> Ball:
    terms, counts = masked(x, mask), counted(x.shape, mask)
    if reduce == "none":
        return terms
    if reduce == "row_mean":
        terms = total(terms, -1) / np.maximum(counts.sum(-1), 1)
    if denominator is None:
        denominator = 1 if reduce == "sum" else int(loss_denominator(counts, reduce))
    return total(terms) / (denominator or 1)


def whiten(
    x: Ball, mask: Table | None = None, ddof: int = 0, eps: float = 1e-8, eps_on: str = "variance"
) -> Ball:
    values = x.value[counted(x.shape, mask)]
    if values.size < 2:
        return where(np.zeros(x.shape, bool), x, 0.0)
    deviations = masked(x - aggregate(x, mask), mask)
    if values.min() == values.max():
        return _equal_values(deviations, eps if eps_on == "std" else eps**0.5)
    variance = total(square(deviations)) / (values.size - ddof)
    std = sqrt(variance + eps) if eps_on == "variance" else sqrt(variance) + eps
    return masked(deviations / std, mask)


def _equal_values(deviations: Ball, least_std: float) -> Ball:
    """Exactly 0, though rounding may have made the values equal."""
    scaled = deviations / least_std if least_std else deviations.widened(np.inf)
    return Ball(np.zeros(scaled.shape), scaled.radius, scaled.rounding, (scaled, lambda g: g))


def loss_denominator(mask: Table, reduce: str = "token_mean") -> Table:
    return np.array(np.count_nonzero(mask if reduce == "token_mean" else mask.any(axis=-1)))


def merge_metrics(means: Ball, counts: Ball) -> tuple[Ball, Ball]:
    count = total(counts)
    return total(means * counts) / (count if count.value else 1.0), count
