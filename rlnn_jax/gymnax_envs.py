"""gymnax's environments, of versions 0.0.9 and 1.0, as a `FunctionalEnv`."""

import dataclasses
from typing import Any

import gymnax
import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces

from rlnn_core.errors import ConfigError, EnvError, suggestion

_NEVER = 2**30


class GymnaxEnv:
    """`options` go to the environment's parameters where it has such, and else to its class."""

    def __init__(self, name: str, options: dict[str, Any]) -> None:
        if name not in gymnax.registered_envs:
            raise EnvError(f"gymnax has no {name!r}; {suggestion(name, gymnax.registered_envs)}")
        known = [field.name for field in dataclasses.fields(gymnax.make(name)[1])]
        try:
            self._env, params = gymnax.make(name, **{k: options[k] for k in options.keys() - known})
        except TypeError as error:
            raise ConfigError(
                f"env_kwargs: {error}; its parameters are {', '.join(known)}"
            ) from None
        self._params = params = params.replace(**{k: options[k] for k in options.keys() & known})
        self.observation_space = _converted(self._env.observation_space(params))
        self.action_space = _converted(self._env.action_space(params))
        self.max_episode_steps = int(params.max_steps_in_episode)

    def reset(self, key: jax.Array) -> tuple[Any, Any]:
        observation, state = self._env.reset_env(key, self._params)
        return self._shaped(observation), state

    def step(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, ...]:
        env, params = self._env, self._params
        observation, after, reward, done, _ = env.step_env(key, state, action, params)
        if hasattr(env, "is_truncated"):
            terminated, truncated = done, env.is_truncated(after, params)
        else:  # Before 1.0 one flag stands for both, so ask what it would be with no time limit.
            unlimited = params.replace(max_steps_in_episode=_NEVER)
            terminated = jnp.logical_and(done, env.step_env(key, state, action, unlimited)[3])
            truncated = jnp.logical_and(done, jnp.logical_not(terminated))
        return self._shaped(observation), after, reward, terminated, truncated

    def _shaped(self, observation: Any) -> Any:
        """Some give an axis of length 1 more or fewer than their space has."""
        space = self.observation_space
        fits = isinstance(space, spaces.Box) and jnp.size(observation) == space.low.size
        return jnp.reshape(observation, space.shape or ()) if fits else observation


def _converted(space: Any) -> spaces.Space[Any]:
    if hasattr(space, "n"):
        return spaces.Discrete(int(space.n))
    if hasattr(space, "low"):
        shape = tuple(np.atleast_1d(space.shape).astype(int).tolist())
        low, high = (np.broadcast_to(np.asarray(x, "f"), shape) for x in (space.low, space.high))
        return spaces.Box(low, high, shape)
    if isinstance(space.spaces, dict):
        return spaces.Dict({key: _converted(inner) for key, inner in space.spaces.items()})
    return spaces.Tuple([_converted(inner) for inner in space.spaces])
