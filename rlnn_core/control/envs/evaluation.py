"""Scoring a policy on fresh episodes."""

import math
import warnings
from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.stepping import Stepper
from rlnn_core.control.envs.vector import SyncEnvs, time_limit
from rlnn_core.errors import DivergedError

Policy: TypeAlias = Callable[[HostArray, HostArray], HostArray]
"""From encoded observations, and whether each starts an episode, to actions."""

COPIES = 10
_UNLIMITED_EPISODE_STEPS = 10_000


def mean_return(
    stepper: Stepper,
    policy: Policy,
    episodes: int,
    seed: int,
    watch: Callable[[], None] | None = None,
) -> float:
    """The mean return of `episodes` whole episodes, of which the i-th is seeded with seed + i.

    Each copy plays one episode in a round, so short episodes count no more often than long ones.
    `watch` is called before each step of the first episode.
    """
    envs, copies, returns = stepper.envs, stepper.num_envs, np.zeros(episodes)
    # A greedy policy can circle for ever where nothing sets a time limit.
    limit = time_limit(envs) or _UNLIMITED_EPISODE_STEPS
    for first in range(0, episodes, copies):
        finished = set(range(episodes - first, copies))
        if isinstance(envs, SyncEnvs):
            envs.resting = finished
        observations, starts = stepper.reset(seed + first), np.ones(copies, bool)
        for _ in range(limit):
            if watch is not None and first == 0 and 0 not in finished:
                watch()
            step = stepper.step(policy(observations, starts))
            observations, starts = step.observations, step.terminated | step.truncated
            for copy in step.returns.keys() - finished:
                returns[first + copy] = step.returns[copy]
                finished.add(copy)
            if len(finished) == copies:
                break
        else:
            for copy in set(range(copies)) - finished:
                returns[first + copy] = stepper.sums[copy]
            warnings.warn(
                f"the environment has no time limit, so evaluation stopped at {limit} steps",
                stacklevel=1,
            )
    score = float(returns.mean())
    if not math.isfinite(score):
        raise DivergedError("the environment gave a non-finite reward in evaluation")
    return score
