"""One-step targets for a critic. None carries a gradient.

They take `terminated` alone: a step that was only truncated bootstraps like any other.
"""

import math

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths import kinks
from rlnn_core.maths.bounds import read_bounds
from rlnn_core.maths.distributions import pick
from rlnn_core.maths.steps import bootstrap


def td_target(rewards: A, next_values: A, *, terminated: A, gamma: float = 0.99) -> A:
    """r + γ · V', or r alone where `terminated`. All arrays have one shape.

    >>> import numpy as np
    >>> td_target(np.ones(2), np.full(2, 6.0), terminated=np.array([0, 1]), gamma=0.5)
    array([4., 1.])
    """
    call = Call(rewards=rewards, next_values=next_values, terminated=terminated)
    call.same_shape()
    ends = call.flags("terminated")
    return call.result(backup(call, call.constant("next_values", ~ends), ends, gamma))


def q_learning_target(
    rewards: A,
    next_q_values: A,
    *,
    terminated: A,
    gamma: float = 0.99,
    selector_q_values: A | None = None,
    next_actions: A | None = None,
    next_probs: A | None = None,
) -> A:
    """`td_target` with V' = max Q' over the last axis of `next_q_values` (Watkins 1989).

    At most one of these chooses the action another way:

        selector_q_values   Q' at their first maximum: double Q-learning (van Hasselt et al. 2016)
        next_actions        Q' at those integers: SARSA
        next_probs          Σ π · Q': expected SARSA

    A Q-value of −inf rules an action out.

    >>> import numpy as np
    >>> q_learning_target(np.ones(1), np.array([[2.0, 6.0]]), terminated=np.zeros(1), gamma=0.5)
    array([4.])
    """
    call = Call(
        rewards=rewards,
        next_q_values=next_q_values,
        terminated=terminated,
        selector_q_values=selector_q_values,
        next_actions=next_actions,
        next_probs=next_probs,
    )
    choosers = [
        name for name in ("selector_q_values", "next_actions", "next_probs") if call.given(name)
    ]
    if len(choosers) > 1:
        raise ArgumentValueError(f"{' and '.join(choosers)} each choose the next action; pass one")
    xp, shape = call.xp, call.with_last_axis("next_q_values", "the actions")
    call.same_shape("terminated", "next_actions")
    call.has_shape("selector_q_values", shape)
    call.has_shape("next_probs", shape)
    ends = call.flags("terminated")
    read = ~ends[..., None]
    q = call.constant("next_q_values", read, allow="finite or -inf")
    if selector_q_values is not None:
        selector = call.constant("selector_q_values", read, allow="finite or -inf")
        chosen = pick(call, q, xp.argmax(selector, axis=-1))
        value = xp.where(xp.any(xp.isnan(selector), axis=-1), math.nan, chosen)
    elif next_actions is not None:
        value = pick(call, q, call.integers("next_actions", ~ends, below=shape[-1]))
    elif next_probs is not None:
        probs = call.constant("next_probs", read)
        value = xp.sum(probs * xp.where(probs == 0, 0.0, q), axis=-1)
    else:
        value = xp.max(q, axis=-1)
    return call.result(backup(call, value, ends, gamma))


def twin_q_target(
    rewards: A,
    next_q_values: A,
    twin_next_q_values: A,
    *,
    terminated: A,
    gamma: float = 0.99,
    next_log_probs: A | None = None,
    alpha: float | None = None,
) -> A:
    """`td_target` with V' = min(Q'₁, Q'₂) − α · log π': TD3's, and with the last term SAC's.

    All arrays have one shape, so sum `next_log_probs` over the action's dimensions first.

    >>> import numpy as np
    >>> one = np.ones(1)
    >>> twin_q_target(one, 4 * one, 2 * one, terminated=np.zeros(1), gamma=0.5)
    array([2.])
    """
    call = Call(
        rewards=rewards,
        next_q_values=next_q_values,
        twin_next_q_values=twin_next_q_values,
        terminated=terminated,
        next_log_probs=next_log_probs,
    )
    call.same_shape()
    if (alpha is None) != (next_log_probs is None):
        raise ArgumentValueError("alpha and next_log_probs go together; pass both or neither")
    ends = call.flags("terminated")
    first, second = (
        call.constant("next_q_values", ~ends),
        call.constant("twin_next_q_values", ~ends),
    )
    value = kinks.minimum(call.xp, first, second)
    if alpha is not None:
        alpha = call.setting("alpha", alpha, checks.NON_NEGATIVE)
        value = value - alpha * call.constant("next_log_probs", ~ends)
    return call.result(backup(call, value, ends, gamma))


def td3_target_actions(
    actions: A,
    noise: A,
    *,
    low: A | float = -1.0,
    high: A | float = 1.0,
    sigma: float = 0.2,
    noise_clip: float = 0.5,
) -> A:
    """TD3's smoothed target actions (Fujimoto et al. 2018), for standard normal `noise`.

        clip(a + ½(high − low) · clip(σ · noise, ±noise_clip), low, high)

    `noise` has the shape of `actions`, [..., dimensions]. The bounds are numbers or [dimensions].

    >>> import numpy as np
    >>> td3_target_actions(np.array([[0.0, 0.9]]), np.array([[-9.0, 1.0]]))
    array([[-0.5,  1. ]])
    """
    call = Call(actions=actions, noise=noise)
    call.same_shape()
    xp, (lowest, highest) = call.xp, read_bounds(call, low, high)
    limit = call.setting("noise_clip", noise_clip, checks.LIMIT)
    scaled = call.setting("sigma", sigma, checks.NON_NEGATIVE) * call.constant("noise")
    moved = call.constant("actions") + 0.5 * (highest - lowest) * kinks.clip(
        xp, scaled, -limit, limit
    )
    return call.result(kinks.clip(xp, moved, lowest, highest))


def backup(
    call: Call[object], next_values: Array, terminated: Array, gamma: float | Array
) -> Array:
    """The target from the call's `rewards`, which spread over a further axis of `next_values`."""
    rewards = call.constant("rewards")
    if next_values.ndim > rewards.ndim:
        rewards, terminated = rewards[..., None], terminated[..., None]
    gamma = call.setting("gamma", gamma, checks.UNIT)
    return bootstrap(call.xp, rewards, next_values, terminated, gamma)
