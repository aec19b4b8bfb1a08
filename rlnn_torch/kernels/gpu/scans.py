"""The reverse scan, and GAE in one pass."""

import math
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from rlnn_torch.kernels.gpu import launch

_LONGEST_BLOCK = 2048


def reverse_scan(x: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    out, length = torch.empty_like(x, memory_format=torch.contiguous_format), x.shape[-1]
    arguments = x.contiguous(), decay.contiguous(), out, length
    launch.over_rows(_scan_rows, x, length, _LONGEST_BLOCK, *arguments)
    return out


def gae(
    arrays: Sequence[torch.Tensor], gamma: float, lam: float, axis: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """For three float32 tensors and two of flags, all of one shape."""
    inputs, shape = [x.contiguous() for x in arrays], arrays[0].shape
    outputs = torch.empty_like(inputs[0]), torch.empty_like(inputs[0])
    sizes = shape[axis], math.prod(shape[axis:][1:])
    arguments = *inputs, *outputs, gamma, gamma * lam, *sizes
    launch.over_rows(_gae_rows, inputs[0], shape[axis], _LONGEST_BLOCK, *arguments)
    return outputs


@triton.jit
def _join(later: tl.tensor, later_decay: tl.tensor, x: tl.tensor, decay: tl.tensor) -> tl.tuple:
    # A zero decay is a cut, which not even a NaN may cross.
    return x + tl.where(decay == 0, 0, decay * later), tl.where(decay == 0, 0, decay * later_decay)


@triton.jit
def _scan_block(x: tl.tensor, decay: tl.tensor, later: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """The block is in reverse order. Returns its results, and the one to carry on."""
    lanes = tl.arange(0, BLOCK)
    x = x + tl.where((lanes == 0) & (decay != 0), decay * later, 0)
    scanned, _ = tl.associative_scan((x, decay), 0, _join)
    return scanned, tl.sum(tl.where(lanes == BLOCK - 1, scanned, 0), 0)


@triton.jit
def _scan_rows(
    x: tl.tensor, decays: tl.tensor, out: tl.tensor, length: tl.tensor, BLOCK: tl.constexpr
) -> None:
    row = tl.program_id(0).to(tl.int64) * length
    later = tl.zeros((), out.dtype.element_ty)
    for done in range(0, length, BLOCK):
        steps = length - 1 - done - tl.arange(0, BLOCK)
        at, inside = row + steps, steps >= 0
        decay = tl.load(decays + at, inside & (steps < length - 1), 0)
        scanned, later = _scan_block(tl.load(x + at, inside, 0), decay, later, BLOCK)
        tl.store(out + at, scanned, inside)


@triton.jit
def _gae_rows(
    rewards: tl.tensor,
    values: tl.tensor,
    next_values: tl.tensor,
    terminated: tl.tensor,
    truncated: tl.tensor,
    advantages: tl.tensor,
    returns: tl.tensor,
    gamma: tl.tensor,
    trace: tl.tensor,
    length: tl.tensor,
    stride: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    number = tl.program_id(0).to(tl.int64)
    row = number // stride * stride * length + number % stride
    later = tl.zeros((), tl.float32)
    for done in range(0, length, BLOCK):
        steps = length - 1 - done - tl.arange(0, BLOCK)
        at, inside = row + steps.to(tl.int64) * stride, steps >= 0
        dead, cut = (
            tl.load(terminated + at, inside, 0) != 0,
            tl.load(truncated + at, inside, 0) != 0,
        )
        value, onward = (
            tl.load(values + at, inside, 0),
            gamma * tl.load(next_values + at, inside, 0),
        )
        error = tl.load(rewards + at, inside, 0) + tl.where(dead, 0, onward) - value
        decay = tl.where(dead | cut, 0, trace).to(tl.float32)
        scanned, later = _scan_block(error, decay, later, BLOCK)
        tl.store(advantages + at, scanned, inside)
        tl.store(returns + at, scanned + value, inside)
