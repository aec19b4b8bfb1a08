"""Copies of an environment in this process."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from rlnn_core.arrays import HostArray
from rlnn_core.errors import EnvError

Env: TypeAlias = gym.Env[Any, Any]
Vector: TypeAlias = VectorEnv[HostArray, HostArray, HostArray]
Info: TypeAlias = dict[str, HostArray]
VectorStep: TypeAlias = tuple[HostArray, HostArray, HostArray, HostArray, Info]
"""Observations, rewards, `terminated`, `truncated`, and the infos."""


class SyncEnvs(Vector):
    """Resets within the step, so that none is spent on a reset.

    It gathers no infos, which take Gymnasium's own class as long as a small environment's steps.
    """

    def __init__(self, envs: Sequence[Env]) -> None:
        self.envs, self.num_envs = list(envs), len(envs)
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        spaces = envs[0].observation_space, envs[0].action_space
        if any((env.observation_space, env.action_space) != spaces for env in envs):
            raise EnvError("env made environments whose spaces differ; every copy needs the same")
        self.single_observation_space, self.single_action_space = spaces

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[HostArray, Info]:
        seeds = [None if seed is None else seed + copy for copy in range(self.num_envs)]
        return self._stacked(
            [env.reset(seed=x)[0] for env, x in zip(self.envs, seeds, strict=True)]
        ), {}

    def step(self, actions: HostArray) -> VectorStep:
        steps, finals = [], np.empty(self.num_envs, object)
        for copy, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            observation, reward, terminated, truncated, _ = env.step(action)
            if terminated or truncated:
                # A copy, as an environment may write its next observation over this one.
                finals[copy], observation = self._stacked([observation])[0], env.reset()[0]
            steps.append((observation, reward, terminated, truncated))
        observations, rewards, ends, cuts = zip(*steps, strict=True)
        return (
            self._stacked(observations),
            self._one_each("reward", rewards, float),
            self._one_each("terminated", ends, bool),
            self._one_each("truncated", cuts, bool),
            {"final_obs": finals},
        )

    def close_extras(self, **options: object) -> None:
        for env in self.envs:
            env.close()

    def _one_each(self, name: str, values: Sequence[object], dtype: type) -> HostArray:
        try:
            return np.array(values, dtype).reshape(self.num_envs)
        except (ValueError, TypeError):
            raise EnvError(f"each copy's {name} must be one number, got {values!r:.200}") from None

    def _stacked(self, observations: Sequence[object]) -> HostArray:
        space = self.single_observation_space
        try:
            stacked = np.array(observations)
        except ValueError:
            raise EnvError(
                f"the environment gave observations of mixed shapes, but its space is {space}"
            ) from None
        dtype = np.dtype(space.dtype)
        fits = stacked.dtype == dtype or np.can_cast(stacked.dtype, dtype, "same_kind")
        if stacked.shape[1:] != space.shape or not fits:
            raise EnvError(
                f"the environment gave an observation of shape {stacked.shape[1:]} and dtype "
                f"{stacked.dtype}, but its space is {space}"
            )
        return stacked.astype(dtype, copy=False)
