"""The reverse scan and GAE."""

import math
from collections.abc import Callable

import numba
import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import (
    FLAGS,
    FLOAT32,
    FLOAT64,
    Kernel,
    Real,
    compiled,
    helper,
    index,
)
from rlnn_core.engine.cpu_kernels.elementwise import is_no_flag, is_stray, pointer
from rlnn_core.engine.cpu_kernels.lanes import LANES, gae_block, scan_tile

TILE = 1024

_array: Callable[..., HostArray] = numba.carray  # type: ignore[attr-defined]


def reverse_scan(x: HostArray, decay: HostArray) -> HostArray:
    out = np.empty(x.shape, x.dtype)
    if out.size:
        scan = compiled(_scan_rows, "iino", x.dtype, x.dtype)
        scan(x.ravel(), np.asarray(decay, x.dtype).ravel(), x.shape[-1], out.ravel())
    return out


def gae(
    rewards: HostArray,
    values: HostArray,
    next_values: HostArray,
    terminated: HostArray,
    truncated: HostArray,
    gamma: float,
    lam: float,
    axis: int,
) -> tuple[HostArray, HostArray] | None:
    shape, real, flag = rewards.shape, rewards.dtype, terminated.dtype
    if not (
        shape == values.shape == next_values.shape == terminated.shape == truncated.shape
        and real == values.dtype == next_values.dtype
        and real in (FLOAT32, FLOAT64)
        and flag == truncated.dtype
        and flag in FLAGS
        and -len(shape) <= axis < len(shape)
        and rewards.size
    ):
        return None
    outputs, stride = pair_like(rewards), 1 if axis == -1 else math.prod(shape[axis + 1 :])
    kernel = _gae_rows if stride == 1 else _gae_columns
    fine = compiled(kernel, "iiiiixxnno", real, real, real, flag, flag)(
        rewards.ravel(),
        values.ravel(),
        next_values.ravel(),
        terminated.ravel(),
        truncated.ravel(),
        gamma,
        gamma * lam,
        shape[axis],
        stride,
        outputs.ravel(),
    )
    return (outputs[0], outputs[1]) if fine else None


def pair_like(x: HostArray) -> HostArray:
    """One block: the allocator hands two large ones back to the system, and refaults them."""
    return np.empty((2, *x.shape), x.dtype)


def gae_at_addresses() -> Kernel:
    """`_gae_at_addresses`, compiled. It checks nothing: its caller vouches for the memory."""
    return compiled(_gae_at_addresses, "pppppppxxnn", FLOAT32)


@helper
def td_error(reward: Real, value: Real, next_value: Real, terminated: bool, gamma: Real) -> Real:
    bootstrapped = reward + gamma * next_value
    return (reward if terminated else bootstrapped) - value


@helper
def cut_row_ends(decays: HostArray, first: int, count: int, length: int) -> None:
    for offset in range(length - 1 - first % length, count, length):
        decays[index(offset)] = 0


def _scan_rows(x: HostArray, decay: HostArray, length: int, out: HostArray) -> None:
    decays, later = np.empty(TILE, out.dtype), out.dtype.type(0)
    for stop in range(x.size, 0, -TILE):
        first, stray = max(stop - TILE, 0), False
        for offset in range(stop - first):
            at = index(first + offset)
            out[at], decays[index(offset)] = x[at], decay[at]
        cut_row_ends(decays, first, stop - first, length)
        scan_tile(out, first, decays, stop - first, later)
        for offset in range(stop - first):
            stray |= is_stray(out[index(first + offset)])
        if stray:  # Again, a step at a time, so that nothing crosses a cut.
            for step in range(stop - 1, first - 1, -1):
                factor = decays[step - first]
                later = out[step] = x[step] + (factor * later if factor != 0 else factor)
        later = out[first]


@helper
def gae_into(arrays: tuple[HostArray, ...], gamma: Real, trace: Real, length: int) -> bool:
    """Five flat inputs and two outputs. If it returns False, the outputs are not to be used."""
    rewards, values, next_values, terminated, truncated, advantages, returns = arrays
    zero, whole, bad = advantages.dtype.type(0), length - length % LANES, False
    for first in range(rewards.size - length, -1, -length):
        later = zero
        for step in range(first + length - 1, first + whole - 1, -1):
            at = index(step)
            error = td_error(rewards[at], values[at], next_values[at], terminated[at] != 0, gamma)
            decay = zero if (terminated[at] != 0) | (truncated[at] != 0) else trace
            later = advantages[at] = error + decay * later
            returns[at] = later + values[at]
        for step in range(first + whole - LANES, first - 1, -LANES):
            later = gae_block(
                rewards.ctypes,
                values.ctypes,
                next_values.ctypes,
                terminated.ctypes,
                truncated.ctypes,
                advantages.ctypes,
                returns.ctypes,
                index(step),
                gamma,
                trace,
                later,
            )
        bad |= is_stray(later)  # Whatever is not finite has been carried all the way here.
    for step in range(rewards.size):
        bad |= is_no_flag(terminated[index(step)]) | is_no_flag(truncated[index(step)])
    return not bad


@helper
def gae_step_by_step(arrays: tuple[HostArray, ...], gamma: Real, trace: Real, length: int) -> None:
    """For a caller that cannot decline: here no NaN crosses an episode's end."""
    rewards, values, next_values, terminated, truncated, advantages, returns = arrays
    for at in range(rewards.size - 1, -1, -1):
        error = td_error(rewards[at], values[at], next_values[at], terminated[at], gamma)
        ends = terminated[at] or truncated[at] or trace == 0 or (at + 1) % length == 0
        advantages[at] = error if ends else error + trace * advantages[at + 1]
        returns[at] = advantages[at] + values[at]


def _gae_rows(
    rewards: HostArray,
    values: HostArray,
    next_values: HostArray,
    terminated: HostArray,
    truncated: HostArray,
    gamma: Real,
    trace: Real,
    length: int,
    stride: int,
    outputs: HostArray,
) -> bool:
    advantages, returns = outputs[: rewards.size], outputs[rewards.size :]
    arrays = rewards, values, next_values, terminated, truncated, advantages, returns
    return gae_into(arrays, gamma, trace, length)


def _gae_columns(
    rewards: HostArray,
    values: HostArray,
    next_values: HostArray,
    terminated: HostArray,
    truncated: HostArray,
    gamma: Real,
    trace: Real,
    length: int,
    stride: int,
    outputs: HostArray,
) -> bool:
    """Time has a stride, so each step is one vectorised pass over its independent columns."""
    zero, size, bad = outputs.dtype.type(0), rewards.size, False
    advantages, returns, later = outputs[:size], outputs[size:], np.empty(stride, outputs.dtype)
    decays, rows = np.empty(max(TILE, stride), outputs.dtype), max(TILE // stride, 1)
    for block in range(0, size, length * stride):
        later[:] = zero
        for stop in range(block + length * stride, block, -rows * stride):
            first = max(stop - rows * stride, block)
            for offset in range(stop - first):
                at = index(first + offset)
                dead, cut = terminated[at], truncated[at]
                advantages[at] = td_error(
                    rewards[at], values[at], next_values[at], dead != 0, gamma
                )
                decays[index(offset)] = zero if (dead != 0) | (cut != 0) else trace
                bad |= is_no_flag(dead) | is_no_flag(cut)
            for row in range(stop - first - stride, -1, -stride):
                for offset in range(stride):
                    at, column = index(first + row + offset), index(offset)
                    carried = decays[index(row + offset)] * later[column]
                    later[column] = advantages[at] = advantages[at] + carried
            for offset in range(stop - first):
                at = index(first + offset)
                returns[at] = advantages[at] + values[at]
        for offset in range(stride):
            bad |= is_stray(later[index(offset)])
    return not bad


def _gae_at_addresses(
    rewards: int,
    values: int,
    next_values: int,
    terminated: int,
    truncated: int,
    advantages: int,
    returns: int,
    gamma: Real,
    trace: Real,
    length: int,
    size: int,
) -> bool:
    """On contiguous float32 and bool memory of `size` elements."""
    arrays = (
        _array(pointer(rewards), size, np.float32),
        _array(pointer(values), size, np.float32),
        _array(pointer(next_values), size, np.float32),
        _array(pointer(terminated), size, np.bool_),
        _array(pointer(truncated), size, np.bool_),
        _array(pointer(advantages), size, np.float32),
        _array(pointer(returns), size, np.float32),
    )
    return gae_into(arrays, gamma, trace, length)
