"""Group advantages, where each row is a group and every sample is scored."""

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import FLOAT32, FLOAT64, Real, compiled, helper, index
from rlnn_core.engine.cpu_kernels.elementwise import is_stray

_ROWS = 64
_LEAST_EPS = 1e-140
"""A spread whose squares underflow in float64 is nothing beside this."""


def group_advantages(
    rewards: HostArray, leave_one_out: bool, scaled: bool, ddof: int, eps: float
) -> tuple[HostArray] | None:
    if rewards.ndim != 2 or rewards.shape[1] < 2 or rewards.dtype not in (FLOAT32, FLOAT64):
        return None
    if scaled and eps < _LEAST_EPS and rewards.dtype == FLOAT64:
        return None
    out, size = np.empty(rewards.shape, rewards.dtype), rewards.shape[1]
    gain, run = size / (size - leave_one_out), compiled(_compare, "inxnxxo", rewards.dtype)
    return (
        (out,) if run(rewards.ravel(), size, gain, scaled, size - ddof, eps, out.ravel()) else None
    )


@helper
def _transposed(source: HostArray, first: int, rows: int, size: int, out: HostArray) -> None:
    for row in range(rows):
        for member in range(size):
            out[index(member * _ROWS + row)] = source[index(first + row * size + member)]


def _compare(
    rewards: HostArray, size: int, gain: Real, scaled: int, divisor: Real, eps: Real, out: HostArray
) -> bool:
    """A group is too short to vectorise, so a tile of groups is summed side by side."""
    real, bad = out.dtype.type, False
    table = np.empty(size * _ROWS, out.dtype)
    means, scales = np.empty(_ROWS, np.float64), np.empty(_ROWS, np.float64)
    for first in range(0, rewards.size, size * _ROWS):
        rows = min(_ROWS, (rewards.size - first) // size)
        _transposed(rewards, first, rows, size, table)
        means[:], scales[:] = 0, 0
        # Taking off one member first is exact for equal rewards, whose mean could round.
        for member in range(1, size):
            for row in range(rows):
                gap = np.float64(table[index(member * _ROWS + row)]) - np.float64(table[index(row)])
                means[index(row)] += gap
                scales[index(row)] += gap * gap
        for each in range(rows):
            total, squares = means[index(each)], scales[index(each)]
            std = np.sqrt(max(squares - total * (total / size), 0.0) / divisor) + eps
            means[index(each)] = total / size
            scales[index(each)] = gain / (std if scaled and std > 0 else 1.0)
            bad |= is_stray(real(squares)) | is_stray(real(scales[index(each)]))
        for each in range(rows):
            start = index(first + each * size)
            # That member may be an outlier, so the mean is taken off whole, and then its rounding.
            anchor, offset = np.float64(rewards[start]), means[index(each)]
            mean, scale = real(anchor + offset), real(scales[index(each)])
            rest = real(anchor - np.float64(mean) + offset)
            for member in range(size):
                out[start + index(member)] = (rewards[start + index(member)] - mean - rest) * scale
    return not bad
