"""KL divergences and importance weights."""

import math
from typing import Any

import numpy as np

from plain_loops.distributions import log_softmax
from plain_loops.reductions import aggregate
from plain_loops.tables import Index, Table, bounded, clamp, counted, fill, rows


def estimate(estimator: str, x: float, log_ratio: float, cap: float | None) -> float:
    k3 = math.exp(-bounded(x)) - 1 + bounded(x)
    value = {"k1": x, "k2": x**2 / 2, "k3": k3, "k3_ratio": math.exp(bounded(log_ratio)) * k3}
    return min(value[estimator], math.inf if cap is None else cap)


def reference_kl_penalty(
    log_probs: Table,
    ref_log_probs: Table,
    held: dict[str, Any],
    mask: Table | None = None,
    estimator: str = "k3",
    old_log_probs: Table | None = None,
    cap: float | None = None,
    **reduction: Any,
) -> Table:
    old = held["log_probs"] if old_log_probs is None else old_log_probs

    def kl(at: Index) -> float:
        own = float(log_probs[at])
        return estimate(estimator, own - float(ref_log_probs[at]), own - float(old[at]), cap)

    return aggregate(fill(log_probs.shape, mask, kl), mask, **reduction)


def exact_kl_penalty(
    logits: Table, ref_logits: Table, mask: Table | None = None, **reduction: Any
) -> Table:
    def kl(at: Index) -> float:
        pairs = zip(log_softmax(logits[at]), log_softmax(ref_logits[at]), strict=True)
        return math.fsum(math.exp(own) * (own - ref) for own, ref in pairs if own != -math.inf)

    return aggregate(fill(logits.shape[:-1], mask, kl), mask, **reduction)


def sampler_weights(
    old_log_probs: Table,
    sampler_log_probs: Table,
    mask: Table | None = None,
    level: str = "token",
    low: float = 0.0,
    high: float = 2.0,
    outside: str = "clip",
) -> tuple[Table, Table]:
    shape = old_log_probs.shape
    samples = rows(shape, mask) if level == "row" else [[at] for at in counted(shape, mask)]
    weights, each = np.zeros(shape), []
    for sample in samples:
        ratio = math.exp(bounded(sum(old_log_probs[at] - sampler_log_probs[at] for at in sample)))
        weight = clamp(ratio, low, high) if outside == "clip" else ratio * (low <= ratio <= high)
        each.append(weight)
        for at in sample:
            weights[at] = weight
    return weights, np.array(sum(each) ** 2 / sum(w * w for w in each) if any(each) else 0.0)
