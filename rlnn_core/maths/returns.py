"""Bootstrapped returns along time."""

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arguments.shortcut import along_rows, are_shares, shortcut
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.maths.steps import (
    Steps,
    bootstrap,
    move_axis,
    read_steps,
    step_ahead,
    time_last,
    without_gaps,
)


def lambda_returns(
    rewards: A,
    next_values: A,
    *,
    terminated: A,
    truncated: A | None = None,
    mask: A | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    axis: int = -1,
) -> A:
    """λ-returns (Sutton 1988): one-step targets at λ = 0, and Monte Carlo returns at λ = 1.

        G_t = r_t + γ · ((1 − λ) · V'_t + λ · G_{t+1})

    At the end of an episode or of the data, G is r + γ · V', or r alone if `terminated`. The
    arguments are those of `gae`. Nothing receives a gradient.

    >>> import numpy as np
    >>> lambda_returns(np.ones(2), np.full(2, 4.0), terminated=np.array([0, 1]), gamma=1.0, lam=0.5)
    array([3.5, 1. ])
    """
    call = Call(
        rewards=rewards,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        mask=mask,
    )
    call.same_shape()
    xp, axis = call.xp, call.time_axis(axis)
    gamma, lam = call.setting("gamma", gamma, checks.UNIT), call.setting("lam", lam, checks.UNIT)

    def returns(steps: Steps) -> Array:
        onward = xp.astype(~steps.ended(xp), xp.result_type(steps.rewards, steps.next_values)) * lam
        blended = steps.next_values * (1.0 - onward)
        targets = bootstrap(xp, steps.rewards, blended, steps.terminated, gamma)
        return call.engine.reverse_scan(targets, onward * gamma)

    result = without_gaps(xp, time_last(xp, read_steps(call), axis), returns)
    return call.result(move_axis(xp, result, -1, axis))


def n_step_returns(
    rewards: A,
    next_values: A,
    *,
    terminated: A,
    truncated: A | None = None,
    mask: A | None = None,
    n: int,
    gamma: float = 0.99,
    axis: int = -1,
) -> A:
    """The next `n` discounted rewards, and then the discounted value (Watkins 1989).

        G_t = r_t + γ · r_{t+1} + … + γ^(k−1) · r_{t+k−1} + γ^k · V'_{t+k−1}

    k is `n`, or fewer where an episode or the data ends first, and `terminated` removes the last
    term. The other arguments are those of `gae`. Nothing receives a gradient.

    >>> import numpy as np
    >>> n_step_returns(np.ones(3), np.full(3, 8.0), terminated=np.zeros(3), n=2, gamma=0.5)
    array([3.5, 3.5, 5. ])
    """
    if along_rows(mask, axis) and are_shares(gamma) and type(n) is int and n >= 1:
        flags = terminated, terminated if truncated is None else truncated
        if fused := shortcut("n_step_returns", (rewards, next_values, *flags), gamma, n):
            return fused[0]  # type: ignore[no-any-return]
    call = Call(
        rewards=rewards,
        next_values=next_values,
        terminated=terminated,
        truncated=truncated,
        mask=mask,
    )
    call.same_shape()
    xp, axis = call.xp, call.time_axis(axis)
    gamma = call.setting("gamma", gamma, checks.UNIT)
    n = min(checks.whole_number("n", n, least=1), max(call.shape[axis], 1))
    steps = time_last(xp, read_steps(call), axis)
    result = without_gaps(xp, steps, lambda steps: _windows(xp, steps, n, gamma))
    return call.result(move_axis(xp, result, -1, axis))


def _windows(xp: Namespace, steps: Steps, n: int, gamma: float | Array) -> Array:
    """Puts n − 1 rewards before each one-step target, in spans of 1, 2, 4 … steps."""

    def ahead(x: Array) -> Array:
        return discount * xp.where(discount == 0, 0.0, step_ahead(xp, x, span))

    returns = bootstrap(xp, steps.rewards, steps.next_values, steps.terminated, gamma)
    gathered = xp.where(steps.ended(xp), returns, steps.rewards)
    discount = xp.astype(~steps.ended(xp), returns.dtype) * gamma
    span = 1
    while span < n:
        if (n - 1) // span % 2 == 1:
            returns = gathered + ahead(returns)
        if 2 * span < n:
            gathered, discount = gathered + ahead(gathered), ahead(discount)
        span *= 2
    return returns
