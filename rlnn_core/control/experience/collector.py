"""Steps a vector environment, and gives the same transitions under each of its reset modes."""

from collections.abc import Callable

import numpy as np
from gymnasium.vector import AutoresetMode

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.spaces import ActionDecoder, ObservationEncoder
from rlnn_core.control.envs.vector import Vector
from rlnn_core.control.experience.normalizers import ObservationNormalizer
from rlnn_core.control.experience.rollout import Rollout, along_time
from rlnn_core.errors import DivergedError, EnvError


class Collector:
    def __init__(
        self, envs: Vector, seed: int, *, images: bool = False, normalize: bool = False
    ) -> None:
        if "autoreset_mode" not in envs.metadata:
            raise EnvError(
                f"{envs} does not say how it resets; set its metadata['autoreset_mode'] to a "
                "gymnasium.vector.AutoresetMode"
            )
        self.envs = envs
        self.encode = ObservationEncoder(envs.single_observation_space, images=images)
        self.decode = ActionDecoder(envs.single_action_space)
        self.normalizer = ObservationNormalizer(self.encode.encoded_shape) if normalize else None
        self.steps = 0
        """Environment steps so far, over all copies."""
        self.running = False
        """Whether the episodes go on. If not, the next step starts new ones."""
        self._seed = seed
        self._mode = AutoresetMode(envs.metadata["autoreset_mode"])
        self._episode_returns: list[float] = []

    def collect(self, policy: Callable[[HostArray], HostArray], length: int) -> Rollout:
        """`length` steps of every copy, acting by `policy(network inputs)`."""
        if not self.running:
            self._start()
        self.running = False  # An error leaves the copies in an unknown state.
        steps = [self._step(policy) for _ in range(length)]
        self.running = True
        return along_time(steps)

    def inputs(self, encoded: HostArray, *, learning: HostArray | bool = False) -> HostArray:
        """Observations as a network sees them. The normaliser first takes in `learning` rows."""
        if self.normalizer is None:
            return encoded
        if learning is not False:
            self.normalizer.take_in(encoded if learning is True else encoded[learning])
        return self.normalizer(encoded)

    def require_finite(self, what: str, values: HostArray) -> HostArray:
        if np.count_nonzero(np.isfinite(values)) < values.size:  # A third of the time of all().
            copy = np.argwhere(~np.isfinite(values))[0, 0]
            raise DivergedError(
                f"copy {copy} of the environment gave a non-finite {what} at step {self.steps}"
            )
        return values

    def take_episode_returns(self) -> list[float]:
        """The returns of the episodes that have ended since the last call."""
        taken, self._episode_returns = self._episode_returns, []
        return taken

    def _start(self) -> None:
        # The step count is in the seed so that a resumed run does not replay its first episodes.
        self._observations = self._encoded(self.envs.reset(seed=self._seed + self.steps)[0])
        self._ended = np.zeros(self.envs.num_envs, bool)
        self._running_returns = np.zeros(self.envs.num_envs)

    def _step(self, policy: Callable[[HostArray], HostArray]) -> Rollout:
        # In next-step mode, the step after an episode's end only resets.
        real = ~self._ended if self._mode is AutoresetMode.NEXT_STEP else None
        observations = self.inputs(self._observations, learning=True if real is None else real)
        actions = policy(observations)
        raw, rewards, terminated, truncated, info = self.envs.step(self.decode(actions))
        self.steps += len(actions)
        self._observations = successors = self._encoded(raw)
        self._ended = ended = np.logical_or(terminated, truncated)
        self._running_returns += rewards if real is None else np.where(real, rewards, 0)
        rewards = self.require_finite("reward", np.array(rewards, np.float32))
        if np.count_nonzero(ended):
            self._episode_returns += self._running_returns[ended].tolist()
            self._running_returns[ended] = 0
            if self._mode is AutoresetMode.SAME_STEP:
                successors = successors.copy()
                successors[ended] = self.encode(np.stack(info["final_obs"][ended]))
                self.require_finite("observation", successors)
            elif self._mode is AutoresetMode.DISABLED:
                self._observations = self._encoded(
                    self.envs.reset(options={"reset_mask": ended})[0]
                )
        flags = np.array(terminated, bool), np.array(truncated, bool)
        return Rollout(observations, actions, rewards, self.inputs(successors), *flags, real)

    def _encoded(self, raw: HostArray) -> HostArray:
        return self.require_finite("observation", self.encode(raw))
