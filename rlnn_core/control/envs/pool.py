"""EnvPool, with the seeded reset that Gymnasium's vector environments have."""

from typing import Any

import envpool
import numpy as np
from gymnasium.vector.utils import batch_space

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.vector import Info, Vector, VectorStep
from rlnn_core.control.envs.wrappers import GAME_GOES_ON
from rlnn_core.errors import EnvError, suggestion


class Pool(Vector):
    """EnvPool takes its seed when it is made, so a reset with a seed makes it anew."""

    _unused_seed: int | None

    def __init__(self, name: str, copies: int, seed: int, options: dict[str, Any]) -> None:
        if name not in (known := envpool.list_all_envs()):
            raise EnvError(f"EnvPool has no {name!r}; {suggestion(name, known)[:200]}")
        if taken := {"num_envs", "batch_size", "seed"} & options.keys():
            raise EnvError(f"env_kwargs cannot set {taken.pop()}, which the learner chooses")
        self._name, self._options, self.num_envs = name, options, copies
        self._pool = pool = self._made(seed)
        self.metadata, self.spec = dict(pool.metadata), pool.spec
        self.single_observation_space = pool.single_observation_space
        self.single_action_space = pool.single_action_space
        self.observation_space = batch_space(self.single_observation_space, copies)
        self.action_space = batch_space(self.single_action_space, copies)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, Info]:
        if seed is not None and seed != self._unused_seed:
            self._pool.close()
            self._pool = self._made(seed)
        self._unused_seed, self._scores = None, np.zeros(self.num_envs)
        return self._pool.reset(options=options)  # type: ignore[no-any-return]

    def step(self, actions: HostArray) -> VectorStep:
        observations, rewards, terminated, truncated, info = self._pool.step(actions)
        if "reward" in info and "terminated" in info:  # Atari may clip rewards, and end at a life.
            self._scores += info["reward"]
            over = info["terminated"].astype(bool) | truncated
            info = {**info, "episode": {"r": self._scores}, "_episode": over, GAME_GOES_ON: ~over}
            self._scores = np.where(over, 0, self._scores)
        return observations, rewards, terminated, truncated, info

    def render(self) -> Any:
        return self._pool.render()

    def close_extras(self, **options: object) -> None:
        self._pool.close()

    def _made(self, seed: int) -> Any:
        self._unused_seed = seed
        options = {"num_envs": self.num_envs, "seed": seed % 2**30, **self._options}
        return envpool.make_gymnasium(self._name, **options)
