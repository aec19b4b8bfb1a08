"""Both passes of `vocabulary_slices`, with one kernel between each slice's matrix products.

If the states and the weight came in bfloat16, the products take them so. Their logits still come
out in float32, and lose nothing; only the slopes are rounded, as autograd's would be.
"""

from collections.abc import Iterator
from functools import cache

import torch
import triton
import triton.language as tl

from rlnn_core.engine import vocabulary_slices
from rlnn_core.engine.vocabulary_slices import Head, Scores
from rlnn_torch import xp
from rlnn_torch.kernels.availability import Gradients, Pulls, ScoredBlock
from rlnn_torch.kernels.gpu import launch

_WIDEST_BLOCK = 2048
_EXCLUDED = tl.constexpr(vocabulary_slices.EXCLUDED)


def scores(head: Head) -> Scores:
    totals = vocabulary_slices.Totals(*(x.clone() for x in vocabulary_slices.no_totals(xp, head)))
    chosen = torch.empty_like(totals.peak)
    for _, _, logits, context in _tiles(head, *_factors(head)):
        _launch(_absorb_rows, logits, *context, *totals, chosen)
    return vocabulary_slices.scores_of(xp, totals, chosen)


def gradients(head: Head, known: Scores, pulls: Pulls, wants_weight: bool) -> Gradients:
    """For the states, the weight and the bias."""
    for_log_probs, for_entropy, for_total = pulls
    for_entropy = torch.zeros_like(for_log_probs) if for_entropy is None else for_entropy
    rows = known.log_total, known.entropy, for_log_probs, for_entropy, for_total
    per_token, (states, scale) = [x.contiguous() for x in rows], _factors(head)
    for_hidden = head.hidden.new_zeros(head.hidden.shape)
    for_weight = head.weight.new_empty(head.weight.shape) if wants_weight else None
    for_bias = None if head.bias is None else torch.empty_like(head.bias)
    for part, weight, logits, context in _tiles(head, states, scale):
        slopes = logits if logits.dtype == states.dtype else states.new_empty(logits.shape)
        _launch(_slope_rows, logits, *context, *per_token, slopes)
        _multiply(slopes, weight, for_hidden, add=True)
        if for_weight is not None and for_weight.dtype == states.dtype:
            for_weight[part].addmm_(slopes.T, states, beta=0, alpha=scale)
        elif for_weight is not None:
            for_weight[part] = slopes.T @ states
        if for_bias is not None:
            torch.sum(slopes, 0, dtype=for_bias.dtype, out=for_bias[part])
    return for_hidden, for_weight, for_bias


def scored_block(head: Head) -> ScoredBlock:
    """For tokens that are few enough to hold all of their logits."""
    states, scale = _factors(head)
    weight = head.weight.to(states.dtype)
    logits = head.hidden.new_empty(len(states), len(weight))
    _multiply(states, weight.T, logits, add=False)
    bias = None if head.bias is None else head.bias.contiguous()
    context = scale, bias, None, head.token_ids.contiguous(), 0, len(weight)
    totals = vocabulary_slices.Totals(*(x.clone() for x in vocabulary_slices.no_totals(xp, head)))
    _launch(_absorb_rows, logits, *context, *totals, chosen := torch.empty_like(totals.peak))
    known = vocabulary_slices.scores_of(xp, totals, chosen)

    def pull(
        pulls: torch.Tensor, for_weight: torch.Tensor | None, for_bias: torch.Tensor | None
    ) -> torch.Tensor:
        slopes = logits if logits.dtype == states.dtype else states.new_empty(logits.shape)
        none, for_hidden = torch.zeros_like(pulls), head.hidden.new_empty(head.hidden.shape)
        per_token = known.log_total, known.entropy, pulls * scale, none, none
        _launch(_slope_rows, logits, *context, *per_token, slopes)
        _multiply(slopes, weight, for_hidden, add=False)
        if for_weight is not None:
            _multiply(slopes.T, states, for_weight, add=True)
        if for_bias is not None:
            for_bias += slopes.sum(0, dtype=for_bias.dtype) / scale
        return torch.div(for_hidden, scale)

    return known.log_probs, known.entropy, pull


def _factors(head: Head) -> tuple[torch.Tensor, float]:
    """`head.hidden`, as states in the dtype of the products and a number."""
    if head.temperature is None or not _products_can_widen(head.hidden.device):
        return head.hidden, 1.0
    return vocabulary_slices.given_states(xp, head), 1 / head.temperature


@cache
def _products_can_widen(device: torch.device) -> bool:
    """Whether Torch can multiply bfloat16 there into float32."""
    if device.type != "cuda":
        return True
    ampere = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return ampere and torch.__version__ >= "2.8"


def _tiles(
    head: Head, states: torch.Tensor, scale: float
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor, tuple[object, ...]]]:
    """Each slice, its weight, its bare products, and what a kernel needs to finish those."""
    ids, floor = (None if x is None else x.contiguous() for x in (head.token_ids, head.floor))
    space = None
    for part, tile in vocabulary_slices.slices(head, vocabulary_slices.ACCELERATOR_TILE):
        weight, shape = tile.weight.to(states.dtype), (len(states), len(tile.weight))
        space = head.hidden.new_empty(shape[0] * shape[1]) if space is None else space
        logits = space[: shape[0] * shape[1]].view(shape)
        _multiply(states, weight.T, logits, add=False)
        bias = None if tile.bias is None else tile.bias.contiguous()
        yield part, weight, logits, (scale, bias, floor, ids, part.start, shape[1])


def _multiply(left: torch.Tensor, right: torch.Tensor, out: torch.Tensor, *, add: bool) -> None:
    """Writes the product to `out`, or adds it. `out` may have the wider dtype."""
    if left.dtype == out.dtype or not out.is_cuda:
        out.addmm_(left.to(out.dtype), right.to(out.dtype), beta=int(add))
    elif add:
        torch.addmm(out, left, right, out_dtype=out.dtype, out=out)
    else:
        torch.mm(left, right, out_dtype=out.dtype, out=out)


def _launch(kernel: launch.Kernel, logits: torch.Tensor, *arguments: object) -> None:
    launch.over_rows(kernel, logits, logits.shape[1], _WIDEST_BLOCK, logits, *arguments)


@triton.jit
def _logits_at(
    products: tl.tensor, scale: tl.tensor, bias: tl.tensor, columns: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    logits = tl.load(products + columns, inside, 0) * scale
    if bias is not None:
        logits += tl.load(bias + columns, inside, 0)
    return logits


@triton.jit
def _supported(
    logits: tl.tensor, floors: tl.tensor, row: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    if floors is not None:
        logits = tl.where(logits < tl.load(floors + row), _EXCLUDED, logits)
    return tl.where(inside, logits, _EXCLUDED)


@triton.jit(do_not_specialize=["first"])
def _absorb_rows(
    products: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    floors: tl.tensor,
    token_ids: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    moments: tl.tensor,
    chosen: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    products += row * width
    peak, mass, moment = tl.load(peaks + row), tl.load(masses + row), tl.load(moments + row)
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        block = _supported(_logits_at(products, scale, bias, columns, inside), floors, row, inside)
        higher = tl.maximum(peak, tl.max(block, 0))
        shifted, fall = block - higher, peak - higher
        own, kept = tl.where(inside, tl.exp(shifted), 0), tl.exp(fall)
        moment = kept * (moment + fall * mass) + tl.sum(own * shifted, 0)
        peak, mass = higher, kept * mass + tl.sum(own, 0)
    tl.store(peaks + row, peak)
    tl.store(masses + row, mass)
    tl.store(moments + row, moment)
    # From the same product as the total, so that their rounding cancels.
    column = tl.load(token_ids + row) - first
    here = (column >= 0) & (column < width)
    tl.store(chosen + row, _logits_at(products, scale, bias, column, here), here)


@triton.jit(do_not_specialize=["first"])
def _slope_rows(
    products: tl.tensor,
    scale: tl.tensor,
    bias: tl.tensor,
    floors: tl.tensor,
    token_ids: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    log_totals: tl.tensor,
    entropies: tl.tensor,
    for_log_probs: tl.tensor,
    for_entropies: tl.tensor,
    for_totals: tl.tensor,
    slopes: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    products += row * width
    log_total, entropy = tl.load(log_totals + row), tl.load(entropies + row)
    for_log_prob, for_entropy = tl.load(for_log_probs + row), tl.load(for_entropies + row)
    shared, column = tl.load(for_totals + row) - for_log_prob, tl.load(token_ids + row) - first
    for start in range(0, width, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        inside = columns < width
        logits = _supported(_logits_at(products, scale, bias, columns, inside), floors, row, inside)
        log_probs = logits - log_total
        slope = tl.exp(log_probs) * (shared - for_entropy * (log_probs + entropy))
        # Added before any rounding, since for a confident token the two nearly cancel.
        slope += tl.where(columns == column, for_log_prob, 0)
        tl.store(slopes + row * width + columns, slope, inside)
