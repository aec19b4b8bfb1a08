"""PPO's whole loss for a discrete policy, with its gradient. It stands for 150 small operations."""

from typing import Any

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import FLOAT32, Real, compiled
from rlnn_core.engine.cpu_kernels.elementwise import clip, is_stray

_TOTALS = 7
_MOST_LOGITS = 2**14
"""Beyond it, the frameworks' vectorised exp outweighs their overhead."""


def ppo_loss(logits: HostArray, actions: HostArray, *rest: Any) -> tuple[HostArray, ...] | None:
    """`rest` is five arrays, then the two clips, the two weights and the bound on a log-ratio.

    Returns the loss with its six metrics, and the gradients for the logits and the values.
    """
    reals, rows = (logits, *rest[:5]), logits.shape[:1]
    if logits.ndim != 2 or not 0 < logits.size <= _MOST_LOGITS or actions.dtype.kind != "i":
        return None
    if any(x.dtype != FLOAT32 for x in reals) or any(x.shape != rows for x in (actions, *rest[:5])):
        return None
    if any(getattr(setting, "ndim", 0) for setting in rest[5:]):
        return None
    outputs = [np.empty(shape, FLOAT32) for shape in (_TOTALS, logits.shape, rows)]
    run = compiled(_ppo_loss, "iiiiiiixxxxxooo", *(x.dtype for x in (*reals, actions)))
    inputs = (x.ravel() for x in (*reals, actions))
    fine = run(*inputs, *map(float, rest[5:]), *(x.ravel() for x in outputs))
    return tuple(outputs) if fine else None


def _ppo_loss(
    logits: HostArray,
    values: HostArray,
    old_log_probs: HostArray,
    advantages: HostArray,
    returns: HostArray,
    old_values: HostArray,
    actions: HostArray,
    clip_eps: Real,
    value_clip_eps: Real,
    value_coef: Real,
    entropy_coef: Real,
    bound: Real,
    means: HostArray,
    for_logits: HostArray,
    for_values: HostArray,
) -> bool:
    rows, choices, one = values.size, logits.size // values.size, np.float32(1)
    totals, masses, bad = np.zeros(_TOTALS), np.empty(choices), False
    for row in range(rows):
        first, action, cost = row * choices, actions[row], -advantages[row]
        if not 0 <= action < choices:
            return False
        peak, mass, moment = logits[first], 0.0, 0.0
        for choice in range(choices):
            peak = max(peak, logits[first + choice])
        for choice in range(choices):
            shifted = logits[first + choice] - peak
            masses[choice] = np.exp(shifted)
            mass, moment = mass + masses[choice], moment + masses[choice] * shifted
        log_total, entropy = peak + np.log(mass), np.log(mass) - moment / mass

        log_ratio = np.float32(logits[first + action] - log_total) - old_log_probs[row]
        drift = clip(log_ratio, -bound, bound)
        ratio = np.exp(drift)
        free, held = ratio * cost, clip(ratio, one - clip_eps, one + clip_eps) * cost
        pull = 0.0 if free < held or drift != log_ratio else free
        for choice in range(choices):
            share = masses[choice] / mass
            spread = entropy_coef * share * (logits[first + choice] - log_total + entropy)
            for_logits[first + choice] = (pull * ((choice == action) - share) + spread) / rows

        near = clip(values[row], old_values[row] - value_clip_eps, old_values[row] + value_clip_eps)
        error, near_error = values[row] - returns[row], near - returns[row]
        follows = error * error >= near_error * near_error
        for_values[row] = value_coef * error / rows if follows else 0.0

        totals[1] += max(free, held)
        totals[2] += 0.5 * (error if follows else near_error) ** 2
        totals[3] += entropy
        totals[4] += free < held
        totals[5] += np.expm1(drift) - drift
        totals[6] += not follows
        bad |= is_stray(log_ratio + free + error + old_values[row] + entropy)
    totals[0] = totals[1] + value_coef * totals[2] - entropy_coef * totals[3]
    for at in range(_TOTALS):
        means[at] = totals[at] / rows
    return not bad
