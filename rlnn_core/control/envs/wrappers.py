"""Wrappers that a setting names, and those that bring what rlnn needs of a copy into its info."""

from collections.abc import Sequence
from typing import Any, SupportsFloat, TypeVar

import gymnasium as gym
import numpy as np
from gymnasium.vector import VectorEnv, VectorRewardWrapper

from rlnn_core.config.references import find_function
from rlnn_core.config.wrapper_names import NamedWrapper
from rlnn_core.control.envs.fields import MASK
from rlnn_core.control.envs.vector import Env, Info, Vector, layers
from rlnn_core.errors import ConfigError, EnvError, suggestion

E = TypeVar("E", Env, Vector)
GAME_GOES_ON = "game_goes_on"


def wrapped_in(named: NamedWrapper, env: E) -> E:
    batched = isinstance(env, VectorEnv)
    wrapper = _found(named, batched)
    if isinstance(wrapper, type) and issubclass(wrapper, gym.Env if batched else VectorEnv):
        raise ConfigError(
            f"wrappers: {named.text} is for {'one' if batched else 'a vector'} environment, but "
            f"this is {'a batched one; use a vector wrapper' if batched else 'a single one'}"
        )
    try:
        wrapped: E = wrapper(env, *named.arguments, **named.options)
    except Exception as error:
        raise EnvError(f"wrappers: {named.text} cannot wrap {env}: {error!r}") from error
    if not isinstance(wrapped, VectorEnv if batched else gym.Env):
        raise EnvError(f"wrappers: {named.text} gave {wrapped!r:.60}, and not an environment")
    return wrapped


def _found(named: NamedWrapper, batched: bool) -> Any:
    if ":" in named.name:
        return find_function("wrappers", named.name)
    home = gym.wrappers.vector if batched else gym.wrappers
    if named.name not in home.__all__:
        raise ConfigError(
            f"wrappers: {home.__name__} has no {named.name}; write another module's as "
            f"module:{named.name}, or {suggestion(named.name, home.__all__)}"
        )
    return find_function("wrappers", f"{home.__name__}:{named.name}")


def finished(env: Env, wrappers: Sequence[NamedWrapper], *, masks: bool) -> Env:
    """`env` in its wrappers. Its info then has its `action_masks()`, SB3's mark of a lost life,
    and each episode's return as it was beneath those wrappers."""
    tally = None
    if wrappers:
        env = tally = _Tally(env)
    for wrapper in wrappers:
        env = wrapped_in(wrapper, env)
    masks = masks and env.has_wrapper_attr("action_masks")
    lives = env.has_wrapper_attr("was_real_done")
    return _Informing(env, masks, lives, tally) if masks or lives or wrappers else env


def changes_rewards(envs: Vector) -> bool:
    """Whether one of Gymnasium's reward wrappers is in reach."""
    *outer, base = layers(envs)
    inner = next(iter(getattr(base, "envs", ())), None)
    while isinstance(inner, gym.Wrapper):
        outer.append(inner)  # type: ignore[arg-type]
        inner = inner.env
    kinds = gym.RewardWrapper, VectorRewardWrapper
    return any(isinstance(x, kinds) or type(x).__name__ == "NormalizeReward" for x in outer)


class _Tally(gym.Wrapper[Any, Any, Any, Any]):
    total = 0.0

    def reset(self, **options: Any) -> tuple[Any, Info]:
        self.total = 0.0
        return self.env.reset(**options)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        result = self.env.step(action)
        self.total += float(np.sum(result[1]))  # type: ignore[call-overload]
        return result


class _Informing(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Env, masks: bool, lives: bool, tally: _Tally | None) -> None:
        super().__init__(env)
        self._masks, self._lives, self._tally = masks, lives, tally

    def reset(self, **options: Any) -> tuple[Any, Info]:
        observation, info = self.env.reset(**options)
        return observation, self._with_mask(info)

    def step(self, action: Any) -> tuple[Any, SupportsFloat, bool, bool, Info]:
        observation, reward, terminated, truncated, info = self.env.step(action)
        if not terminated:
            info = self._with_mask(info)
        elif self._lives and not self.env.get_wrapper_attr("was_real_done"):
            info = {**info, GAME_GOES_ON: True}
        if (terminated or truncated) and self._tally is not None and GAME_GOES_ON not in info:
            info = {"episode": {"r": self._tally.total}, **info}
        return observation, reward, terminated, truncated, info

    def _with_mask(self, info: Info) -> Info:
        return {MASK: self.env.get_wrapper_attr("action_masks")(), **info} if self._masks else info
