"""PPO's whole loss with its gradient, which stands for 150 small operations.

Both kernels give the loss with its six metrics, and then the gradients for the values and for the
policy's parameters.
"""

import math
from typing import Any

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import FLOAT32, Kernel, Real, compiled, helper
from rlnn_core.engine.cpu_kernels.elementwise import clip, is_stray

_TOTALS = 7
_MOST_OUTPUTS = 2**15
"""Of the policy. Beyond it, the frameworks' vectorised exp outweighs their overhead."""
_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)
_BOOL = np.dtype("?")


def ppo_loss(
    logits: HostArray, legal: HostArray, actions: HostArray, *rest: Any
) -> tuple[HostArray, ...] | None:
    """`rest` is as `_run` takes it."""
    if legal.shape != logits.shape or legal.dtype != _BOOL:
        return None
    if actions.shape != logits.shape[:1] or actions.dtype.kind != "i":
        return None
    return _run(_categorical, (logits,), (legal, actions), *rest)


def gaussian_ppo_loss(
    mean: HostArray, log_std: HostArray, actions: HostArray, *rest: Any
) -> tuple[HostArray, ...] | None:
    if log_std.shape not in (mean.shape, mean.shape[1:]):
        return None
    if actions.shape != mean.shape or actions.dtype != FLOAT32:
        return None
    return _run(_gaussian, (mean, log_std), (actions,), *rest)


def _run(
    kernel: Kernel,
    parameters: tuple[HostArray, ...],
    others: tuple[HostArray, ...],
    counted: HostArray,
    *rest: Any,
) -> tuple[HostArray, ...] | None:
    """`rest` is five arrays, then the two clips, the two weights and the bound on a log-ratio."""
    first, columns, settings = parameters[0], rest[:5], rest[5:]
    if first.ndim != 2 or not 0 < first.size <= _MOST_OUTPUTS or counted.dtype != _BOOL:
        return None
    if any(x.dtype != FLOAT32 for x in (*parameters, *columns)):
        return None
    if any(x.shape != first.shape[:1] for x in (counted, *columns)):
        return None
    if any(getattr(x, "ndim", 0) for x in settings) or not (rows := np.count_nonzero(counted)):
        return None
    inputs = (*parameters, *others, counted, *columns)
    outputs = [np.zeros(x, FLOAT32) for x in (_TOTALS, len(first), *(x.shape for x in parameters))]
    layout = "i" * len(inputs) + "xxxxxn" + "o" * len(outputs)
    run = compiled(kernel, layout, *(x.dtype for x in inputs))
    numbers = *map(float, settings), int(rows)
    fine = run(*(x.ravel() for x in inputs), *numbers, *(x.ravel() for x in outputs))
    return tuple(outputs) if fine else None


def _categorical(
    logits: HostArray,
    legal: HostArray,
    actions: HostArray,
    counted: HostArray,
    values: HostArray,
    old_log_probs: HostArray,
    advantages: HostArray,
    returns: HostArray,
    old_values: HostArray,
    clip_eps: Real,
    value_clip_eps: Real,
    value_coef: Real,
    entropy_coef: Real,
    bound: Real,
    rows: int,
    means: HostArray,
    for_values: HostArray,
    for_logits: HostArray,
) -> bool:
    choices = logits.size // values.size
    totals, masses = np.zeros(_TOTALS), np.empty(choices)
    for row in range(values.size):
        if not counted[row]:
            continue
        first, action = row * choices, actions[row]
        if not (0 <= action < choices and legal[first + action]):
            return False
        peak, mass, moment = logits[first + action], 0.0, 0.0
        for at in range(first, first + choices):
            peak = max(peak, logits[at]) if legal[at] else peak
        for choice in range(choices):
            shifted = logits[first + choice] - peak
            masses[choice] = np.exp(shifted) if legal[first + choice] else 0.0
            mass, moment = mass + masses[choice], moment + masses[choice] * shifted
        log_total, entropy = peak + np.log(mass), np.log(mass) - moment / mass
        log_ratio = np.float32(logits[first + action] - log_total) - old_log_probs[row]
        pull = _surrogate(totals, log_ratio, advantages[row], entropy, clip_eps, bound)
        for choice in range(choices):
            share = masses[choice] / mass
            spread = entropy_coef * share * (logits[first + choice] - log_total + entropy)
            for_logits[first + choice] = (pull * ((choice == action) - share) + spread) / rows
        error = _error(totals, values[row], old_values[row], returns[row], value_clip_eps)
        for_values[row] = value_coef * error / rows
    return _finish(totals, value_coef, entropy_coef, rows, means) and _finite(logits, values)


def _gaussian(
    mean: HostArray,
    log_std: HostArray,
    actions: HostArray,
    counted: HostArray,
    values: HostArray,
    old_log_probs: HostArray,
    advantages: HostArray,
    returns: HostArray,
    old_values: HostArray,
    clip_eps: Real,
    value_clip_eps: Real,
    value_coef: Real,
    entropy_coef: Real,
    bound: Real,
    rows: int,
    means: HostArray,
    for_values: HostArray,
    for_mean: HostArray,
    for_log_std: HostArray,
) -> bool:
    size, totals, sums = mean.size // values.size, np.zeros(_TOTALS), np.zeros(log_std.size)
    inverse, units = np.empty(log_std.size), np.empty(size)
    for at in range(log_std.size):
        inverse[at] = np.exp(-log_std[at])
    for row in range(values.size):
        if not counted[row]:
            continue
        first = row * size
        own, squares, logs = first % log_std.size, 0.0, 0.0
        for at in range(size):
            units[at] = (actions[first + at] - mean[first + at]) * inverse[own + at]
            squares, logs = squares + units[at] ** 2, logs + log_std[own + at] + _HALF_LOG_2PI
        log_ratio = np.float32(-0.5 * squares - logs) - old_log_probs[row]
        pull = _surrogate(totals, log_ratio, advantages[row], logs + 0.5 * size, clip_eps, bound)
        for at in range(size):
            for_mean[first + at] = pull * units[at] * inverse[own + at] / rows
            sums[own + at] += pull * (units[at] ** 2 - 1) - entropy_coef
        error = _error(totals, values[row], old_values[row], returns[row], value_clip_eps)
        for_values[row] = value_coef * error / rows
    for at in range(log_std.size):
        for_log_std[at] = sums[at] / rows
    fine = _finite(mean, values) and _finite(log_std, for_log_std)
    return _finish(totals, value_coef, entropy_coef, rows, means) and fine


@helper
def _surrogate(
    totals: HostArray, log_ratio: Real, advantage: Real, entropy: float, clip_eps: Real, bound: Real
) -> float:
    """Adds one row to the totals, and gives its gradient for the log-probability."""
    drift, one = clip(log_ratio, -bound, bound), np.float32(1)
    ratio = np.exp(drift)
    free, held = -advantage * ratio, -advantage * clip(ratio, one - clip_eps, one + clip_eps)
    totals[0] += is_stray(log_ratio + free + entropy)
    totals[1] += max(free, held)
    totals[3] += entropy
    totals[4] += free < held
    totals[5] += np.expm1(drift) - drift
    return 0.0 if free < held or drift != log_ratio else float(free)


@helper
def _error(totals: HostArray, value: Real, old: Real, target: Real, clip_eps: Real) -> float:
    """Adds one row to the totals, and gives its gradient for the value."""
    error, near_error = value - target, clip(value, old - clip_eps, old + clip_eps) - target
    follows = error * error >= near_error * near_error
    totals[0] += is_stray(error + old)
    totals[2] += 0.5 * (error if follows else near_error) ** 2
    totals[6] += not follows
    return float(error) if follows else 0.0


@helper
def _finish(
    totals: HostArray, value_coef: Real, entropy_coef: Real, rows: int, means: HostArray
) -> bool:
    """Until now, the first total has counted the rows that are not finite."""
    fine: bool = totals[0] == 0
    totals[0] = totals[1] + value_coef * totals[2] - entropy_coef * totals[3]
    for at in range(_TOTALS):
        means[at] = totals[at] / rows
    return fine


@helper
def _finite(first: HostArray, second: HostArray) -> bool:
    """Even where they do not count, since the caller multiplies them by their gradients."""
    bad = False
    for x in first:
        bad |= is_stray(x)
    for x in second:
        bad |= is_stray(x)
    return not bad
