"""Coefficients that tune themselves, after a step on each of two measurements."""

import math

import numpy as np

from rlnn_conformance.oracle.balls import Ball
from rlnn_conformance.oracle.optimizers import AdamW
from rlnn_conformance.oracle.tables import Table, clamp


def entropy_tuner(
    first: Ball,
    second: Ball,
    target_entropy: float,
    lr: float = 3e-4,
    weight_decay: float = 0.0,
    eps: float = 1e-8,
    objective: str = "alpha",
    initial_alpha: float = 1.0,
) -> tuple[Table, Table]:
    """log α and the last loss."""
    log_alpha = AdamW(math.log(initial_alpha), lr, weight_decay, eps)
    for batch in (first, second):
        mean = float(batch.value.mean()) + target_entropy
        factor = math.exp(log_alpha.value) if objective == "alpha" else log_alpha.value
        log_alpha.step(-mean * (factor if objective == "alpha" else 1.0))
    return np.array(log_alpha.value), np.array(-factor * mean)


def stepped_entropy(
    first: Ball,
    second: Ball,
    target: float = 0.2,
    step_size: float = 0.005,
    initial: float = 0.0,
    maximum: float = 1.0,
) -> tuple[Table, Table]:
    level = initial
    for entropy in (first.value, second.value):
        level = clamp(level + (step_size if entropy <= target else -step_size), 0.0, maximum)
    return np.array(level), np.array(level if second.value <= target else 0.0)


def proportional_kl(
    first: Ball,
    second: Ball,
    samples: int,
    target: float = 0.1,
    initial: float = 0.001,
    horizon: int = 10_000,
) -> tuple[Table, Table]:
    beta = initial
    for kl in (first.value, second.value):
        beta *= 1 + clamp(float(kl) / target - 1, -0.2, 0.2) * samples / horizon
    return np.array(beta), np.array(beta)


def doubling_kl(
    first: Ball, second: Ball, target: float = 0.01, initial: float = 1.0
) -> tuple[Table, Table]:
    beta = initial
    for kl in (first.value, second.value):
        beta *= 2.0 if kl > 1.5 * target else 0.5 if kl < target / 1.5 else 1.0
    return np.array(beta), np.array(beta)
