"""Experience, as NumPy arrays that a network can take as they are."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray


class Rollout(NamedTuple):
    """Consecutive steps. The leading axes are [environments, time]."""

    observations: HostArray
    actions: HostArray
    """As the policy drew them, before any stretching or clipping to the action space."""
    rewards: HostArray
    next_observations: HostArray
    """Each step's true successor: at an episode's end, its final observation."""
    terminated: HostArray
    truncated: HostArray
    mask: HostArray | None = None
    """The steps that are real transitions, or None if all are."""


class Transitions(NamedTuple):
    """Steps in no order, as a replay buffer gives them. The leading axis is [batch]."""

    observations: HostArray
    actions: HostArray
    """Indices from 0, or vectors in [−1, 1]."""
    rewards: HostArray
    """Of a window of k steps, their discounted sum."""
    next_observations: HostArray
    terminated: HostArray
    discounts: HostArray | None = None
    """γ^(k − 1) for a window of k steps, or None if each is one step."""
    weights: HostArray | None = None
    """Importance weights, or None if all are 1."""


def along_time(steps: Sequence[Rollout]) -> Rollout:
    """Single steps, which have no time axis, as one rollout."""
    columns: list[Any] = [None if x[0] is None else _stacked(x) for x in zip(*steps, strict=True)]
    return Rollout(*columns)


def _stacked(column: Sequence[HostArray]) -> HostArray:
    """`np.stack(column, axis=1)`, without its Python for each array."""
    copies, *rest = column[0].shape
    if not rest:
        return np.ascontiguousarray(np.array(column).T)
    return np.concatenate(column, axis=1).reshape(copies, len(column), *rest)
