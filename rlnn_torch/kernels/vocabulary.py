"""`linear_scores` with its own backward pass, and no work for masked tokens."""

from typing import Any

import torch

from rlnn_core.engine import vocabulary_slices
from rlnn_core.engine.vocabulary_slices import Head, Scores
from rlnn_torch import xp
from rlnn_torch.kernels.availability import (
    Gradients,
    Pulls,
    TritonKernels,
    has_memory,
    in_forward_mode,
    triton_kernels,
)
from rlnn_torch.kernels.products import product, serves


def linear_scores(
    head: Head, counted: torch.Tensor | None, entropy: bool, *, eager: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    if counted is None or not eager:
        log_probs, spread, _ = _apply(head, entropy, eager)
        return log_probs, spread
    (rows,) = counted.nonzero(as_tuple=True)
    floor = None if head.floor is None else head.floor[rows]
    packed = head._replace(hidden=head.hidden[rows], token_ids=head.token_ids[rows], floor=floor)
    log_probs, spread, _ = _apply(packed, entropy, eager)
    zeros = log_probs.new_zeros(len(counted))
    return zeros.index_put((rows,), log_probs), zeros.index_put((rows,), spread)


def _apply(head: Head, entropy: bool, eager: bool) -> tuple[torch.Tensor, ...]:
    """Forward mode keeps no slice, so autodiff serves. A `jvp` rule would break torch.compile."""
    if not in_forward_mode():
        scores: tuple[torch.Tensor, ...] = _LinearScores.apply(*head, entropy, eager)  # type: ignore[no-untyped-call]
        return scores
    return _LinearScores.forward(*head, entropy, eager=False)


def kernels_for(head: Head, eager: bool) -> TritonKernels | None:
    """Triton's have no cap."""
    return triton_kernels(head.hidden.detach()) if eager and head.cap is None else None


def _budget(hidden: torch.Tensor) -> int:
    return (
        vocabulary_slices.CPU_TILE
        if hidden.device.type == "cpu"
        else vocabulary_slices.ACCELERATOR_TILE
    )


def without_autocast(hidden: torch.Tensor) -> torch.autocast:
    """The two passes must round alike, and only the forward one would be under autocast."""
    return torch.autocast("cpu" if hidden.is_meta else hidden.device.type, enabled=False)


class _LinearScores(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        ids: torch.Tensor,
        floor: torch.Tensor | None,
        temperature: float | None,
        cap: torch.Tensor | None,
        entropy: bool,
        eager: bool,
    ) -> tuple[torch.Tensor, ...]:
        head = Head(hidden, weight, bias, ids, floor, temperature, cap)
        with without_autocast(hidden):
            if triton := kernels_for(head, eager):
                return tuple(triton.scores(head))
            return tuple(vocabulary_slices.forward(xp, head, entropy, _budget(hidden), product))

    @staticmethod
    def setup_context(
        ctx: Any, inputs: tuple[object, ...], output: tuple[torch.Tensor, ...]
    ) -> None:
        *tensors, ctx.temperature, cap, ctx.entropy, ctx.eager = inputs
        ctx.save_for_backward(*tensors, cap, *output)

    @staticmethod
    def backward(
        ctx: Any, for_log_probs: torch.Tensor, for_entropy: torch.Tensor, for_total: torch.Tensor
    ) -> tuple[torch.Tensor | None, ...]:
        saved = ctx.saved_tensors  # Once, since checkpointing allows no second reading.
        head = Head(*saved[:5])._replace(temperature=ctx.temperature, cap=saved[5])
        scores = Scores(*saved[6:])
        pulls = for_log_probs, for_entropy if ctx.entropy else None, for_total
        # A graph of this pass, for a second derivative, allows no writing in place. Nor does vmap.
        in_place = ctx.eager and not torch.is_grad_enabled()
        in_place = in_place and all(has_memory(x) for x in pulls if x is not None)
        with without_autocast(head.hidden):
            arguments = head, scores, pulls, ctx.needs_input_grad[1]
            triton = kernels_for(head, in_place)
            gradients = triton.gradients(*arguments) if triton else _backward(*arguments, in_place)
        return *gradients, None, None, None, None, None, None


def _backward(
    head: Head, scores: Scores, pulls: Pulls, wants_weight: bool, in_place: bool
) -> Gradients:
    hidden, weight, bias, *_ = head
    for_log_probs, for_entropy, for_total = pulls
    for_hidden = torch.zeros_like(hidden)
    for_weight = torch.empty_like(weight) if wants_weight and in_place else None
    weight_parts, bias_parts = [], []
    for part, tile in vocabulary_slices.slices(head, _budget(hidden)):
        logits = vocabulary_slices.tile_logits(xp, tile, product)
        slopes = vocabulary_slices.softmax_slopes(
            xp, logits, scores, for_log_probs - for_total, for_entropy
        )
        columns, own = (
            x[:, None] for x in vocabulary_slices.chosen_slopes(xp, head, part, for_log_probs)
        )
        slopes = (slopes.scatter_add_ if in_place else slopes.scatter_add)(1, columns, own)
        slopes = vocabulary_slices.before_cap(xp, tile, logits, slopes)
        rows = tile.weight.to(hidden.dtype)
        adds = in_place and not serves(slopes, rows.T)
        for_hidden = (
            for_hidden.addmm_(slopes, rows) if adds else for_hidden + product(slopes, rows.T)
        )
        if for_weight is not None and adds and weight.dtype == hidden.dtype:
            torch.mm(slopes.T, hidden, out=for_weight[part])
        elif for_weight is not None:
            for_weight[part] = product(slopes.T, hidden.T)
        elif wants_weight:
            weight_parts.append((slopes.T @ hidden).to(weight.dtype))
        if bias is not None:
            bias_parts.append(slopes.sum(0))
    for_weight = torch.cat(weight_parts) if weight_parts else for_weight
    return for_hidden, for_weight, None if bias is None else torch.cat(bias_parts)
