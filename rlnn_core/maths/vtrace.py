"""Advantages from another policy's data."""

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arguments.shortcut import along_rows, are_shares, is_limit, shortcut
from rlnn_core.arrays import A, Array
from rlnn_core.maths import kinks
from rlnn_core.maths.reductions import zero_masked
from rlnn_core.maths.steps import (
    bootstrap,
    move_axis,
    read_steps,
    scan_counted,
    step_ahead,
    time_last,
)
from rlnn_core.records import Estimate


def vtrace(
    rewards: A,
    values: A,
    next_values: A,
    log_ratios: A,
    *,
    terminated: A,
    truncated: A | None = None,
    mask: A | None = None,
    gamma: float = 0.99,
    lam: float = 1.0,
    rho_max: float = 1.0,
    c_max: float = 1.0,
    pg_rho_max: float = 1.0,
    axis: int = -1,
) -> Estimate[A]:
    """V-trace (Espeholt et al. 2018), with w = exp(log_ratios) = π / μ and δ as in `gae`.

        E_t = min(rho_max, w_t) · δ_t + γλ · min(c_max, w_t) · E_{t+1}          returns = V + E
        A_t = min(pg_rho_max, w_t) · (δ_t + γλ · E_{t+1})

    Either flag removes E_{t+1}. The other arguments are those of `gae`. Nothing has a gradient.

    >>> import numpy as np
    >>> ones, zeros = np.ones(2), np.zeros(2)
    >>> vtrace(ones, zeros, zeros, np.log([0.5, 3.0]), terminated=zeros, gamma=1.0).returns
    array([1., 1.])
    """
    caps = rho_max, c_max, pg_rho_max
    if along_rows(mask, axis) and are_shares(gamma, lam) and all(map(is_limit, caps)):
        flags = terminated, terminated if truncated is None else truncated
        arrays = (rewards, values, next_values, log_ratios, *flags)
        if fused := shortcut("vtrace", arrays, gamma, lam, *caps, kinks.MAX_LOG_RATIO):
            return Estimate(*fused)
    call = Call(
        rewards=rewards,
        values=values,
        next_values=next_values,
        log_ratios=log_ratios,
        terminated=terminated,
        truncated=truncated,
        mask=mask,
    )
    call.same_shape()
    xp, axis = call.xp, call.time_axis(axis)
    gamma, lam = call.setting("gamma", gamma, checks.UNIT), call.setting("lam", lam, checks.UNIT)
    steps = read_steps(call)
    own = move_axis(xp, call.constant("values", steps.counted), axis, -1)
    log_ratio = move_axis(xp, call.constant("log_ratios", steps.counted), axis, -1)
    steps, ratio = time_last(xp, steps, axis), xp.exp(kinks.bound_log_ratio(xp, log_ratio))

    def capped(name: str, limit: float) -> Array:
        return kinks.at_most(xp, ratio, call.setting(name, limit, checks.LIMIT))

    errors = bootstrap(xp, steps.rewards, steps.next_values, steps.terminated, gamma) - own
    decay = xp.where(steps.ended(xp), 0.0, capped("c_max", c_max) * (gamma * lam))
    corrections = scan_counted(call, capped("rho_max", rho_max) * errors, decay, steps.counted)
    later = xp.where(steps.ended(xp), 0.0, step_ahead(xp, corrections)) * (gamma * lam)
    advantages = zero_masked(xp, capped("pg_rho_max", pg_rho_max) * (errors + later), steps.counted)
    returns = zero_masked(xp, own + corrections, steps.counted)
    return Estimate(
        call.result(move_axis(xp, advantages, -1, axis)),
        call.result(move_axis(xp, returns, -1, axis)),
    )
