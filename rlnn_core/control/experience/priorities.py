"""Proportional prioritised replay (Schaul et al. 2016), on a tree of sums."""

import numpy as np
import numpy.typing as npt

from rlnn_core.arrays import HostArray
from rlnn_core.storage.state import State

_FLOOR = 1e-6


class Priorities:
    """A slot is drawn in proportion to (|TD error| + 1e-6)^alpha. New ones get the highest yet."""

    def __init__(self, capacity: int, alpha: float) -> None:
        self._alpha, self._highest = alpha, 1.0
        self._depth = (capacity - 1).bit_length()
        self._first_leaf = 1 << self._depth
        self._sums = np.zeros(2 * self._first_leaf)

    def admit(self, slots: npt.ArrayLike) -> None:
        self._set(np.asarray(slots, int), self._highest)

    def update(self, slots: HostArray, td_errors: HostArray) -> None:
        priorities = (np.abs(td_errors, dtype=float) + _FLOOR) ** self._alpha
        self._highest = max(self._highest, float(priorities.max()))
        self._set(slots, priorities)

    def sample(
        self, rng: np.random.Generator, count: int, beta: float
    ) -> tuple[HostArray, HostArray]:
        """One slot from each of `count` equal shares, and weights P^−beta whose largest is 1."""
        sums, nodes = self._sums, np.ones(count, int)
        points = (np.arange(count) + rng.random(count)) * (sums[1] / count)
        for _ in range(self._depth):
            left = sums[2 * nodes]
            # Rounding may carry a point past the last filled slot.
            rightward = (points >= left) & (sums[2 * nodes + 1] > 0)
            points, nodes = points - left * rightward, 2 * nodes + rightward
        weights = (sums[nodes] / sums[nodes].min()) ** -beta
        return nodes - self._first_leaf, weights.astype(np.float32)

    def state(self) -> State:
        return {"sums": self._sums, "highest": self._highest}

    def restore(self, state: State) -> None:
        self._sums[:], self._highest = state["sums"], state["highest"]

    def _set(self, slots: HostArray, priorities: HostArray | float) -> None:
        sums, nodes = self._sums, slots + self._first_leaf
        sums[nodes] = priorities
        for _ in range(self._depth):
            nodes = nodes >> 1
            sums[nodes] = sums[2 * nodes] + sums[2 * nodes + 1]
