"""KL divergences and importance weights."""

from typing import Any

import numpy as np

from rlnn_conformance.oracle.balls import Ball, clip, exp, minimum, square, where
from rlnn_conformance.oracle.distributions import softmax
from rlnn_conformance.oracle.reductions import aggregate, masked
from rlnn_conformance.oracle.sums import total
from rlnn_conformance.oracle.tables import Table, counted

BOUND = 20.0
"""What a log-ratio is held to before `exp`."""


def ratio_of(log_ratio: Ball, bound: float) -> Ball:
    return exp(clip(log_ratio, -bound, bound))


def estimate(estimator: str, x: Ball, log_ratio: Ball, cap: float | None, bound: float) -> Ball:
    if estimator in ("k1", "k2"):
        kl = x if estimator == "k1" else square(x) / 2
    else:
        x = clip(x, -bound, bound)
        kl = exp(-x) - 1 + x
        kl = ratio_of(log_ratio, bound) * kl if estimator == "k3_ratio" else kl
    return kl if cap is None else minimum(kl, cap)


def reference_kl_penalty(
    log_probs: Ball,
    ref_log_probs: Ball,
    mask: Table | None = None,
    estimator: str = "k3",
    old_log_probs: Ball | None = None,
    cap: float | None = None,
    bound: float = BOUND,
    **reduction: Any,
) -> Ball:
    drift = log_probs - (old_log_probs or log_probs.held)
    kl = estimate(estimator, log_probs - ref_log_probs, drift, cap, bound)
    return aggregate(kl, mask, **reduction)


def exact_kl_penalty(
    logits: Ball, ref_logits: Ball, mask: Table | None = None, **reduction: Any
) -> Ball:
    own, reference = softmax(logits), softmax(ref_logits)
    kl = total(own.probs * (own.log_probs - reference.log_probs), -1)
    return aggregate(kl, mask, **reduction)


def sampler_weights(
    old_log_probs: Ball,
    sampler_log_probs: Ball,
    mask: Table | None = None,
    level: str = "token",
    low: float = 0.0,
    high: float = 2.0,
    outside: str = "clip",
    bound: float = BOUND,
) -> tuple[Ball, Ball]:
    log_ratios = masked(old_log_probs - sampler_log_probs, mask)
    samples = counted(log_ratios.shape, mask)
    if level == "row":
        log_ratios = total(log_ratios, -1, keepdims=True)
        samples = np.asarray(samples.any(-1, keepdims=True))
    ratios = ratio_of(log_ratios, bound)
    if outside == "clip":
        weights = masked(clip(ratios, low, high), samples)
    else:
        weights = masked(where((ratios < low) | (ratios > high), 0.0, ratios), samples)
    if np.any(weights.value):
        effective = square(total(weights)) / total(square(weights))
    else:
        effective = weights.beside(0.0).widened(float(np.count_nonzero(weights.radius)))
    return masked(weights.broadcast_to(old_log_probs.shape), mask), effective
