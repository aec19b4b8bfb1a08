"""Rewards and advantages for tokens, with no critic. Arrays are [..., time]."""

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.maths import whitening
from rlnn_core.maths.kl import Estimator, kl_per_token
from rlnn_core.maths.reductions import read_rows, zero_masked
from rlnn_core.maths.steps import scan_counted
from rlnn_core.records import Estimate


def rewards_to_go(token_rewards: A, mask: A | None = None, *, gamma: float = 1.0) -> A:
    """G_t = r_t + γ · G_{t+1} over the counted tokens. A masked one costs no discount.

    >>> import numpy as np
    >>> rewards_to_go(np.array([1.0, 9.0, 2.0]), np.array([1, 0, 1]), gamma=0.5)
    array([2., 0., 2.])
    """
    call = Call(token_rewards=token_rewards, mask=mask)
    return call.result(_to_go(call, gamma)[0])


def reinforce_pp_advantages(
    token_rewards: A, mask: A | None = None, *, gamma: float = 1.0, ddof: int = 0
) -> Estimate[A]:
    """REINFORCE++ (Hu 2025): `rewards_to_go` as returns, and those whitened as advantages.

    >>> import numpy as np
    >>> reinforce_pp_advantages(np.array([[1.0], [3.0]])).advantages.round(4)
    array([[-1.],
           [ 1.]])
    """
    call = Call(token_rewards=token_rewards, mask=mask)
    returns, counted = _to_go(call, gamma)
    advantages = whitening.standardize(call, returns, counted, ddof)
    return Estimate(call.result(advantages), call.result(returns))


def remax_advantages(token_rewards: A, baselines: A, mask: A | None = None) -> Estimate[A]:
    """ReMax (Li et al. 2024): undiscounted `rewards_to_go`, less the greedy answer's reward.

    `baselines` holds that reward, one for each row.

    >>> import numpy as np
    >>> remax_advantages(np.array([[0.0, 1.0]]), np.array([0.25])).advantages
    array([[0.75, 0.75]])
    """
    call = Call(token_rewards=token_rewards, baselines=baselines, mask=mask)
    returns, counted = _to_go(call, 1.0)
    advantages = returns - read_rows(call, "baselines", counted)
    return Estimate(call.result(advantages), call.result(returns))


def kl_shaped_rewards(
    token_rewards: A,
    log_probs: A,
    ref_log_probs: A,
    mask: A | None = None,
    *,
    kl_coef: float,
    estimator: Estimator = "k1",
) -> A:
    """r − β · KL for each token, with an estimator of `reference_kl_penalty`. It has no gradient.

    >>> import numpy as np
    >>> kl_shaped_rewards(np.ones(1), np.array([-1.0]), np.array([-3.0]), kl_coef=0.25)
    array([0.5])
    """
    call = Call(
        token_rewards=token_rewards, log_probs=log_probs, ref_log_probs=ref_log_probs, mask=mask
    )
    call.same_shape()
    kl_coef, counted = call.setting("kl_coef", kl_coef, checks.NON_NEGATIVE), call.mask()
    sampled = call.constant("log_probs", counted)
    kl = kl_per_token(call, sampled, sampled, counted, estimator, None)
    return call.result(call.constant("token_rewards", counted) - kl_coef * kl)


def _to_go(call: Call[object], gamma: object) -> tuple[Array, Array]:
    call.same_shape("mask")
    call.needs_axis("time")
    gamma, counted = call.setting("gamma", gamma, checks.UNIT), call.mask()
    rewards = call.constant("token_rewards", counted)
    returns = scan_counted(call, rewards, call.xp.ones_like(rewards) * gamma, counted)
    return zero_masked(call.xp, returns, counted), counted
