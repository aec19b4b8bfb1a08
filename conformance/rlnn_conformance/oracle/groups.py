"""Advantages within groups."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from rlnn_conformance.oracle import reductions
from rlnn_conformance.oracle.balls import Ball, sqrt, square, where
from rlnn_conformance.oracle.sums import group_totals, total
from rlnn_conformance.oracle.tables import Table, counted


class _Groups:
    """The scored samples' statistics, given for each sample."""

    def __init__(self, rewards: Ball, group_ids: Table | None) -> None:
        ids = np.indices(rewards.shape)[0] if group_ids is None else group_ids
        self._labels = np.unique(ids, return_inverse=True)[1].reshape(rewards.shape)
        self.scored = ~np.isnan(rewards.value)
        self.rewards = where(self.scored, rewards, 0.0)
        self.sizes = self._total(rewards.beside(1.0 * self.scored)).value
        # Not fmax, which lets through the signalling NaN that MLX makes of a float16 one.
        most, least = np.full(self._labels.size, -math.inf), np.full(self._labels.size, math.inf)
        np.maximum.at(most, self._labels[self.scored], rewards.value[self.scored])
        np.minimum.at(least, self._labels[self.scored], rewards.value[self.scored])
        self.varied = self.scored & (most > least)[self._labels]

    def _total(self, x: Ball) -> Ball:
        return group_totals(x, self._labels)

    def gaps(self, baseline: str = "mean") -> Ball:
        others = self._total(self.rewards)
        if baseline == "mean":
            return where(self.varied, self.rewards - others / self.sizes, 0.0)
        return where(self.varied, self.rewards - (others - self.rewards) / (self.sizes - 1), 0.0)

    def std(self, ddof: int) -> Ball:
        """1 where there is no spread."""
        return where(self.varied, sqrt(self._total(square(self.gaps())) / (self.sizes - ddof)), 1.0)


def _whole_batch(rewards: Ball) -> _Groups:
    return _Groups(rewards, np.zeros(rewards.shape, int))


def group_advantages(
    rewards: Ball,
    group_ids: Table | None = None,
    baseline: str = "mean",
    scale: str = "group",
    ddof: int = 1,
    eps: float = 1e-6,
    singleton: str = "zero",
) -> Ball:
    groups = _Groups(rewards, group_ids)
    keeps_reward = groups.scored & (groups.sizes == 1) & (singleton == "reward")
    gaps = where(keeps_reward, groups.rewards, groups.gaps(baseline))
    if scale != "none":
        gaps = gaps / ((groups if scale == "group" else _whole_batch(rewards)).std(ddof) + eps)
    return where(groups.varied | keeps_reward, gaps, 0.0)


def group_signal(rewards: Ball, group_ids: Table | None = None) -> tuple[Table, Table]:
    groups = _Groups(rewards, group_ids)
    return groups.varied, np.array(np.count_nonzero(~groups.scored))


def combine_rewards(rewards: Ball, weights: Sequence[float] | None = None) -> Ball:
    scored = ~np.isnan(rewards.value)
    terms = where(scored, rewards * np.array(weights or 1.0), 0.0)
    return where(np.asarray(scored.any(axis=-1)), total(terms, -1), math.nan)


def multi_reward_advantages(
    rewards: Ball,
    group_ids: Table | None = None,
    weights: Sequence[float] | None = None,
    scale: str = "batch",
    ddof: int = 1,
    eps: float = 1e-6,
) -> Ball:
    summed = rewards.beside(np.zeros(rewards.shape[:-1]))
    for kind, weight in enumerate(weights or [1.0] * rewards.shape[-1]):
        own = rewards.moved(itemgetter((..., kind)))
        summed = summed + weight * group_advantages(own, group_ids, ddof=ddof, eps=eps)
    scored = np.asarray(~np.isnan(rewards.value).all(axis=-1))
    return summed if scale == "none" else reductions.whiten(summed, scored, ddof, eps, "std")


def group_estimate(
    rewards: Ball,
    group_ids: Table,
    mask: Table | None = None,
    whiten: bool = False,
    **options: Any,
) -> tuple[Ball, Ball]:
    counts = counted(rewards.shape, mask)
    answered = np.asarray(counts.any(axis=-1))
    totals = where(answered, total(where(counts, rewards, 0.0), -1), math.nan)
    scored = counts & ~np.isnan(totals.value)[:, None]
    advantages = where(scored, group_advantages(totals, group_ids, **options).unsqueezed(), 0.0)
    if whiten:
        advantages = reductions.whiten(advantages, scored, options.get("ddof", 1))
    return advantages, where(scored, totals.unsqueezed(), 0.0)
