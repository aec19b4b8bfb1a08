"""Returns along time."""

from functools import partial
from typing import Any

import numpy as np

from rlnn_conformance.oracle import reductions
from rlnn_conformance.oracle.advantages import Steps, bootstrapped
from rlnn_conformance.oracle.balls import Ball, minimum, where
from rlnn_conformance.oracle.kl import BOUND, estimate, ratio_of
from rlnn_conformance.oracle.sums import ahead, discounted
from rlnn_conformance.oracle.tables import Table


def n_step_returns(
    rewards: Ball,
    next_values: Ball,
    terminated: Table,
    n: int,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    axis: int = -1,
) -> Ball:
    """Puts blocks of 1, 2, 4… steps in front of the one-step return, by the bits of n − 1."""
    steps = Steps(rewards.shape, mask, axis)
    going_on = steps.going_on(terminated, truncated)
    returns, rewards = steps.packed(bootstrapped(rewards, next_values, terminated, gamma), rewards)
    gathered, decay = where(going_on, rewards, returns), where(going_on, rewards.beside(gamma), 0.0)
    for bit in range((n - 1).bit_length()):
        later = partial(ahead, steps=2**bit)
        if (n - 1) >> bit & 1:
            returns = gathered + decay * returns.moved(later)
        gathered, decay = gathered + decay * gathered.moved(later), decay * decay.moved(later)
    return steps.unpacked(returns)


def n_step_estimate(values: Ball, **case: Any) -> tuple[Ball, Ball]:
    returns = n_step_returns(**case)
    return reductions.masked(returns - values, case.get("mask")), returns


def lambda_returns(
    rewards: Ball,
    next_values: Ball,
    terminated: Table,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    axis: int = -1,
) -> Ball:
    steps = Steps(rewards.shape, mask, axis)
    rewards, next_values = steps.packed(rewards, next_values)
    onward = where(steps.going_on(terminated, truncated), rewards.beside(lam), 0.0)
    now = bootstrapped(rewards, (1 - onward) * next_values, steps.table(terminated), gamma)
    return steps.unpacked(discounted(now, gamma * onward))


def vtrace(
    rewards: Ball,
    values: Ball,
    next_values: Ball,
    log_ratios: Ball,
    terminated: Table,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    pg_rho_max: float = 1.0,
    axis: int = -1,
    bound: float = BOUND,
) -> tuple[Ball, Ball]:
    steps = Steps(rewards.shape, mask, axis)
    errors = bootstrapped(rewards, next_values, terminated, gamma) - values
    errors, values, ratios = steps.packed(errors, values, ratio_of(log_ratios, bound))
    decay = where(steps.going_on(terminated, truncated), errors.beside(gamma) * lam, 0.0)
    corrections = discounted(minimum(ratios, rho_max) * errors, decay * minimum(ratios, c_max))
    advantages = minimum(ratios, pg_rho_max) * (errors + decay * corrections.moved(ahead))
    return steps.unpacked(advantages), steps.unpacked(values + corrections)


def rewards_to_go(token_rewards: Ball, mask: Table | None = None, gamma: float = 1.0) -> Ball:
    steps = Steps(token_rewards.shape, mask)
    (rewards,) = steps.packed(token_rewards)
    return steps.unpacked(discounted(rewards, rewards.beside(gamma)))


def reinforce_pp_advantages(
    token_rewards: Ball, mask: Table | None = None, gamma: float = 1.0, ddof: int = 0
) -> tuple[Ball, Ball]:
    returns = rewards_to_go(token_rewards, mask, gamma)
    return reductions.whiten(returns, mask, ddof), returns


def remax_advantages(
    token_rewards: Ball, baselines: Ball, mask: Table | None = None
) -> tuple[Ball, Ball]:
    returns = rewards_to_go(token_rewards, mask)
    return reductions.masked(returns - baselines.unsqueezed(), mask), returns


def kl_shaped_rewards(
    token_rewards: Ball,
    log_probs: Ball,
    ref_log_probs: Ball,
    kl_coef: float,
    mask: Table | None = None,
    estimator: str = "k1",
    bound: float = BOUND,
) -> Ball:
    no_drift = log_probs.beside(np.zeros(()))
    kl = estimate(estimator, log_probs - ref_log_probs, no_drift, None, bound)
    return reductions.masked(token_rewards - kl_coef * kl, mask)


def overlong_penalty(
    lengths: Table, limit: int, buffer: int, coef: float = 1.0, capped: bool = True
) -> Table:
    """Its inputs are whole numbers, which have no radius."""
    excess = np.maximum(lengths - (limit - buffer), 0)
    return np.asarray(-coef * (np.minimum(excess, buffer) if capped else excess) / buffer)
