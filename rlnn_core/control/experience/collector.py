"""Gathers rollouts from an environment, in the networks' units."""

from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.stepping import Stepper
from rlnn_core.control.experience.normalizers import ObservationNormalizer
from rlnn_core.control.experience.rollout import Rollout, along_time
from rlnn_core.errors import DivergedError

Explorer: TypeAlias = Callable[[HostArray], tuple[HostArray, Any]]
"""From a network's inputs to actions, and a recurrent policy's next state or else None."""

_RECENT_EPISODES = 20


class Collector:
    """With `normalize_later`, a rollout is not normalised, since it will outlive the statistics."""

    def __init__(
        self, stepper: Stepper, seed: int, *, normalize: bool = False, normalize_later: bool = False
    ) -> None:
        self.stepper, self.encode, self.decode = stepper, stepper.encode, stepper.decode
        self.layout = layout = self.encode.layout
        """A recurrent learner adds its state to this."""
        shape = (layout.features,) if layout.choices else layout.shape
        self.normalizer = ObservationNormalizer(shape) if normalize else None
        self.normalizes_later = normalize and normalize_later
        self.steps = 0
        """Environment steps so far, over all copies."""
        self.running = False
        """Whether the episodes go on. If not, the next step starts new ones."""
        self.recent_returns: deque[float] = deque(maxlen=_RECENT_EPISODES)
        self._seed = seed
        self._episode_returns: list[float] = []

    def start(self) -> None:
        # The step count is in the seed so that a resumed run does not replay its first episodes.
        self._observations = self.stepper.reset(self._seed + self.steps)
        self.require_finite("observation", self._observations)
        self._state = self.blank_state(self.stepper.copies)
        self._acts: HostArray | None = None
        self.running = True

    def collect(self, policy: Explorer, length: int) -> Rollout:
        """`length` steps of every copy."""
        if not self.running:
            self.start()
        self.running = False  # An error leaves the copies in an unknown state.
        steps = [self._step(policy) for _ in range(length)]
        self.running = True
        return along_time(steps)

    def blank_state(self, rows: int) -> HostArray | None:
        return np.zeros((rows, self.layout.memory), np.float32) if self.layout.memory else None

    def inputs(self, encoded: HostArray, state: HostArray | None = None) -> HostArray:
        """Observations as a network sees them."""
        return self.layout.rows(np, encoded, self.normalizer, state)  # type: ignore[arg-type, no-any-return]

    def decide(
        self,
        policy: Explorer,
        encoded: HostArray,
        state: HostArray | None,
        acts: HostArray | None = None,
    ) -> tuple[HostArray, HostArray, HostArray | None]:
        """What a rollout holds of the observations, the actions, and the state after them.

        The normaliser first takes in the rows on which the policy really `acts`, by default all.
        """
        if self.normalizer is not None:
            observed = self.layout.observed(encoded)
            self.normalizer.take_in(observed if acts is None else observed[acts])
        inputs = self.inputs(encoded, state)
        return encoded if self.normalizes_later else inputs, *policy(inputs)

    def kept(self, encoded: HostArray, state: HostArray | None) -> HostArray:
        """What a rollout holds of observations that are not acted on."""
        return encoded if self.normalizes_later else self.inputs(encoded, state)

    def require_finite(self, what: str, values: HostArray) -> HostArray:
        if np.count_nonzero(np.isfinite(values)) < values.size:  # A third of the time of all().
            copy = np.argwhere(~np.isfinite(values))[0, 0]
            raise DivergedError(
                f"copy {copy} of the environment gave a non-finite {what} at step {self.steps}"
            )
        return values

    def note_returns(self, returns: list[float]) -> None:
        self._episode_returns += returns
        self.recent_returns.extend(returns)

    def take_episode_returns(self) -> list[float]:
        """The returns of the episodes that have ended since the last call."""
        taken, self._episode_returns = self._episode_returns, []
        return taken

    def _step(self, policy: Explorer) -> Rollout:
        seen, actions, state = self.decide(policy, self._observations, self._state, self._acts)
        step = self.stepper.step(actions)
        self.steps += len(actions)
        self._observations = self.require_finite("observation", step.observations)
        self.require_finite("reward", step.rewards)
        if step.successors is not step.observations:
            self.require_finite("observation", step.successors)
        if step.returns:
            self.note_returns(list(step.returns.values()))
        if step.real is not None:
            self._acts = ~(step.terminated | step.truncated)
        if state is not None:
            ended = step.terminated | step.truncated
            self._state = state * (~ended if step.real is None else ~ended & step.real)[:, None]
        successors = self.kept(step.successors, state)
        return Rollout(
            seen, actions, step.rewards, successors, step.terminated, step.truncated, step.real
        )
