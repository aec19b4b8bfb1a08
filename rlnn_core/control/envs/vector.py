"""Copies of an environment in this process, and what any vector environment's copies hold."""

from collections.abc import Collection, Iterator, Sequence
from copy import deepcopy
from typing import Any, TypeAlias

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Dict, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.fields import MASK, PerCopy
from rlnn_core.errors import EnvError

Env: TypeAlias = gym.Env[Any, Any]
Vector: TypeAlias = VectorEnv[Any, Any, Any]
Info: TypeAlias = dict[str, Any]
VectorStep: TypeAlias = tuple[Any, Any, Any, Any, Info]
"""Observations, rewards, `terminated`, `truncated`, and the infos."""


class SyncEnvs(Vector):
    """Resets within the step, so that none is spent on a reset.

    It merges no infos, which take Gymnasium's own class as long as a small environment's steps.
    """

    def __init__(self, envs: Sequence[Env]) -> None:
        self.envs, self.num_envs = list(envs), len(envs)
        self.metadata = {**envs[0].metadata, "autoreset_mode": AutoresetMode.SAME_STEP}
        spaces = envs[0].observation_space, envs[0].action_space
        if any((env.observation_space, env.action_space) != spaces for env in envs):
            raise EnvError("env made environments whose spaces differ; every copy needs the same")
        self.single_observation_space, self.single_action_space = spaces
        self._is_composite = isinstance(spaces[0], (Dict, Tuple))
        self.resting: Collection[int] = ()
        """Copies that stand still, as those do that have finished in an evaluation."""

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, Info]:
        seeds = [None if seed is None else seed + copy for copy in range(self.num_envs)]
        self._latest = [env.reset(seed=x) for env, x in zip(self.envs, seeds, strict=True)]
        observations, infos = zip(*self._latest, strict=True)
        return self._stacked(observations), _masks_in(infos)

    def step(self, actions: HostArray) -> VectorStep:
        steps: list[tuple[Any, Any, bool, bool, Info]] = []
        finals, final_infos = np.empty((2, self.num_envs), object)
        for copy, (env, action) in enumerate(zip(self.envs, actions, strict=True)):
            if copy in self.resting:
                steps.append((self._latest[copy][0], 0.0, False, False, self._latest[copy][1]))
                continue
            observation, reward, terminated, truncated, info = env.step(action)
            if terminated or truncated:
                # Copies, as an environment may write its next ones over these.
                finals[copy], final_infos[copy] = self._kept(observation), _kept_info(info)
                self._latest[copy] = observation, info = env.reset()
            steps.append((observation, reward, terminated, truncated, info))
        observations, rewards, ends, cuts, infos = zip(*steps, strict=True)
        return (
            self._stacked(observations),
            self._one_each("reward", rewards, float),
            self._one_each("terminated", ends, bool),
            self._one_each("truncated", cuts, bool),
            {"final_obs": finals, "final_info": final_infos, **_masks_in(infos)},
        )

    def call(self, name: str, *arguments: object) -> list[Any]:
        return [env.get_wrapper_attr(name)(*arguments) for env in self.envs]

    def set_attr(self, name: str, values: Sequence[object]) -> None:
        for env, value in zip(self.envs, values, strict=True):
            env.set_wrapper_attr(name, value)

    def render(self) -> tuple[Any, ...]:
        return (self.envs[0].render(),)

    def close_extras(self, **options: object) -> None:
        for env in self.envs:
            env.close()

    def _one_each(self, name: str, values: Sequence[object], dtype: type) -> HostArray:
        try:
            return np.array(values, dtype).reshape(self.num_envs)
        except (ValueError, TypeError):
            raise EnvError(f"each copy's {name} must be one number, got {values!r:.200}") from None

    def _kept(self, observation: object) -> object:
        stacked = self._stacked([observation])
        return deepcopy(observation) if isinstance(stacked, PerCopy) else stacked[0]

    def _stacked(self, observations: Sequence[object]) -> HostArray | PerCopy:
        space = self.single_observation_space
        if self._is_composite:
            return PerCopy(observations)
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


def _masks_in(infos: Sequence[Info]) -> Info:
    return {MASK: [info.get(MASK) for info in infos]} if infos[0] and MASK in infos[0] else {}


def _kept_info(info: Info) -> Info:
    return {**info, MASK: deepcopy(info[MASK])} if info and MASK in info else dict(info or {})


def layers(envs: Vector) -> Iterator[Vector]:
    """Each vector wrapper, outermost first, and then what they wrap."""
    while isinstance(envs, VectorWrapper):
        yield envs
        envs = envs.env
    yield envs


def of_copies(envs: Vector, name: str) -> list[Any]:
    """Each copy's attribute of that name, if there are separate copies and all have it."""
    *_, base = layers(envs)
    if not has_copies(base) or not all(base.call("has_wrapper_attr", name)):  # type: ignore[attr-defined]
        return []
    return list(base.call("get_wrapper_attr", name))  # type: ignore[attr-defined]


def has_copies(envs: Vector) -> bool:
    return isinstance(envs, (SyncEnvs, SyncVectorEnv, AsyncVectorEnv))


def reset_mode(envs: Vector) -> AutoresetMode:
    """Before Gymnasium 1.3, vector environments of one id share the metadata that names it."""
    for layer in layers(envs):
        own = vars(layer).get("_metadata") if isinstance(layer, VectorWrapper) else layer.metadata
        if mode := getattr(layer, "autoreset_mode", None) or (own or {}).get("autoreset_mode"):
            return AutoresetMode(mode)
    raise EnvError(
        f"{envs} does not say how it resets; set its metadata['autoreset_mode'] to a "
        "gymnasium.vector.AutoresetMode"
    )


def time_limit(envs: Vector) -> int | None:
    *_, base = layers(envs)
    holders = (base, base.spec, getattr(base.spec, "config", None))  # The last is EnvPool's.
    stated = [getattr(holder, "max_episode_steps", None) for holder in holders]
    limits = [*of_copies(envs, "_max_episode_steps"), *stated]
    return next((int(limit) for limit in limits if limit), None)
