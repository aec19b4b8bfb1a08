"""`scores_with_gradient`: three products where `linear_scores` takes four."""

from functools import partial
from typing import Any

import torch

from rlnn_core.engine import vocabulary_slices
from rlnn_core.engine.vocabulary_slices import Head, Objective
from rlnn_torch import xp
from rlnn_torch.kernels.availability import ScoredBlock
from rlnn_torch.kernels.products import product
from rlnn_torch.kernels.vocabulary import kernels_for, linear_scores, without_autocast

_IN_CACHE = 2**19
"""Numbers that each pass takes at a time."""


def serves(head: Head) -> bool:
    """On an accelerator, plain operations would take longer than the product that is saved."""
    if head.hidden.is_cpu and vocabulary_slices.may_widen_whole(head):
        return True
    return kernels_for(head, eager=True) is not None


def scores_with_gradient(
    head: Head, counted: torch.Tensor | None, objective: Objective, entropy: bool
) -> tuple[torch.Tensor, ...]:
    found: tuple[torch.Tensor, ...] = _KnownLoss.apply(  # type: ignore[no-untyped-call]
        *head[:3], head._replace(hidden=None, weight=None, bias=None), counted, objective, entropy
    )
    return found


class _KnownLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        *layer, ctx.rest, ctx.counted, ctx.objective, entropy = arguments
        ctx.save_for_backward(*layer)
        head, wanted = Head(*layer, *ctx.rest[3:]), ctx.needs_input_grad[:3]
        ctx.gradients = [_zeros(x) if y else None for x, y in zip(layer, wanted, strict=True)]
        with without_autocast(head.hidden):
            scores = _in_blocks(head, ctx.counted, ctx.objective, entropy, *ctx.gradients)
        ctx.mark_non_differentiable(*scores)
        return *scores, head.hidden.new_zeros(())

    @staticmethod
    def backward(ctx: Any, *pulls: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        known, ctx.gradients, layer = ctx.gradients, None, ctx.saved_tensors
        if known is not None and not torch.is_grad_enabled():
            return *(x if x is None else x.mul_(pulls[2]) for x in known), *[None] * 4
        # A second derivative, or a second pass, which finds them given away.
        wanted, twice = ctx.needs_input_grad[:3], torch.is_grad_enabled()
        with torch.enable_grad():
            # Views, or with tied embeddings the weight's gradient would run on through the states.
            layer = [x if x is None else x.view_as(x) for x in layer]
            head = Head(*layer, *ctx.rest[3:])
            value = ctx.objective(linear_scores(head, ctx.counted, False, eager=True)[0])
            inputs = [x for x, y in zip(layer, wanted, strict=True) if y]
            found = iter(torch.autograd.grad(value, inputs, pulls[2], create_graph=twice))
        return *(next(found) if y else None for y in wanted), *[None] * 4


def _zeros(like: torch.Tensor) -> torch.Tensor:
    """Blocks add up in float32 at the least."""
    return like.new_zeros(like.shape, dtype=torch.promote_types(like.dtype, torch.float32))


def _in_blocks(
    head: Head,
    counted: torch.Tensor | None,
    objective: Objective,
    entropy: bool,
    for_hidden: torch.Tensor | None,
    for_weight: torch.Tensor | None,
    for_bias: torch.Tensor | None,
) -> tuple[torch.Tensor, torch.Tensor]:
    log_probs, spread = (torch.zeros_like(head.hidden[:, 0]) for _ in range(2))
    tokens = torch.arange(len(log_probs), device=log_probs.device)
    tokens = tokens if counted is None else tokens[counted]
    if triton := kernels_for(head, eager=True):
        score = triton.scored_block
    else:
        score = partial(_scored_block, entropy=entropy)
        head = head._replace(weight=head.weight.to(head.hidden.dtype))
    for block in vocabulary_slices.token_blocks(len(tokens), len(head.weight), log_probs.is_cpu):
        rows = tokens[block]
        own = head._replace(hidden=head.hidden[rows], token_ids=head.token_ids[rows])
        log_probs[rows], spread[rows], pull = score(own)
        with torch.enable_grad():
            (pulls,) = torch.autograd.grad(objective(x := log_probs.clone().requires_grad_()), x)
        for_states = pull(pulls[rows], for_weight, for_bias)
        if for_hidden is not None:
            for_hidden[rows] = for_states.to(for_hidden.dtype)
        del pull  # With its logits, before the next block's are made.
    return log_probs, spread


def _scored_block(head: Head, entropy: bool) -> ScoredBlock:
    slopes = product(head.hidden, head.weight)
    parts = [_to_slopes(head, slopes[x], head.token_ids[x], entropy) for x in _parts(*slopes.shape)]
    log_probs, spread = map(torch.cat, zip(*parts, strict=True))

    def pull(
        pulls: torch.Tensor, for_weight: torch.Tensor | None, for_bias: torch.Tensor | None
    ) -> torch.Tensor:
        pulls = -pulls[:, None]
        if for_weight is not None:
            pulled = pulls * head.hidden
            for part in _parts(len(for_weight), len(slopes)):
                for_weight[part] += product(slopes[:, part].T, pulled.T)
        if for_bias is not None:
            for_bias += (pulls.T @ slopes)[0]
        return pulls * product(slopes, head.weight.T)

    return log_probs, spread, pull


def _parts(count: int, width: int) -> list[slice]:
    size = max(2, _IN_CACHE // width)
    return [slice(start, start + size) for start in range(0, count, size)]


def _to_slopes(
    head: Head, products: torch.Tensor, ids: torch.Tensor, entropy: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """Gives those tokens' scores, and overwrites `products` with the slopes of −log-prob."""
    logits, ids = vocabulary_slices.logits_of(xp, head, products), ids[:, None].long()
    log_probs = torch.log_softmax(logits, -1)
    chosen, slopes = log_probs.gather(1, ids), log_probs.exp()
    spread = -torch.linalg.vecdot(slopes, log_probs) if entropy else torch.zeros_like(chosen[:, 0])
    slopes.scatter_(1, ids, chosen.expm1())
    products.copy_(vocabulary_slices.before_cap(xp, head, logits, slopes))
    return chosen[:, 0], spread
