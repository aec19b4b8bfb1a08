"""Copies of an environment, spread over ranks."""

from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv

from rlnn_core.control.envs.making import AnyEnv, make_vector_env
from rlnn_core.errors import ConfigError
from rlnn_core.ranks import Ranks


class ShardedEnvs(VectorEnv[Any, Any, Any]):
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

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        observations, _ = self._envs.reset(seed=seed + self._own.start)
        return np.concatenate(self._ranks.gather(observations)), {}

    def step(self, actions: Any) -> Any:
        *results, info = self._envs.step(actions[self._own])
        finals = info.get("final_obs", np.full(self._envs.num_envs, None))
        parts = self._ranks.gather((*results, finals))
        *joined, finals = (np.concatenate(column) for column in zip(*parts, strict=True))
        return *joined, {"final_obs": finals}

    def close_extras(self, **_: Any) -> None:
        self._envs.close()
