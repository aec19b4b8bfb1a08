"""Environments that are pure functions of their state, and so can be compiled."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from rlnn_core.arrays import Array

if TYPE_CHECKING:
    from gymnasium.spaces import Space


@runtime_checkable
class FunctionalEnv(Protocol):
    """One copy of an environment, written in JAX. rlnn makes the copies, and resets each.

    The two spaces are Gymnasium's. A state is any tree of arrays. PPO on JAX compiles the
    environment with its policy, and every other learner and backend calls it step by step.
    """

    @property
    def observation_space(self) -> Space[Any]: ...

    @property
    def action_space(self) -> Space[Any]: ...

    def reset(self, key: Array, /) -> tuple[Any, Any]:
        """The first observation, and the state."""

    def step(
        self, key: Array, state: Any, action: Array, /
    ) -> tuple[Any, Any, Array, Array, Array]:
        """The observation, the state, the reward, `terminated` and `truncated`."""
