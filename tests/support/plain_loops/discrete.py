"""Choices with some ruled out, choices in several parts, and switches."""

import math
from collections.abc import Sequence

import numpy as np

from plain_loops.distributions import categorical
from plain_loops.tables import Table, fill


def masked_categorical(
    logits: Table, action_mask: Table, actions: Table, uniform: Table
) -> tuple[Table, ...]:
    """The log-probability of `actions`, the entropy, a sample and the mode."""
    kept = fill(logits.shape, None, lambda at: logits[at] if action_mask[at] else -math.inf)
    return categorical(kept, actions, uniform)


def multi_categorical(
    logits: Table,
    actions: Table,
    uniform: Table,
    action_mask: Table | None = None,
    sizes: Sequence[int] | None = None,
) -> tuple[Table, ...]:
    legal = np.ones(logits.shape, bool) if action_mask is None else action_mask
    parts = []
    for k in range(actions.shape[-1]):
        own = (
            (..., k, slice(None))
            if sizes is None
            else (..., slice(sum(sizes[:k]), sum(sizes[: k + 1])))
        )
        parts.append(masked_categorical(logits[own], legal[own], actions[..., k], uniform[..., k]))
    log_probs, entropies, samples, modes = zip(*parts, strict=True)
    return sum(log_probs), sum(entropies), np.stack(samples, -1), np.stack(modes, -1)


def log_sigmoid(x: float) -> float:
    return -math.log1p(math.exp(-x)) if x > 0 else x - math.log1p(math.exp(x))


def bernoulli(logits: Table, actions: Table, uniform: Table) -> tuple[Table, ...]:
    log_prob, entropy = np.zeros((2, *logits.shape[:-1]))
    sample, mode = np.zeros((2, *logits.shape), int)
    for at in np.ndindex(*logits.shape):
        off, on = log_sigmoid(-logits[at]), log_sigmoid(logits[at])
        log_prob[at[:-1]] += on if actions[at] else off
        entropy[at[:-1]] -= sum(math.exp(x) * x for x in (off, on) if x != -math.inf)
        sample[at], mode[at] = uniform[at] >= math.exp(off), logits[at] > 0
    return log_prob, entropy, sample, mode
