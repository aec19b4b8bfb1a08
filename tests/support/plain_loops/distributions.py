"""Categorical and Gaussian distributions."""

import math

import numpy as np

from plain_loops.tables import Index, Table, fill


def log_softmax(logits: Table) -> list[float]:
    top = float(max(logits))
    log_total = math.log(math.fsum(math.exp(logit - top) for logit in logits))
    return [float(logit) - top - log_total for logit in logits]


def entropy(logits: Table) -> float:
    return -math.fsum(math.exp(lp) * lp for lp in log_softmax(logits) if lp != -math.inf)


def categorical(logits: Table, actions: Table, uniform: Table) -> tuple[Table, ...]:
    """The log-probability of `actions`, the entropy, a sample and the mode."""

    def sample(at: Index) -> int:
        possible = [k for k, logit in enumerate(logits[at]) if logit != -math.inf]
        total, log_probs = 0.0, log_softmax(logits[at])
        for k in possible:
            total += math.exp(log_probs[k])
            if total > uniform[at]:
                return k
        return possible[-1]

    shape = actions.shape
    return (
        fill(shape, None, lambda at: log_softmax(logits[at])[actions[at]]),
        fill(shape, None, lambda at: entropy(logits[at])),
        fill(shape, None, sample).astype(int),
        fill(shape, None, lambda at: list(logits[at]).index(max(logits[at]))).astype(int),
    )


def normal_log_density(x: float, mean: float, std: float) -> float:
    return -((x - mean) ** 2) / (2 * std**2) - math.log(std * math.sqrt(2 * math.pi))


def gaussian(mean: Table, log_std: Table, actions: Table, noise: Table) -> tuple[Table, ...]:
    """The log-density of `actions`, the entropy, a sample and the mode."""
    log_prob, spread = np.zeros(mean.shape[:-1]), np.zeros(mean.shape[:-1])
    sample = np.zeros(mean.shape)
    for at in np.ndindex(*mean.shape):
        std = math.exp(log_std[at[-log_std.ndim :]])
        log_prob[at[:-1]] += normal_log_density(float(actions[at]), float(mean[at]), std)
        spread[at[:-1]] += math.log(2 * math.pi * math.e * std**2) / 2
        sample[at] = mean[at] + std * noise[at]
    return log_prob, spread, sample, mean.copy()


def tanh_gaussian(
    mean: Table,
    log_std: Table,
    noise: Table,
    pre_tanh: Table,
    low: Table | float = -1.0,
    high: Table | float = 1.0,
) -> tuple[Table, ...]:
    """The log-density at `pre_tanh`, a sample's action and log-density, and the mode."""
    given, sampled = np.zeros((2, *mean.shape[:-1]))
    actions, mode = np.zeros((2, *mean.shape))
    for at in np.ndindex(*mean.shape):
        bottom, top = (float(np.broadcast_to(x, mean.shape)[at]) for x in (low, high))
        centre, std = float(mean[at]), math.exp(log_std[at[-log_std.ndim :]])
        drawn = centre + std * float(noise[at])
        for total, u in ((given, float(pre_tanh[at])), (sampled, drawn)):
            slope = (top - bottom) / 2 / math.cosh(u) ** 2
            total[at[:-1]] += normal_log_density(u, centre, std) - math.log(slope)
        for table, u in ((actions, drawn), (mode, centre)):
            table[at] = bottom + (top - bottom) * (math.tanh(u) + 1) / 2
    return given, actions, sampled, mode
