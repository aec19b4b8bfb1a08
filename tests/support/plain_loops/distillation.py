"""Divergences from a teacher, one token at a time."""

import math
from typing import Any

import numpy as np

from plain_loops.distributions import log_softmax
from plain_loops.reductions import aggregate
from plain_loops.tables import Index, Table, fill, rows


def kl(first: list[float], second: list[float]) -> float:
    pairs = zip(first, second, strict=True)
    return math.fsum(math.exp(a) * (a - b) for a, b in pairs if a != -math.inf)


def distillation_loss(
    logits: Table,
    teacher_logits: Table,
    mask: Table | None = None,
    divergence: str = "reverse_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    rescale: bool = False,
    **reduction: Any,
) -> Table:
    def loss(at: Index) -> float:
        q, p = log_softmax(logits[at] / temperature), log_softmax(teacher_logits[at] / temperature)
        if divergence != "jsd":
            return kl(q, p) if divergence == "reverse_kl" else kl(p, q)
        mixture = [
            float(np.logaddexp(math.log(beta) + taught, math.log(1 - beta) + own))
            for taught, own in zip(p, q, strict=True)
        ]
        return beta * kl(p, mixture) + (1 - beta) * kl(q, mixture)

    losses = fill(logits.shape[:-1], mask, loss) * (temperature**2 if rescale else 1)
    return aggregate(losses, mask, **reduction)


def distillation_advantages(
    log_probs: Table,
    teacher_log_probs: Table,
    mask: Table | None = None,
    coef: float = 1.0,
    gamma: float = 0.0,
) -> Table:
    advantages = np.zeros(log_probs.shape)
    for row in rows(log_probs.shape, mask):
        for t, at in enumerate(row):
            gaps = (teacher_log_probs[later] - log_probs[later] for later in row[t:])
            advantages[at] = coef * math.fsum(gamma**k * gap for k, gap in enumerate(gaps))
    return advantages
