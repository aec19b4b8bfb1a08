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
        keys, steps, own = state
        finals, after, rewards, terminated, truncated = jax.vmap(self._step, (0, None, 0, 0))(
            keys, steps, own, actions
        )
        ended = jnp.logical_or(terminated, truncated)

        def restarted() -> Any:
            first, fresh = jax.vmap(self._restart, (0, None, 0, 0))(
                keys, steps, ended, (finals, after)
            )
            return first, jax.tree.map(lambda x, old: _as(x, old.dtype), fresh, own)

        like = jax.eval_shape(restarted)
        going_on = jax.tree.map(_widened, (finals, after), like)
        # Drawing a reset's random numbers can take longer than the step.
        observations, own = jax.lax.cond(ended.any(), restarted, lambda: going_on)
        results = observations, rewards, terminated, truncated, {"final_obs": finals}
        return (keys, steps + 1, own), results

    def render(self) -> None:
        raise EnvError("a functional environment draws no pictures, so it has no video")

    def _started(self, seeds: jax.Array) -> tuple[Any, Any]:
        def start(seed: jax.Array) -> tuple[Any, Any, Any]:
            key, for_reset = jax.random.split(jax.random.key(seed))
            observation, state = self._env.reset(for_reset)
            return observation, key, jax.tree.map(_strong, state)

        observations, keys, states = jax.vmap(start)(seeds)
        return observations, (keys, jnp.uint32(0), states)

    def _step(self, key: jax.Array, steps: jax.Array, state: Any, action: jax.Array) -> Any:
        """Keys come from a count, so that the compiler can drop one that is not used."""
        result = self._env.step(jax.random.fold_in(key, 2 * steps), state, action)
        if len(result) != 5:
            raise EnvError(
                "a FunctionalEnv's step must return (observation, state, reward, terminated, "
                f"truncated), got {len(result)} values"
            )
        return *result[:2], *(jnp.reshape(jnp.asarray(x), ()) for x in result[2:])

    def _restart(self, key: jax.Array, steps: jax.Array, ended: jax.Array, going_on: Any) -> Any:
        fresh = tuple(self._env.reset(jax.random.fold_in(key, 2 * steps + 1)))
        return jax.tree.map(lambda new, old: jnp.where(ended, new, old), fresh, going_on)


def _as(x: jax.Array, dtype: Any) -> jax.Array:
    """A key has no `astype`."""
    return x if x.dtype == dtype else x.astype(dtype)


def _widened(x: jax.Array, like: jax.ShapeDtypeStruct) -> jax.Array:
    """Each copy's value, as choosing between it and a reset's would give it."""
    if x.shape != like.shape:
        x = jax.vmap(lambda own: jnp.broadcast_to(own, like.shape[1:]))(x)
    return _as(x, like.dtype)


def _strong(leaf: Any) -> Any:
    """A weakly typed Python number would make the next call compile again."""
    array = jnp.asarray(leaf)
    return array.astype(array.dtype) if array.weak_type else array
