"""Triton kernels for the scan, for GAE, and for the softmax over a slice of the vocabulary."""

from typing import Any

import torch
import triton
import triton.language as tl

from rlnn_core.tiles import Scores, Totals

_LONGEST_BLOCK, _WIDEST_BLOCK = 1024, 4096


def reverse_scan(x: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
    out, length = torch.empty_like(x, memory_format=torch.contiguous_format), x.shape[-1]
    _launch(_scan_rows, x, _LONGEST_BLOCK, x.contiguous(), decay.contiguous(), out, length)
    return out


def gae(arrays: Any, gamma: float, lam: float) -> tuple[torch.Tensor, torch.Tensor]:
    """Along the last axis, for three float32 tensors and two of flags, all of one shape."""
    inputs = [x.detach().contiguous() for x in arrays]
    outputs = torch.empty_like(inputs[0]), torch.empty_like(inputs[0])
    length = inputs[0].shape[-1]
    _launch(_gae_rows, inputs[0], _LONGEST_BLOCK, *inputs, *outputs, gamma, gamma * lam, length)
    return outputs


def with_tile(xp: Any, totals: Totals, logits: torch.Tensor, entropy: bool) -> Totals:
    """`tiles.with_tile`, reading each logit once."""
    after = Totals(*(x.clone(memory_format=torch.contiguous_format) for x in totals))
    _launch(_absorb_rows, logits, _WIDEST_BLOCK, logits.contiguous(), *after, logits.shape[1])
    return after


def softmax_slopes(
    xp: Any, logits: torch.Tensor, scores: Scores, for_log_probs: Any, for_entropy: Any
) -> torch.Tensor:
    """`tiles.softmax_slopes`, written over the logits."""
    for_entropy = torch.zeros_like(for_log_probs) if for_entropy is None else for_entropy
    rows = (x.contiguous() for x in (scores.log_total, scores.entropy, for_log_probs, for_entropy))
    logits = logits.contiguous()
    _launch(_slope_rows, logits, _WIDEST_BLOCK, logits, *rows, logits.shape[1])
    return logits


def _launch(kernel: Any, like: torch.Tensor, limit: int, *arguments: Any) -> None:
    """One program for each row of `like`."""
    if like.numel():
        block = min(triton.next_power_of_2(like.shape[-1]), limit)
        with torch.cuda.device_of(like):
            grid = (like.numel() // like.shape[-1],)
            kernel[grid](*arguments, BLOCK=block, num_warps=max(1, min(block // 256, 8)))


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
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * length
    later = tl.zeros((), tl.float32)
    for done in range(0, length, BLOCK):
        steps = length - 1 - done - tl.arange(0, BLOCK)
        at, inside = row + steps, steps >= 0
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


@triton.jit
def _absorb_rows(
    logits: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    moments: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    peak, mass, moment = tl.load(peaks + row), tl.load(masses + row), tl.load(moments + row)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        block = tl.load(logits + row * width + columns, columns < width, -1e30)
        higher = tl.maximum(peak, tl.max(block, 0))
        shifted, fall = block - higher, peak - higher
        own, kept = tl.where(columns < width, tl.exp(shifted), 0), tl.exp(fall)
        moment = kept * (moment + fall * mass) + tl.sum(own * shifted, 0)
        peak, mass = higher, kept * mass + tl.sum(own, 0)
    tl.store(peaks + row, peak)
    tl.store(masses + row, mass)
    tl.store(moments + row, moment)


@triton.jit
def _slope_rows(
    logits: tl.tensor,
    log_totals: tl.tensor,
    entropies: tl.tensor,
    for_log_probs: tl.tensor,
    for_entropies: tl.tensor,
    width: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    log_total, entropy = tl.load(log_totals + row), tl.load(entropies + row)
    for_log_prob, for_entropy = tl.load(for_log_probs + row), tl.load(for_entropies + row)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at = logits + row * width + columns
        log_probs = tl.load(at, columns < width, -1e30) - log_total
        pull = -for_log_prob - for_entropy * (log_probs + entropy)
        tl.store(at, tl.exp(log_probs) * pull, columns < width)
