"""Transitions along time, prepared alike for every estimator that reads episode flags."""

from collections.abc import Callable
from typing import NamedTuple

from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.maths.reductions import zero_masked


class Steps(NamedTuple):
    """`counted` is None without a mask. The rest is 0 or false where masked."""

    rewards: Array
    next_values: Array
    terminated: Array
    truncated: Array
    counted: Array

    def ended(self, xp: Namespace) -> Array:
        return xp.logical_or(self.terminated, self.truncated)


def read_steps(call: Call[object]) -> Steps:
    counted = call.mask()
    terminated = call.flags("terminated", counted)
    return Steps(
        call.constant("rewards", counted),
        call.constant("next_values", counted, unread=terminated),
        terminated,
        call.flags("truncated", counted) if call.given("truncated") else terminated,
        counted,
    )


def bootstrap(
    xp: Namespace, rewards: Array, next_values: Array, terminated: Array, gamma: float | Array
) -> Array:
    """r + γ · V', where only a termination removes V'."""
    return rewards + gamma * xp.where(terminated, 0.0, next_values)


def step_ahead(xp: Namespace, x: Array, steps: int = 1) -> Array:
    """x_{t+steps} along the last axis, and 0 or false after the end."""
    if x.shape[-1] <= steps:
        return xp.zeros_like(x)
    return xp.concat([x[..., steps:], xp.zeros_like(x[..., :steps])], axis=-1)


def scan_counted(call: Call[object], x: Array, decay: Array, counted: Array) -> Array:
    """The reverse scan over counted steps. A masked one, where `x` is 0, passes the sum along."""
    return call.engine.reverse_scan(
        x, decay if counted is None else call.xp.where(counted, decay, 1.0)
    )


def move_axis(xp: Namespace, x: Array, source: int, destination: int) -> Array:
    """Skips a move to the same place, which eager JAX would compile."""
    if x is None or source % x.ndim == destination % x.ndim:
        return x
    return xp.moveaxis(x, source, destination)


def time_last(xp: Namespace, steps: Steps, axis: int) -> Steps:
    return Steps(*(move_axis(xp, x, axis, -1) for x in steps))


def without_gaps(xp: Namespace, steps: Steps, fn: Callable[[Steps], Array]) -> Array:
    """`fn` of each row's counted steps, closed up, with the last of them marked as truncated."""
    if steps.counted is None:
        last = ~step_ahead(xp, xp.ones_like(steps.terminated))
        return fn(steps._replace(truncated=xp.logical_or(steps.truncated, last)))
    order = xp.argsort(xp.astype(~steps.counted, xp.int32), axis=-1, stable=True)
    packed = Steps(*(xp.take_along_axis(x, order, axis=-1) for x in steps))
    result = fn(
        packed._replace(truncated=xp.logical_or(packed.truncated, ~step_ahead(xp, packed.counted)))
    )
    spread = xp.take_along_axis(result, xp.argsort(order, axis=-1), axis=-1)
    return zero_masked(xp, spread, steps.counted)
