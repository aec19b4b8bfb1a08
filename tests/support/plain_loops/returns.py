"""Returns along time, as forward sums."""

import math

import numpy as np

from plain_loops import reductions
from plain_loops.advantages import discounted_sum, episodes, td_error
from plain_loops.kl import estimate
from plain_loops.tables import Index, Table, bounded, fill, rows


def _window(
    steps: list[Index], rewards: Table, next_values: Table, terminated: Table, gamma: float
) -> float:
    """The rewards of `steps`, and then the value after the last of them."""
    tail = 0.0 if terminated[steps[-1]] else float(next_values[steps[-1]])
    return discounted_sum([float(rewards[at]) for at in steps] + [tail], gamma)


def n_step_returns(
    rewards: Table,
    next_values: Table,
    terminated: Table,
    n: int,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    axis: int = -1,
) -> Table:
    returns = np.zeros(rewards.shape)
    for episode in episodes(terminated, truncated, mask, axis):
        for t, at in enumerate(episode):
            returns[at] = _window(episode[t : t + n], rewards, next_values, terminated, gamma)
    return returns


def lambda_returns(
    rewards: Table,
    next_values: Table,
    terminated: Table,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    axis: int = -1,
) -> Table:
    """The λ-weighted mean of every n-step return, the longest taking the weight that is left."""
    returns = np.zeros(rewards.shape)
    for episode in episodes(terminated, truncated, mask, axis):
        for t, start in enumerate(episode):
            gathered = 0.0
            for k, at in enumerate(episode[t:]):
                gathered += gamma**k * float(rewards[at])
                tail = 0.0 if terminated[at] else gamma ** (k + 1) * float(next_values[at])
                returns[start] += lam**k * (1 if at == episode[-1] else 1 - lam) * (gathered + tail)
    return returns


def vtrace(
    rewards: Table,
    values: Table,
    next_values: Table,
    log_ratios: Table,
    terminated: Table,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    pg_rho_max: float = 1.0,
    axis: int = -1,
) -> tuple[Table, Table]:
    advantages, returns = np.zeros(rewards.shape), np.zeros(rewards.shape)
    for episode in episodes(terminated, truncated, mask, axis):
        ratios = [math.exp(bounded(float(log_ratios[at]))) for at in episode]
        errors = [td_error(at, rewards, values, next_values, terminated, gamma) for at in episode]
        corrections = [0.0] * (len(episode) + 1)
        for t in range(len(episode)):
            trace = 1.0
            for ratio, error in zip(ratios[t:], errors[t:], strict=True):
                corrections[t] += trace * min(rho_max, ratio) * error
                trace *= gamma * lam * min(c_max, ratio)
        for t, at in enumerate(episode):
            returns[at] = values[at] + corrections[t]
            advantages[at] = min(pg_rho_max, ratios[t]) * (
                errors[t] + gamma * lam * corrections[t + 1]
            )
    return advantages, returns


def rewards_to_go(token_rewards: Table, mask: Table | None = None, gamma: float = 1.0) -> Table:
    returns = np.zeros(token_rewards.shape)
    for row in rows(token_rewards.shape, mask):
        rewards = [float(token_rewards[at]) for at in row]
        for t, at in enumerate(row):
            returns[at] = discounted_sum(rewards[t:], gamma)
    return returns


def reinforce_pp_advantages(
    token_rewards: Table, mask: Table | None = None, gamma: float = 1.0, ddof: int = 0
) -> tuple[Table, Table]:
    returns = rewards_to_go(token_rewards, mask, gamma)
    return reductions.whiten(returns, mask, ddof), returns


def remax_advantages(
    token_rewards: Table, baselines: Table, mask: Table | None = None
) -> tuple[Table, Table]:
    returns = rewards_to_go(token_rewards, mask)
    return fill(returns.shape, mask, lambda at: returns[at] - baselines[at[:-1]]), returns


def kl_shaped_rewards(
    token_rewards: Table,
    log_probs: Table,
    ref_log_probs: Table,
    kl_coef: float,
    mask: Table | None = None,
    estimator: str = "k1",
) -> Table:
    def reward(at: Index) -> float:
        kl = estimate(estimator, float(log_probs[at] - ref_log_probs[at]), 0.0, None)
        return float(token_rewards[at]) - kl_coef * kl

    return fill(token_rewards.shape, mask, reward)


def overlong_penalty(
    lengths: Table, limit: int, buffer: int, coef: float = 1.0, capped: bool = True
) -> Table:
    def penalty(at: Index) -> float:
        if lengths[at] <= limit - buffer:
            return 0.0
        if capped and lengths[at] > limit:
            return -coef
        return coef * (limit - buffer - int(lengths[at])) / buffer

    return fill(lengths.shape, None, penalty)
