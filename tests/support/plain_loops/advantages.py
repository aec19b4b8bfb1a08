"""Advantages along time, as the papers' forward sums and not as a recursion."""

from collections.abc import Iterator

import numpy as np

from plain_loops import reductions
from plain_loops.tables import Index, Table, rows


def episodes(
    terminated: Table, truncated: Table | None, mask: Table | None, axis: int
) -> Iterator[list[Index]]:
    """The counted steps of each episode, or of as much of it as the arrays hold."""
    for row in rows(terminated.shape, mask, axis):
        episode = []
        for at in row:
            episode.append(at)
            if terminated[at] or (truncated is not None and truncated[at]) or at == row[-1]:
                yield episode
                episode = []


def td_error(
    at: Index, rewards: Table, values: Table, next_values: Table, terminated: Table, gamma: float
) -> float:
    bootstrap = 0.0 if terminated[at] else gamma * next_values[at]
    return float(rewards[at] + bootstrap - values[at])


def discounted_sum(terms: list[float], discount: float) -> float:
    return sum(discount**k * term for k, term in enumerate(terms))


def gae(
    rewards: Table,
    values: Table,
    next_values: Table,
    terminated: Table,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    axis: int = -1,
) -> tuple[Table, Table]:
    advantages, returns = np.zeros(rewards.shape), np.zeros(rewards.shape)
    for episode in episodes(terminated, truncated, mask, axis):
        errors = [td_error(at, rewards, values, next_values, terminated, gamma) for at in episode]
        for t, at in enumerate(episode):
            advantages[at] = discounted_sum(errors[t:], gamma * lam)
            returns[at] = advantages[at] + values[at]
    return advantages, returns


def masked_gae(
    token_rewards: Table,
    values: Table,
    mask: Table,
    gamma: float = 1.0,
    lam: float = 0.95,
    whiten: bool = True,
    ddof: int = 0,
) -> tuple[Table, Table]:
    advantages, returns = np.zeros(values.shape), np.zeros(values.shape)
    for row in rows(values.shape, mask):
        after = [float(values[at]) for at in row[1:]] + [0.0]
        errors = [token_rewards[at] + gamma * after[t] - values[at] for t, at in enumerate(row)]
        for t, at in enumerate(row):
            advantages[at] = discounted_sum(errors[t:], gamma * lam)
            returns[at] = advantages[at] + values[at]
    return (reductions.whiten(advantages, mask, ddof) if whiten else advantages), returns
