"""`linear_scores` with its own backward pass, and no work for masked tokens."""

from typing import Any

import torch

from rlnn_core import tiles
from rlnn_core.tiles import Head, Scores
from rlnn_torch import xp
from rlnn_torch.accelerated import triton_kernels


def linear_scores(
    head: Head, counted: torch.Tensor | None, entropy: bool, *, eager: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    if counted is None or not eager:
        log_probs, spread, _ = _apply(*head, entropy, eager)
        return log_probs, spread
    (rows,) = counted.nonzero(as_tuple=True)
    floor = None if head.floor is None else head.floor[rows]
    packed = Head(head.hidden[rows], head.weight, head.bias, head.token_ids[rows], floor)
    log_probs, spread, _ = _apply(*packed, entropy, eager)
    zeros = log_probs.new_zeros(len(counted))
    return zeros.index_put((rows,), log_probs), zeros.index_put((rows,), spread)


def _kernels(hidden: torch.Tensor, eager: bool) -> Any:
    return (triton_kernels(hidden.detach()) if eager else None) or tiles


def _budget(hidden: torch.Tensor) -> int:
    return tiles.CPU_TILE if hidden.device.type == "cpu" else tiles.ACCELERATOR_TILE


def _without_autocast(hidden: torch.Tensor) -> torch.autocast:
    """The two passes must round alike, and only the forward one would be under autocast."""
    return torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False)


class _LinearScores(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        hidden: Any, weight: Any, bias: Any, ids: Any, floor: Any, entropy: bool, eager: bool
    ) -> tuple[torch.Tensor, ...]:
        with _without_autocast(hidden):
            head = Head(hidden, weight, bias, ids, floor)
            absorb = _kernels(hidden, eager).with_tile
            return tuple(tiles.forward(xp, head, entropy, _budget(hidden), absorb))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        *tensors, ctx.entropy, ctx.eager = inputs
        ctx.save_for_backward(*tensors, *output)

    @staticmethod
    def backward(ctx: Any, for_log_probs: Any, for_entropy: Any, for_total: Any) -> Any:
        head, scores = Head(*ctx.saved_tensors[:5]), Scores(*ctx.saved_tensors[5:])
        pulls = for_log_probs, for_entropy if ctx.entropy else None, for_total
        # A graph of this pass, for a second derivative, allows no writing in place.
        in_place = ctx.eager and not torch.is_grad_enabled()
        with _without_autocast(head.hidden):
            gradients = _backward(head, scores, pulls, ctx.needs_input_grad[1], in_place)
        return *gradients, None, None, None, None


def _backward(head: Head, scores: Scores, pulls: Any, wants_weight: bool, in_place: bool) -> Any:
    hidden, weight, bias, ids, _ = head
    for_log_probs, for_entropy, for_total = pulls
    for_hidden = for_log_probs[:, None] * tiles.chosen_rows(xp, head)
    for_weight: Any = torch.empty_like(weight) if wants_weight and in_place else None
    weight_parts, bias_parts, kernels = [], [], _kernels(hidden, in_place)
    for part, tile in tiles.slices(head, _budget(hidden)):
        logits = tiles.tile_logits(xp, tile)
        slopes = kernels.softmax_slopes(xp, logits, scores, for_log_probs - for_total, for_entropy)
        rows = tile.weight.to(hidden.dtype)
        for_hidden = for_hidden.addmm_(slopes, rows) if in_place else for_hidden + slopes @ rows
        if for_weight is not None and weight.dtype == hidden.dtype:
            torch.mm(slopes.T, hidden, out=for_weight[part])
        elif for_weight is not None:
            for_weight[part] = slopes.T @ hidden
        elif wants_weight:
            weight_parts.append((slopes.T @ hidden).to(weight.dtype))
        if bias is not None:
            bias_parts.append(slopes.sum(0))
    if wants_weight:
        own = (for_log_probs[:, None] * hidden).to(weight.dtype)
        add = for_weight.index_add_ if in_place else torch.cat(weight_parts).index_add
        for_weight = add(0, ids, own)
    for_bias = None if bias is None else torch.cat(bias_parts).index_add(0, ids, for_log_probs)
    return for_hidden, for_weight, for_bias


_apply: Any = _LinearScores.apply
