"""Generalised advantage estimation, over environment steps and over tokens."""

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arguments.shortcut import are_shares, shortcut
from rlnn_core.arrays import A, Array
from rlnn_core.maths import whitening
from rlnn_core.maths.reductions import zero_masked
from rlnn_core.maths.steps import Steps, bootstrap, move_axis, read_steps, scan_counted, step_ahead
from rlnn_core.records import Estimate


def gae(
    rewards: A,
    values: A,
    next_values: A,
    *,
    terminated: A,
    truncated: A | None = None,
    mask: A | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    axis: int = -1,
) -> Estimate[A]:
    """Generalised advantage estimation (Schulman et al. 2016), along `axis`.

        δ_t = r_t + γ · (1 − terminated_t) · V'_t − V_t
        A_t = δ_t + γλ · (1 − ended_t) · A_{t+1}          returns = A + V

    All arrays have one shape. Flag t says that step t ended its episode. Only `terminated` removes
    the bootstrap, and either flag stops the recursion. `next_values` is the value of each step's
    true successor: after a time limit, of the final observation. A masked step is skipped, flags
    and all, and its outputs are 0. Nothing receives a gradient.

    >>> import numpy as np
    >>> ones, zeros = np.ones(3), np.zeros(3)
    >>> gae(ones, zeros, zeros, terminated=np.array([0, 1, 0]), gamma=0.5, lam=1.0).advantages
    array([1.5, 1. , 1. ])
    """
    if mask is None and are_shares(gamma, lam) and type(axis) is int:
        cut = terminated if truncated is None else truncated
        if fused := shortcut(
            "gae", (rewards, values, next_values, terminated, cut), gamma, lam, axis
        ):
            return Estimate(*fused)
    call = Call(
        rewards=rewards,
        values=values,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        mask=mask,
    )
    call.same_shape()
    axis = call.time_axis(axis)
    gamma, lam = call.setting("gamma", gamma, checks.UNIT), call.setting("lam", lam, checks.UNIT)
    steps = read_steps(call)
    own = call.constant("values", steps.counted)
    advantages, returns = _estimate(call, steps, own, gamma, lam, axis)
    return Estimate(call.result(advantages), call.result(returns))


def masked_gae(
    token_rewards: A,
    values: A,
    mask: A,
    gamma: float = 1.0,
    lam: float = 0.95,
    *,
    whiten: bool = True,
    ddof: int = 0,
) -> Estimate[A]:
    """GAE over the counted tokens of each row, for language models. All are [..., time].

    A token's successor is the next counted one, and the value after the last is 0. A masked token
    costs no discount, its reward is dropped, and its outputs are 0. The returns are taken before
    the advantages are whitened over the whole batch. Nothing receives a gradient.

    >>> import numpy as np
    >>> rewards, mask = np.array([0.0, 0.0, 1.0]), np.array([1, 0, 1])
    >>> masked_gae(rewards, np.zeros(3), mask, 0.5, 1.0, whiten=False).advantages
    array([0.5, 0. , 1. ])
    """
    if are_shares(gamma, lam) and type(whiten) is bool and type(ddof) is int and ddof in (0, 1):
        settings = gamma, lam, whiten, ddof, whitening.DEFAULT_EPS
        if fused := shortcut("masked_gae", (token_rewards, values, mask), *settings):
            return Estimate(*fused)
    call = Call(token_rewards=token_rewards, values=values, mask=mask)
    call.same_shape()
    call.needs_axis("time")
    xp = call.xp
    gamma, lam = call.setting("gamma", gamma, checks.UNIT), call.setting("lam", lam, checks.UNIT)
    checks.whole_number("ddof", ddof, most=1)
    counted = call.flags("mask")
    rewards, own = call.constant("token_rewards", counted), call.constant("values", counted)
    upcoming = call.engine.reverse_scan(own, xp.astype(~counted, own.dtype))
    next_values = zero_masked(xp, step_ahead(xp, upcoming), counted)
    never = xp.zeros_like(counted)
    steps = Steps(rewards, next_values, never, never, counted)
    advantages, returns = _estimate(call, steps, own, gamma, lam, -1)
    if checks.switch("whiten", whiten):
        advantages = whitening.standardize(call, advantages, counted, ddof)
    return Estimate(call.result(advantages), call.result(returns))


def _estimate(
    call: Call[object],
    steps: Steps,
    values: Array,
    gamma: float | Array,
    lam: float | Array,
    axis: int,
) -> tuple[Array, Array]:
    xp = call.xp
    rewards, next_values, terminated, _, counted = steps
    errors = bootstrap(xp, rewards, next_values, terminated, gamma) - values
    decay = xp.astype(~steps.ended(xp), errors.dtype) * (gamma * lam)
    scanned = scan_counted(call, *(move_axis(xp, x, axis, -1) for x in (errors, decay, counted)))
    advantages = zero_masked(xp, move_axis(xp, scanned, -1, axis), counted)
    return advantages, advantages + values
