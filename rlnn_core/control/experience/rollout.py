"""Experience, as NumPy arrays that a network can take as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray


class Rollout(NamedTuple):
    """Consecutive steps. The leading axes are [environments, time].

    Attributes:
        observations: What the policy saw.
        actions: As the policy drew them, before any stretching or clipping to the action space.
        rewards: What each step earned.
        next_observations: Each step's true successor: at an episode's end, its final observation.
        terminated: Whether the episode reached a true end.
        truncated: Whether it was cut short, as by a time limit.
        mask: The steps that are real transitions, or None if all are.
    """

    observations: HostArray
    actions: HostArray
    rewards: HostArray
    next_observations: HostArray
    terminated: HostArray
    truncated: HostArray
    mask: HostArray | None = None


class Transitions(NamedTuple):
    """Steps in no order, as a replay buffer gives them. The leading axis is [batch].

    Each may stand for a window of k consecutive steps.

    Attributes:
        observations: At the window's start.
        actions: Indices from 0, or vectors in [−1, 1].
        rewards: The window's discounted sum.
        next_observations: At its end.
        terminated: Whether the episode reached a true end there.
        discounts: γ^(k − 1), or None if each is one step.
        weights: Importance weights, or None if all are 1.
    """

    observations: HostArray
    actions: HostArray
    rewards: HostArray
    next_observations: HostArray
    terminated: HostArray
    discounts: HostArray | None = None
    weights: HostArray | None = None


def along_time(steps: Sequence[Rollout]) -> Rollout:
    """Single steps, which have no time axis, as one rollout."""
    columns: list[Any] = [None if x[0] is None else _stacked(x) for x in zip(*steps, strict=True)]
    return Rollout(*columns)


def rows_or_sequences(copies: int, steps: int, length: int | None) -> HostArray:
    """A flattened rollout's rows: [rows], or [sequences, length] with −1 past each copy's end."""
    rows = np.arange(copies * steps)
    if length is None:
        return rows
    length = min(length, steps)
    padding = ((0, 0), (0, -steps % length))
    return np.pad(rows.reshape(copies, steps), padding, constant_values=-1).reshape(-1, length)


def _stacked(column: Sequence[HostArray]) -> HostArray:
    """`np.stack(column, axis=1)`, without its Python for each array."""
    copies, *rest = column[0].shape
    if not rest:
        return np.ascontiguousarray(np.array(column).T)
    return np.concatenate(column, axis=1).reshape(copies, len(column), *rest)
