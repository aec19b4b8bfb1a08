"""Scoring a policy on fresh episodes."""

import logging
import math
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from typing import SupportsFloat

import gymnasium as gym
import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.making import EnvSource, make_envs, time_limit
from rlnn_core.control.envs.vector import Env
from rlnn_core.errors import DivergedError, EnvError

_COPIES = 10
_UNLIMITED_EPISODE_STEPS = 10_000
_log = logging.getLogger("rlnn")


def mean_return(
    source: EnvSource, act: Callable[[HostArray], HostArray], episodes: int, seed: int
) -> float:
    """The mean return of `episodes` whole episodes, of which the i-th is seeded with seed + i."""
    returns = np.zeros(episodes)
    with ExitStack() as stack:
        envs = [stack.enter_context(env) for env in make_envs(source, min(episodes, _COPIES))]
        _warn_of_running_statistics(envs[0])
        # A greedy policy can circle for ever where nothing sets a time limit.
        limit = time_limit(envs[0]) or _UNLIMITED_EPISODE_STEPS
        for first in range(0, episodes, len(envs)):
            live = dict(enumerate(envs[: episodes - first]))
            observations = np.stack(
                [env.reset(seed=seed + first + i)[0] for i, env in live.items()]
            ).astype(envs[0].observation_space.dtype)
            for _ in range(limit):
                actions = act(observations)
                for i, env in list(live.items()):
                    observations[i], reward, terminated, truncated, _info = env.step(actions[i])
                    returns[first + i] += _number(reward)
                    if terminated or truncated:
                        del live[i]
                if not live:
                    break
            else:
                warnings.warn(
                    f"the environment has no time limit, so evaluation stopped at {limit} steps",
                    stacklevel=1,
                )
    score = float(returns.mean())
    if not math.isfinite(score):
        raise DivergedError("the environment gave a non-finite reward in evaluation")
    return score


def _warn_of_running_statistics(env: Env) -> None:
    """A fresh copy's statistics are not those of training, which no checkpoint holds either."""
    while isinstance(env, gym.Wrapper):
        if isinstance(env, gym.wrappers.NormalizeObservation) and env.update_running_mean:
            _log.warning(
                "the environment's NormalizeObservation starts afresh in evaluation, so the policy "
                "sees other inputs than in training and the score is too low; drop that wrapper, "
                "and for PPO set normalize_observations=true"
            )
        if isinstance(env, gym.wrappers.NormalizeReward):
            _log.warning(
                "the environment's NormalizeReward makes this score a normalised return, and not "
                "the true one; drop that wrapper, as PPO's scale_rewards does the same"
            )
        env = env.env


def _number(reward: SupportsFloat) -> float:
    if shape := np.asarray(reward).shape:
        raise EnvError(f"the environment's reward must be a number, got shape {shape}")
    return float(reward)
