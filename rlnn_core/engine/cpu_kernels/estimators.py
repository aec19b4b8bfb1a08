"""GAE's relatives, in float32 and along the last axis."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import (
    FLAGS,
    FLOAT32,
    Kernel,
    Real,
    compiled,
    index,
    summing,
)
from rlnn_core.engine.cpu_kernels.elementwise import clip, exp, is_no_flag, is_stray
from rlnn_core.engine.cpu_kernels.lanes import scan_tile
from rlnn_core.engine.cpu_kernels.scans import TILE, cut_row_ends, pair_like, td_error

_f = np.float32
_LONGEST_WINDOW = 32
"""Beyond it, the shared maths's doubling is quicker than a pass for each step."""
_LARGEST_SCALE = 1e15
"""Beyond it, the squares that underflow in float32 would have counted."""


def masked_gae(
    rewards: HostArray, values: HostArray, mask: HostArray, *settings: float
) -> tuple[HostArray, HostArray] | None:
    """The settings are γ, λ, whether to whiten, and its ddof and ε."""
    outputs = _run(_masked_gae, "xxnnx", 2, (rewards, values), (mask,), settings)
    return None if outputs is None else (outputs[0], outputs[1])


def vtrace(*arguments: Any) -> tuple[HostArray, HostArray] | None:
    """Four arrays, two flags, and then γ, λ, the three caps and the bound on a log-ratio."""
    outputs = _run(_vtrace, "xxxxxx", 2, arguments[:4], arguments[4:6], arguments[6:])
    return None if outputs is None else (outputs[0], outputs[1])


def n_step_returns(*arguments: Any) -> tuple[HostArray] | None:
    """Two arrays, two flags, γ and n."""
    if arguments[5] > _LONGEST_WINDOW:
        return None
    outputs = _run(_n_step_returns, "xn", 1, arguments[:2], arguments[2:4], arguments[4:])
    return None if outputs is None else (outputs,)


def whiten(x: HostArray, ddof: int, eps: float) -> tuple[HostArray] | None:
    everywhere = np.ones(x.shape, bool)
    outputs = _run(_whiten_all, "nx", 1, (x,), (everywhere,), (ddof, eps))
    return None if outputs is None else (outputs,)


def _run(
    kernel: Kernel,
    layout: str,
    count: int,
    reals: Sequence[HostArray],
    flags: Sequence[HostArray],
    settings: Sequence[float],
) -> HostArray | None:
    arrays, lead = (*reals, *flags), reals[0]
    if not (lead.ndim and lead.size and all(x.shape == lead.shape for x in arrays)):
        return None
    if any(x.dtype != FLOAT32 for x in reals) or any(x.dtype not in FLAGS for x in flags):
        return None
    outputs = pair_like(lead) if count == 2 else np.empty(lead.shape, FLOAT32)
    run = compiled(kernel, f"{'i' * len(arrays)}{layout}no", *(x.dtype for x in arrays))
    fine = run(*(x.ravel() for x in arrays), *settings, lead.shape[-1], outputs.ravel())
    return outputs if fine else None


def _masked_gae(
    rewards: HostArray,
    values: HostArray,
    mask: HostArray,
    gamma: Real,
    lam: Real,
    whiten: int,
    ddof: int,
    eps: Real,
    length: int,
    outputs: HostArray,
) -> bool:
    advantages, returns = outputs[: rewards.size], outputs[rewards.size :]
    decays, upcoming, ones = np.empty(TILE, _f), np.empty(TILE + 1, _f), np.empty(TILE, _f)
    later = next_value = _f(0)
    trace, bad, count, total = gamma * lam, False, 0.0, 0.0
    for stop in range(rewards.size, 0, -TILE):
        first = max(stop - TILE, 0)
        size = stop - first
        for offset in range(size):
            at, to = index(first + offset), index(offset)
            flag, value = mask[at], values[at]
            ones[to] = one = _f(1) if flag != 0 else _f(0)
            returns[at] = upcoming[to] = value if flag != 0 else _f(0)
            decays[to] = _f(1) - one
            bad |= is_no_flag(flag)
        cut_row_ends(decays, first, size, length)
        upcoming[size] = next_value
        next_value = scan_tile(upcoming, 0, decays, size, next_value)
        cut_row_ends(upcoming[1:], first, size, length)
        for offset in range(size):
            at, to = index(first + offset), index(offset)
            error = rewards[at] + gamma * upcoming[to + index(1)] - returns[at]
            advantages[at] = error if ones[to] != 0 else _f(0)
            decays[to] = trace if ones[to] != 0 else _f(1)
        cut_row_ends(decays, first, size, length)
        later = scan_tile(advantages, first, decays, size, later)
        for offset in range(size):
            at = index(first + offset)
            advantages[at] = kept = advantages[at] * ones[index(offset)]
            returns[at] += kept
        if whiten:
            count, total = count + _total(ones[:size]), total + _total(advantages[first:stop])
    if whiten and count > 0:
        bad |= not _whiten(advantages, mask, total / count, max(count - ddof, 1.0), eps)
    return not (bad or is_stray(later) or is_stray(next_value))


def _whiten_all(
    x: HostArray, mask: HostArray, ddof: int, eps: Real, length: int, out: HostArray
) -> bool:
    for at in range(x.size):
        out[index(at)] = x[index(at)]
    total = _total(out)
    return bool(_whiten(out, mask, total / x.size, max(x.size - ddof, 1.0), eps))


@summing
def _total(x: HostArray) -> float:
    """In float64, where the mean of equal float32 values is exact."""
    total = 0.0
    for at in range(x.size):
        total += np.float64(x[index(at)])
    return total


@summing
def _whiten(x: HostArray, mask: HostArray, mean: float, divisor: float, eps: Real) -> np.bool:
    """In place. Returns whether its squares stayed in range."""
    squares, high = 0.0, _f(mean)
    for first in range(0, x.size, TILE):
        part = _f(0)
        for offset in range(min(TILE, x.size - first)):
            at = index(first + offset)
            gap = x[at] - high
            x[at] = gap = gap if mask[at] != 0 else _f(0)
            part += gap * gap
        squares += float(part)
    # What the mean lost to float32 is taken off afterwards, from the squares too.
    low = mean - high
    variance = max(squares - low * low * np.count_nonzero(mask), 0.0) / divisor
    scale = _f(1 / np.sqrt(variance + eps))
    for each in range(x.size):
        at = index(each)
        scaled = (x[at] - _f(low)) * scale
        x[at] = scaled if mask[at] != 0 else _f(0)
    return 0 < scale < _LARGEST_SCALE


def _vtrace(
    rewards: HostArray,
    values: HostArray,
    next_values: HostArray,
    log_ratios: HostArray,
    terminated: HostArray,
    truncated: HostArray,
    gamma: Real,
    lam: Real,
    rho_max: Real,
    c_max: Real,
    pg_rho_max: Real,
    bound: Real,
    length: int,
    outputs: HostArray,
) -> bool:
    advantages, returns = outputs[: rewards.size], outputs[rewards.size :]
    decays, ratios, onward = np.empty(TILE, _f), np.empty(TILE, _f), np.empty(TILE, _f)
    corrections, later, trace, bad = np.empty(TILE + 1, _f), _f(0), gamma * lam, False
    for stop in range(rewards.size, 0, -TILE):
        first = max(stop - TILE, 0)
        size = stop - first
        for offset in range(size):
            log_ratio = log_ratios[index(first + offset)]
            ratios[index(offset)] = exp(clip(log_ratio, -bound, bound))
            bad |= is_stray(log_ratio)
        for offset in range(size):
            at = index(first + offset)
            dead, cut = terminated[at], truncated[at]
            advantages[at] = td_error(rewards[at], values[at], next_values[at], dead != 0, gamma)
            onward[index(offset)] = _f(0) if (dead != 0) | (cut != 0) else trace
            bad |= is_no_flag(dead) | is_no_flag(cut)
        cut_row_ends(onward, first, size, length)
        for offset in range(size):
            to = index(offset)
            corrections[to] = clip(ratios[to], _f(0), rho_max) * advantages[index(first + offset)]
            decays[to] = clip(ratios[to], _f(0), c_max) * onward[to]
        corrections[size] = later
        later = scan_tile(corrections, 0, decays, size, later)
        for offset in range(size):
            at, to = index(first + offset), index(offset)
            ahead = advantages[at] + onward[to] * corrections[to + index(1)]
            advantages[at] = clip(ratios[to], _f(0), pg_rho_max) * ahead
            returns[at] = values[at] + corrections[to]
    return not (bad or is_stray(later))


def _n_step_returns(
    rewards: HostArray,
    next_values: HostArray,
    terminated: HostArray,
    truncated: HostArray,
    gamma: Real,
    n: int,
    length: int,
    returns: HostArray,
) -> bool:
    """Each pass puts one more reward before every window of a tile, and of the steps after it."""
    room, bad = TILE + _LONGEST_WINDOW, False
    decays, gathered, windows = np.empty(room, _f), np.empty(room, _f), np.empty(room, _f)
    for first in range(0, rewards.size, TILE):
        size = min(TILE + n - 1, rewards.size - first)
        for offset in range(size):
            at, to = index(first + offset), index(offset)
            dead, cut = terminated[at], truncated[at]
            windows[to] = target = td_error(rewards[at], _f(0), next_values[at], dead != 0, gamma)
            decays[to] = _f(0) if (dead != 0) | (cut != 0) else _f(1)
            bad |= is_no_flag(dead) | is_no_flag(cut) | is_stray(target)
        cut_row_ends(decays, first, size, length)
        for offset in range(size):
            to, reward = index(offset), rewards[index(first + offset)]
            gathered[to] = reward if decays[to] != 0 else windows[to]
            decays[to] *= gamma
        for _ in range(n - 1):
            for offset in range(size - 1):
                to = index(offset)
                windows[to] = gathered[to] + decays[to] * windows[to + index(1)]
        for offset in range(min(TILE, size)):
            returns[index(first + offset)] = window = windows[index(offset)]
            bad |= is_stray(window)
    return not bad
