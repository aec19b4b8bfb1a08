"""Making Gymnasium environments."""

from collections.abc import Callable
from typing import Any, TypeAlias

import gymnasium as gym
from gymnasium.vector import VectorEnv

from rlnn_core.control.envs.vector import Env, SyncEnvs, Vector
from rlnn_core.errors import ArgumentTypeError, ConfigError, EnvError

EnvSource: TypeAlias = str | Callable[[], Env]
"""A Gymnasium id, or a function that makes one environment."""

AnyEnv: TypeAlias = EnvSource | Env | VectorEnv[Any, Any, Any]


MOST_COPIES = 2**16
"""Copies are stepped one by one in Python, and making this many already takes some seconds."""


def make_env(source: EnvSource) -> Env:
    if callable(source):
        if isinstance(env := source(), VectorEnv):
            raise EnvError("env made a vector environment; pass that itself, and not its maker")
        return env
    if not isinstance(source, str):
        raise ArgumentTypeError(
            f"env must be a Gymnasium id or a function that makes an environment, got {source!r}; "
            "several copies are needed, so pass lambda: gymnasium.make(...)"
        )
    try:
        return gym.make(source)
    except (gym.error.DependencyNotInstalled, ImportError) as error:
        raise EnvError(f"environment {source!r} needs a missing package: {error}") from error
    except (gym.error.Error, ValueError, TypeError) as error:
        raise EnvError(
            f"cannot make environment {source!r}: {error} Use a registered id such as "
            "CartPole-v1, or module:id to import the module that registers it"
        ) from error


def make_envs(source: EnvSource, copies: int) -> list[Env]:
    if copies > MOST_COPIES:
        raise ConfigError(
            f"num_envs={copies} is over the {MOST_COPIES:,} copies that rlnn makes in one process; "
            "lower it, or pass a vector environment of your own"
        )
    envs = [make_env(source) for _ in range(copies)]
    if len({id(env.unwrapped) for env in envs}) < copies:
        raise EnvError("env returned the same environment twice; it must make a new one each time")
    return envs


def time_limit(env: Env) -> int | None:
    limit = env.has_wrapper_attr("_max_episode_steps") and env.get_wrapper_attr(
        "_max_episode_steps"
    )
    return limit or None


def make_vector_env(source: AnyEnv, copies: int) -> Vector:
    if isinstance(source, VectorEnv):
        return source
    return SyncEnvs([source] if isinstance(source, gym.Env) else make_envs(source, copies))
