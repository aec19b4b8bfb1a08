"""Sums, means and whitening."""

import math

import numpy as np

from plain_loops.tables import Table, counted, fill, rows


def aggregate(
    x: Table,
    mask: Table | None = None,
    reduce: str = "token_mean",
    denominator: float | None = None,
) -> Table:
    if reduce == "none":
        return fill(x.shape, mask, lambda at: x[at])
    if reduce in ("token_mean", "sum"):
        terms = [float(x[at]) for at in counted(x.shape, mask)]
    else:
        terms = []
        for row in rows(x.shape, mask):
            total = math.fsum(x[at] for at in row)
            terms.append(total / len(row) if reduce == "row_mean" else total)
    if denominator is None:
        denominator = 1 if reduce == "sum" else len(terms)
    return np.array(math.fsum(terms) / denominator if terms else 0.0)


def whiten(
    x: Table, mask: Table | None = None, ddof: int = 0, eps: float = 1e-8, eps_on: str = "variance"
) -> Table:
    values = [float(x[at]) for at in counted(x.shape, mask)]
    if len(set(values)) < 2:
        return np.zeros(x.shape)
    mean = math.fsum(values) / len(values)
    variance = math.fsum((value - mean) ** 2 for value in values) / (len(values) - ddof)
    std = math.sqrt(variance + eps) if eps_on == "variance" else math.sqrt(variance) + eps
    return fill(x.shape, mask, lambda at: (x[at] - mean) / std)


def loss_denominator(mask: Table, reduce: str = "token_mean") -> Table:
    return np.array(len((counted if reduce == "token_mean" else rows)(mask.shape, mask)))


def merge_metrics(means: Table, counts: Table) -> tuple[Table, Table]:
    tokens = [float(mean) for mean, n in zip(means, counts, strict=True) for _ in range(round(n))]
    return np.array(math.fsum(tokens) / len(tokens) if tokens else 0.0), np.array(
        float(len(tokens))
    )
