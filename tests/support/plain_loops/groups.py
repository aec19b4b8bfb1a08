"""Advantages within groups."""

import math
import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np

from plain_loops import reductions
from plain_loops.tables import Index, Table, counted, fill, rows


def _scored_groups(rewards: Table, group_ids: Table | None) -> list[list[Index]]:
    groups: dict[int, list[Index]] = {}
    for at in counted(rewards.shape, ~np.isnan(rewards)):
        groups.setdefault(at[0] if group_ids is None else int(group_ids[at]), []).append(at)
    return list(groups.values())


def _std(values: list[float], ddof: int) -> float:
    if len(set(values)) < 2:
        return 0.0
    mean = statistics.fmean(values)
    return math.sqrt(math.fsum((value - mean) ** 2 for value in values) / (len(values) - ddof))


def group_advantages(
    rewards: Table,
    group_ids: Table | None = None,
    baseline: str = "mean",
    scale: str = "group",
    ddof: int = 1,
    eps: float = 1e-6,
    singleton: str = "zero",
) -> Table:
    advantages = np.zeros(rewards.shape)
    batch_std = _std([float(r) for r in rewards.flat if not math.isnan(r)], ddof) or 1.0
    for group in _scored_groups(rewards, group_ids):
        values = [float(rewards[at]) for at in group]
        for i, at in enumerate(group):
            if len(values) == 1 and singleton == "reward":
                gap, std = values[0], 1.0
            elif len(set(values)) > 1:
                others = values if baseline == "mean" else values[:i] + values[i + 1 :]
                gap, std = values[i] - statistics.fmean(others), _std(values, ddof)
            else:
                continue
            advantages[at] = gap / {"group": std + eps, "batch": batch_std + eps, "none": 1}[scale]
    return advantages


def group_signal(rewards: Table, group_ids: Table | None = None) -> tuple[Table, Table]:
    keep = np.zeros(rewards.shape, bool)
    for group in _scored_groups(rewards, group_ids):
        for at in group:
            keep[at] = any(rewards[other] != rewards[at] for other in group)
    return keep, np.array(sum(math.isnan(reward) for reward in rewards.flat))


def combine_rewards(rewards: Table, weights: Sequence[float] | None = None) -> Table:
    def total(at: Index) -> float:
        pairs = zip(weights or [1.0] * rewards.shape[-1], rewards[at], strict=True)
        terms = [weight * reward for weight, reward in pairs if not math.isnan(reward)]
        return math.fsum(terms) if terms else math.nan

    return fill(rewards.shape[:-1], None, total)


def multi_reward_advantages(
    rewards: Table,
    group_ids: Table | None = None,
    weights: Sequence[float] | None = None,
    scale: str = "batch",
    ddof: int = 1,
    eps: float = 1e-6,
) -> Table:
    total = np.zeros(rewards.shape[:-1])
    for kind, weight in enumerate(weights or [1.0] * rewards.shape[-1]):
        total += weight * group_advantages(rewards[..., kind], group_ids, ddof=ddof, eps=eps)
    scored = np.asarray(~np.isnan(rewards).all(axis=-1))
    values = [float(total[at]) for at in counted(total.shape, scored)]
    if scale == "none" or not values:
        return total
    mean, std = statistics.fmean(values), _std(values, ddof)
    return fill(total.shape, scored, lambda at: (total[at] - mean) / (std + eps))


def group_estimate(
    rewards: Table,
    group_ids: Table,
    mask: Table | None = None,
    whiten: bool = False,
    **options: Any,
) -> tuple[Table, Table]:
    totals, scored = np.full(len(rewards), math.nan), np.zeros(rewards.shape, bool)
    for row in rows(rewards.shape, mask):
        totals[row[0][0]] = total = sum(float(rewards[at]) for at in row)
        for at in row:
            scored[at] = not math.isnan(total)
    by_row = group_advantages(totals, group_ids, **options)
    advantages = fill(rewards.shape, scored, lambda at: by_row[at[0]])
    if whiten:
        advantages = reductions.whiten(advantages, scored, options.get("ddof", 1))
    return advantages, fill(rewards.shape, scored, lambda at: totals[at[0]])
