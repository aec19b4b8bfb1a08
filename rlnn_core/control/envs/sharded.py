"""Copies of an environment, spread over ranks."""

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.making import AnyEnv, make_vector_env
from rlnn_core.control.envs.vector import Info, Vector, VectorStep
from rlnn_core.errors import ConfigError
from rlnn_core.ranks import Ranks


class ShardedEnvs(Vector):
    """Each rank steps its share, and all see every result.

    Normalisers, returns and counters are then global without knowing of ranks.
    """

    def __init__(self, source: AnyEnv, copies: int, ranks: Ranks) -> None:
        if not (isinstance(source, str) or callable(source)) or copies < ranks.size:
            raise ConfigError(
                f"data_parallel over {ranks.size} ranks needs num_envs of at least that, and env "
                "as an id or a function that makes one"
            )
        self._ranks, self._own = ranks, ranks.share([1] * copies)
        self._envs = envs = make_vector_env(source, self._own.stop - self._own.start)
        self.num_envs, self.metadata = copies, envs.metadata
        self.single_observation_space = envs.single_observation_space
        self.single_action_space = envs.single_action_space

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[HostArray, Info]:
        observations, _ = self._envs.reset(seed=None if seed is None else seed + self._own.start)
        return np.concatenate(self._ranks.gather(observations)), {}

    def step(self, actions: HostArray) -> VectorStep:
        *results, info = self._envs.step(actions[self._own])
        finals = info.get("final_obs", np.full(self._envs.num_envs, None))
        parts = self._ranks.gather((*results, finals))
        columns = map(np.concatenate, zip(*parts, strict=True))
        observations, rewards, terminated, truncated, finals = columns
        return observations, rewards, terminated, truncated, {"final_obs": finals}

    def close_extras(self, **_: object) -> None:
        self._envs.close()
