"""Rewards and advantages for tokens, with no critic. Arrays are [..., time]."""

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.maths import kinks, whitening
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


def overlong_penalty(
    lengths: A, limit: int, buffer: int, *, coef: float = 1.0, capped: bool = True
) -> A:
    """DAPO's soft penalty on length (Yu et al. 2025), to be added to each completion's reward.

        coef · clip((limit − buffer − lengths) / buffer, −1, 0)

    It is 0 until the last `buffer` tokens before `limit`, and falls to −coef at the limit. Beyond
    the limit it stays there, as in the paper and TRL; with `capped=False` it falls on, as in verl.
    `lengths` counts tokens, in any shape. The result is floating point, and has no gradient.

    >>> import numpy as np
    >>> overlong_penalty(np.array([80, 90, 100, 120]), limit=100, buffer=20).tolist()
    [0.0, -0.5, -1.0, -1.0]
    """
    call = Call(lengths=lengths)
    limit = checks.whole_number("limit", limit, least=1)
    buffer = checks.whole_number("buffer", buffer, least=1, most=limit)
    coef = call.setting("coef", coef, checks.NON_NEGATIVE)
    tokens = call.within("lengths", call.constant("lengths"), checks.NON_NEGATIVE)
    penalty = kinks.at_most(call.xp, (float(limit - buffer) - tokens) / float(buffer), 0.0)
    if checks.switch("capped", capped):
        penalty = kinks.at_least(call.xp, penalty, -1.0)
    return call.result(coef * penalty)


def discounted_sums(call: Call[object], x: Array, gamma: float | Array, counted: Array) -> Array:
    """`rewards_to_go`, for a constant `x` that is already 0 wherever it does not count."""
    sums = scan_counted(call, x, call.xp.ones_like(x) * gamma, counted)
    return zero_masked(call.xp, sums, counted)


def _to_go(call: Call[object], gamma: object) -> tuple[Array, Array]:
    call.same_shape("mask")
    call.needs_axis("time")
    gamma, counted = call.setting("gamma", gamma, checks.UNIT), call.mask()
    return discounted_sums(call, call.constant("token_rewards", counted), gamma, counted), counted
