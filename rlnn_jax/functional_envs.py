"""Copies of a `FunctionalEnv` as one vector environment."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode
from gymnasium.vector.utils import batch_space

from rlnn_core.control.envs.functional import FunctionalEnv
from rlnn_core.control.envs.vector import Info, Vector, VectorStep
from rlnn_core.errors import EnvError


class FunctionalEnvs(Vector):
    """`advance` is `step` as a pure function, for a compiled rollout."""

    def __init__(self, env: FunctionalEnv, copies: int) -> None:
        own = env.observation_space, env.action_space
        if not all(isinstance(space, spaces.Space) for space in own):
            raise EnvError(
                "a FunctionalEnv's observation_space and action_space must be Gymnasium spaces, "
                f"got {own[0]!r:.60}; for gymnax, pass the id as 'gymnax/ID'"
            )
        self._env, self.num_envs = env, copies
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self.single_observation_space, self.single_action_space = own
        self.observation_space, self.action_space = (batch_space(x, copies) for x in own)
        self.max_episode_steps = getattr(env, "max_episode_steps", None)
        self._start, self._advance = jax.jit(self._started), jax.jit(self.advance)
        self.state: Any = None

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple[Any, Info]:
        first = np.random.default_rng().integers(2**30) if seed is None else seed
        observations, self.state = self._start((first + np.arange(self.num_envs)).astype("I"))
        return observations, {}

    def step(self, actions: jax.Array) -> VectorStep:
        result: VectorStep
        self.state, result = self._advance(self.state, actions)
        return result

    def advance(self, state: Any, actions: jax.Array) -> tuple[Any, VectorStep]:
        keys, own = state
        state, (*results, finals) = jax.vmap(self._advance_one)(keys, own, actions)
        observations, rewards, terminated, truncated = results
        return state, (observations, rewards, terminated, truncated, {"final_obs": finals})

    def render(self) -> None:
        raise EnvError("a functional environment draws no pictures, so it has no video")

    def _started(self, seeds: jax.Array) -> tuple[Any, Any]:
        def start(seed: jax.Array) -> tuple[Any, Any]:
            key, for_reset = jax.random.split(jax.random.key(seed))
            observation, state = self._env.reset(for_reset)
            return observation, (key, jax.tree.map(_strong, state))

        return jax.vmap(start)(seeds)

    def _advance_one(self, key: jax.Array, state: Any, action: jax.Array) -> tuple[Any, Any]:
        key, for_step, for_reset = jax.random.split(key, 3)
        result = self._env.step(for_step, state, action)
        if len(result) != 5:
            raise EnvError(
                "a FunctionalEnv's step must return (observation, state, reward, terminated, "
                f"truncated), got {len(result)} values"
            )
        final, after, *numbers = result
        reward, terminated, truncated = (jnp.reshape(jnp.asarray(x), ()) for x in numbers)
        ended = jnp.logical_or(terminated, truncated)
        first, fresh = self._env.reset(for_reset)

        def next_leaf(old: jax.Array, new: jax.Array, going_on: jax.Array) -> jax.Array:
            kept = jnp.where(ended, new, going_on)
            return kept if kept.dtype == old.dtype else kept.astype(old.dtype)

        observation = jax.tree.map(lambda new, old: jnp.where(ended, new, old), first, final)
        state = jax.tree.map(next_leaf, state, fresh, after)
        return (key, state), (observation, reward, terminated, truncated, final)


def _strong(leaf: Any) -> Any:
    """A weakly typed Python number would make the next call compile again."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array
