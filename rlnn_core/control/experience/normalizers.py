"""Keeping observations and returns near a size of 1, whatever the environment gives."""

import math

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.experience.rollout import Rollout
from rlnn_core.storage.state import State

_OBSERVATION_LIMIT = 10.0
_OBSERVATION_EPS = 1e-8


class RunningMoments:
    """The mean and population variance of every row seen (Chan et al. 1979), in float64."""

    def __init__(self, shape: tuple[int, ...] = ()) -> None:
        self.count, self.mean, self.variance = 0, np.zeros(shape), np.zeros(shape)

    def take_in(self, rows: HostArray) -> None:
        if len(rows) == 0:
            return
        self.count += len(rows)
        share, gap = len(rows) / self.count, rows.mean(axis=0, dtype=float) - self.mean
        spread = rows.var(axis=0, dtype=float) + (1 - share) * gap * gap
        self.variance += share * (spread - self.variance)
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
        standard = (observations - self.mean) / np.sqrt(self.variance + _OBSERVATION_EPS)
        return np.asarray(standard.clip(-_OBSERVATION_LIMIT, _OBSERVATION_LIMIT), np.float32)

    def as_arrays(self) -> dict[str, HostArray]:
        return {name: np.array(x) for name, x in self.state().items()}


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
        sums = np.zeros(rollout.rewards.shape)
        if len(self._sums) != len(sums):
            self._sums = np.zeros(len(sums))
        for t in range(real.shape[1]):
            sums[:, t] = np.where(real[:, t], self.gamma * self._sums + rollout.rewards[:, t], 0)
            self._sums = np.where(ended[:, t], 0, sums[:, t])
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
