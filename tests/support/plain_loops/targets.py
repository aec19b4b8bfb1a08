"""One-step targets."""

import math

import numpy as np

from plain_loops.distributions import log_softmax
from plain_loops.tables import Index, Table, clamp, fill


def td_target(rewards: Table, next_values: Table, terminated: Table, gamma: float = 0.99) -> Table:
    def target(at: Index) -> float:
        step = at[: rewards.ndim]
        return float(rewards[step] + (0.0 if terminated[step] else gamma * next_values[at]))

    return fill(next_values.shape, None, target)


def quantile_target(
    rewards: Table, next_quantiles: Table, terminated: Table, gamma: float = 0.99
) -> Table:
    return td_target(rewards, next_quantiles, terminated, gamma)


def q_learning_target(
    rewards: Table,
    next_q_values: Table,
    terminated: Table,
    gamma: float = 0.99,
    selector_q_values: Table | None = None,
    next_actions: Table | None = None,
    next_probs: Table | None = None,
) -> Table:
    def value(at: Index) -> float:
        q = [float(each) for each in next_q_values[at]]
        if next_probs is not None:
            return math.fsum(p * each for p, each in zip(next_probs[at], q, strict=True))
        if next_actions is not None:
            return q[int(next_actions[at])]
        judged = q if selector_q_values is None else list(selector_q_values[at])
        return q[judged.index(max(judged))]

    return td_target(rewards, fill(rewards.shape, None, value), terminated, gamma)


def twin_q_target(
    rewards: Table,
    next_q_values: Table,
    twin_next_q_values: Table,
    terminated: Table,
    gamma: float = 0.99,
    next_log_probs: Table | None = None,
    alpha: float = 0.0,
) -> Table:
    def value(at: Index) -> float:
        entropy = 0.0 if next_log_probs is None else -next_log_probs[at]
        return float(min(next_q_values[at], twin_next_q_values[at]) + alpha * entropy)

    return td_target(rewards, fill(rewards.shape, None, value), terminated, gamma)


def td3_target_actions(
    actions: Table,
    noise: Table,
    low: Table | float = -1.0,
    high: Table | float = 1.0,
    sigma: float = 0.2,
    noise_clip: float = 0.5,
) -> Table:
    lows, highs = np.broadcast_to(low, actions.shape), np.broadcast_to(high, actions.shape)

    def action(at: Index) -> float:
        nudge = clamp(sigma * noise[at], -noise_clip, noise_clip) * (highs[at] - lows[at]) / 2
        return clamp(actions[at] + nudge, lows[at], highs[at])

    return fill(actions.shape, None, action)


def categorical_target(
    rewards: Table,
    next_logits: Table,
    terminated: Table,
    v_min: float,
    v_max: float,
    gamma: float = 0.99,
) -> Table:
    target, last = np.zeros(next_logits.shape), next_logits.shape[-1] - 1
    spacing = (v_max - v_min) / last
    for at in np.ndindex(*rewards.shape):
        for j, log_mass in enumerate(log_softmax(next_logits[at])):
            moved = float(rewards[at]) + (0.0 if terminated[at] else gamma * (v_min + j * spacing))
            place = (clamp(moved, v_min, v_max) - v_min) / spacing
            below = min(math.floor(place), last - 1)
            target[(*at, below)] += math.exp(log_mass) * (below + 1 - place)
            target[(*at, below + 1)] += math.exp(log_mass) * (place - below)
    return target
