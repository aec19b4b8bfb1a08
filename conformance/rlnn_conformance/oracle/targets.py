"""One-step targets."""

import numpy as np

from rlnn_conformance.oracle.advantages import bootstrapped
from rlnn_conformance.oracle.balls import Ball, Number, clip, maximum, minimum
from rlnn_conformance.oracle.distributions import softmax
from rlnn_conformance.oracle.sums import pick, total
from rlnn_conformance.oracle.tables import Table


def td_target(rewards: Ball, next_values: Ball, terminated: Table, gamma: float = 0.99) -> Ball:
    return bootstrapped(rewards, next_values, terminated, gamma)


def quantile_target(
    rewards: Ball, next_quantiles: Ball, terminated: Table, gamma: float = 0.99
) -> Ball:
    return td_target(rewards.unsqueezed(), next_quantiles, terminated[..., None], gamma)


def q_learning_target(
    rewards: Ball,
    next_q_values: Ball,
    terminated: Table,
    gamma: float = 0.99,
    selector_q_values: Ball | None = None,
    next_actions: Table | None = None,
    next_probs: Ball | None = None,
) -> Ball:
    if next_probs is not None:
        return td_target(rewards, total(next_probs * next_q_values, -1), terminated, gamma)
    if next_actions is None:
        next_actions = np.argmax((selector_q_values or next_q_values).value, axis=-1)
    return td_target(rewards, pick(next_q_values, next_actions), terminated, gamma)


def twin_q_target(
    rewards: Ball,
    next_q_values: Ball,
    twin_next_q_values: Ball,
    terminated: Table,
    gamma: float = 0.99,
    next_log_probs: Ball | None = None,
    alpha: float = 0.0,
) -> Ball:
    value = minimum(next_q_values, twin_next_q_values)
    value = value if next_log_probs is None else value - alpha * next_log_probs
    return td_target(rewards, value, terminated, gamma)


def td3_target_actions(
    actions: Ball,
    noise: Ball,
    low: Number = -1.0,
    high: Number = 1.0,
    sigma: float = 0.2,
    noise_clip: float = 0.5,
) -> Ball:
    nudge = clip(sigma * noise, -noise_clip, noise_clip) * (actions.beside(high) - low) / 2
    return clip(actions + nudge, low, high)


def categorical_target(
    rewards: Ball,
    next_logits: Ball,
    terminated: Table,
    v_min: float,
    v_max: float,
    gamma: float = 0.99,
) -> Ball:
    """Each moved atom gives its mass to the atoms within one spacing, by how near they are."""
    atoms = np.arange(next_logits.shape[-1], dtype=float)
    spacing = (rewards.beside(v_max) - v_min) / atoms[-1]
    moved = quantile_target(rewards, spacing * atoms + v_min, terminated, gamma)
    places = (clip(moved, v_min, v_max) - v_min) / spacing
    nearness = maximum(1 - abs(places.unsqueezed(-2) - atoms[:, None]), 0.0)
    return total(nearness * softmax(next_logits).probs.unsqueezed(-2), -1)
