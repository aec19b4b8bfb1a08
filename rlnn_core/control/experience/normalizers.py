"""Keeping observations and returns near a size of 1, whatever the environment gives."""

import math
from typing import Any

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.control.experience.rollout import Rollout
from rlnn_core.engine.numpy_engine import ENGINE
from rlnn_core.storage.state import State

_OBSERVATION_LIMIT = 10.0
_OBSERVATION_EPS = 1e-8


class RunningMoments:
    """The mean and population variance of every row seen (Chan et al. 1979), in float64."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count, self.mean, self.variance = 0, np.zeros(shape), np.zeros(shape)

    def take_in(self, rows: HostArray) -> None:
        if len(rows):
            self.merge(len(rows), rows.mean(axis=0, dtype=float), rows.var(axis=0, dtype=float))

    def merge(self, count: int, mean: HostArray, variance: HostArray) -> None:
        """Take in so many rows, of which only the moments are known."""
        if count == 0:
            return
        self.count += count
        share, gap = count / self.count, mean - self.mean
        self.variance += share * (variance + (1 - share) * gap * gap - self.variance)
        self.mean += share * gap

    def state(self) -> State:
        return {"count": self.count, "mean": self.mean, "variance": self.variance}

    def restore(self, state: State) -> None:
        self.count = int(state["count"])
        self.mean[...], self.variance[...] = state["mean"], state["variance"]


class ObservationNormalizer(RunningMoments):
    """Standardises each feature, and holds it within ±10. Before any data it changes nothing."""

    def __call__(self, observations: HostArray) -> HostArray:
        if self.count == 0:
            return observations
        return np.asarray(standardized(np, *self._statistics(), observations), np.float32)

    def as_floats(self) -> tuple[HostArray, ...]:
        """What `standardized` takes, for a device."""
        return tuple(np.asarray(x, np.float32) for x in self._statistics())

    def _statistics(self) -> tuple[HostArray, HostArray, float]:
        if self.count == 0:
            return self.mean, np.ones_like(self.mean), float(np.finfo(np.float32).max)
        return self.mean, np.sqrt(self.variance + _OBSERVATION_EPS), _OBSERVATION_LIMIT

    def as_arrays(self) -> dict[str, HostArray]:
        return {name: np.array(x) for name, x in self.state().items()}


def standardized(xp: Any, mean: Array, deviation: Array, limit: Array, x: Array) -> Array:
    return xp.minimum(xp.maximum((x - mean) / deviation, -limit), limit)


class RewardScaler(RunningMoments):
    """Divides rewards by the running standard deviation of the discounted sum g ← γ · g + r."""

    def __init__(self, gamma: float) -> None:
        super().__init__()
        self.gamma = gamma
        self._sums = np.zeros(0)

    def __call__(self, rollout: Rollout) -> HostArray:
        """Take `rollout` into the statistics, and return its scaled rewards."""
        real = np.ones_like(rollout.terminated) if rollout.mask is None else rollout.mask
        ended = rollout.terminated | rollout.truncated
        if len(self._sums) != len(real):
            self._sums = np.zeros(len(real))
        rewards, decay = np.where(real, rollout.rewards, 0).astype(float), float(self.gamma) * real
        rewards[:, 0] += decay[:, 0] * self._sums
        decay[:, 1:] *= ~ended[:, :-1]
        sums = ENGINE.reverse_scan(rewards[:, ::-1].copy(), decay[:, ::-1].copy())[:, ::-1]
        self._sums = np.where(ended[:, -1], 0, sums[:, -1])
        self.take_in(sums[real])
        # Until the sums have varied there is no scale to measure.
        varied = self.variance > (1e-6 * self.mean) ** 2
        return np.asarray(rollout.rewards / (math.sqrt(self.variance) if varied else 1), np.float32)

    def end_episodes(self) -> None:
        self._sums = np.zeros(0)

    def state(self) -> State:
        return {**super().state(), "sums": self._sums.tolist()}

    def restore(self, state: State) -> None:
        super().restore(state)
        self._sums = np.array(state["sums"], float)
