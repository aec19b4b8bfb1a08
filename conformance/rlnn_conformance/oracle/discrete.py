"""Choices with some ruled out, choices in several parts, and switches."""

import math
from collections.abc import Sequence

import numpy as np

from rlnn_conformance.oracle.balls import Ball, exp, log, where
from rlnn_conformance.oracle.distributions import softmax
from rlnn_conformance.oracle.sums import pick, total
from rlnn_conformance.oracle.tables import Table, counted


def masked_categorical(
    logits: Ball, action_mask: Table, actions: Table, uniform: Ball
) -> tuple[Ball, Ball, Ball, Table]:
    """The log-probability of `actions`, the entropy, a sample and the mode."""
    legal = (action_mask != 0) & (logits.value != -math.inf)
    defined = legal.any(axis=-1)
    kept = where(legal, logits, np.where(defined[..., None], -math.inf, 0.0))
    policy, allowed = softmax(kept), np.take_along_axis(legal, actions[..., None], -1)[..., 0]
    log_prob = where(allowed, pick(policy.log_probs, actions), -math.inf)
    drawn = policy.sample(uniform)
    return (
        where(defined, log_prob, math.nan),
        where(defined, policy.entropy(), math.nan),
        Ball(np.where(defined, drawn.value, -1), drawn.radius * defined, drawn.rounding),
        np.where(defined, np.argmax(kept.value, axis=-1), -1),
    )


def multi_categorical(
    logits: Ball,
    actions: Table,
    uniform: Ball,
    action_mask: Table | None = None,
    sizes: Sequence[int] | None = None,
) -> tuple[Ball, Ball, Ball, Table]:
    """With `sizes`, the parts lie side by side along the last axis."""
    legal = counted(logits.shape, action_mask)
    if sizes is not None:
        own = np.arange(max(sizes)) < np.array(sizes)[:, None]

        def by_part(flat: Table) -> Table:
            table = np.zeros((*flat.shape[:-1], *own.shape), flat.dtype)
            table[..., own] = flat
            return table

        logits, legal = (
            logits.moved(by_part, lambda g: g.moved(lambda x: x[..., own])),
            by_part(legal),
        )
    log_probs, entropies, sample, mode = masked_categorical(logits, legal, actions, uniform)
    return total(log_probs, -1), total(entropies, -1), sample, mode


def bernoulli(logits: Ball, actions: Table, uniform: Ball) -> tuple[Ball, Ball, Ball, Table]:
    """Off has a logit of 0. Both logits are lowered by the larger, so that neither overflows."""
    free, top = logits.value != -math.inf, Ball(np.maximum(logits.value, 0), 0.0, logits.rounding)
    shifted = where(free, logits, 0.0) - top
    log_total = log(exp(-top) + where(free, exp(shifted), 0.0))
    log_off, log_on = -top - log_total, shifted - log_total
    off, on = exp(log_off), where(free, exp(log_on), 0.0)
    log_probs = where(actions == 0, log_off, where(free, log_on, -math.inf))
    drawn = ~(off > uniform) & free
    sample = Ball(drawn.holds.astype(int), drawn.unsure * 1.0, uniform.rounding)
    entropies = -(off * log_off + on * log_on)
    return total(log_probs, -1), total(entropies, -1), sample, (logits.value > 0).astype(int)
