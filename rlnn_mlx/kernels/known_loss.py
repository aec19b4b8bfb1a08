"""`scores_with_gradient`: three products where `linear_scores` takes four."""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from rlnn_core.engine import vocabulary_slices
from rlnn_core.engine.vocabulary_slices import Head, Objective
from rlnn_mlx import xp
from rlnn_mlx.kernels.vocabulary import after


def scores_with_gradient(
    head: Head, counted: mx.array | None, objective: Objective, entropy: bool, frozen: bool
) -> tuple[mx.array, mx.array, mx.array]:
    """Masked tokens are skipped if `counted` is given, which it can be only in eager code."""
    count = len(head.hidden)
    flags = np.ones(count, bool) if counted is None else np.asarray(counted)
    tokens = mx.array(np.flatnonzero(flags).tolist() or [0])
    back = mx.array(np.maximum(np.cumsum(flags) - 1, 0))

    def spread_out(parts: list[mx.array]) -> mx.array:
        """With 0 for the tokens that are still to come."""
        known = mx.concatenate(parts)
        return mx.pad(known, (0, len(tokens) - len(known)))[back]

    weight, ids = head.weight.astype(head.hidden.dtype), mx.stop_gradient(head.token_ids)
    chosen, spreads, for_hidden = list[mx.array](), list[mx.array](), list[mx.array]()
    for_layer: list[mx.array] = []
    on_cpu = mx.default_device().type == mx.cpu
    for block in vocabulary_slices.token_blocks(len(tokens), len(weight), on_cpu):
        rows = tokens[block]
        own = after(head._replace(hidden=head.hidden[rows]), *for_hidden[-1:], *for_layer)
        log_probs, spread, slopes = _scored(own, own.hidden @ weight.T, ids[rows], entropy)
        chosen.append(log_probs)
        spreads.append(spread)
        pulls = -mx.grad(objective)(spread_out(chosen))[rows][:, None]
        for_hidden.append(pulls * (slopes @ weight))
        if not frozen:
            factors = [pulls * own.hidden, *[pulls] * (head.bias is not None)]
            sums = zip(for_layer, factors, strict=False)
            for_layer = [mx.addmm(x, slopes.T, y) for x, y in sums] or [
                slopes.T @ y for y in factors
            ]
    for_states = mx.where(mx.array(flags)[:, None], mx.concatenate(for_hidden)[back], 0)
    gradients = [for_states, *for_layer]
    # So that no block's logits are kept while the next block's are made.
    last = after(head._replace(hidden=spread_out(chosen)), for_hidden[-1], *for_layer).hidden
    zero = _carrying([head.hidden, head.weight, head.bias][: len(gradients)], gradients)
    return mx.stop_gradient(last), mx.stop_gradient(spread_out(spreads)), zero


def _scored(
    head: Head, products: mx.array, ids: mx.array, entropy: bool
) -> tuple[mx.array, mx.array, mx.array]:
    """The log-probs, the entropies, and the slopes of −log-prob. Only softmax is vectorised."""
    logits, rows = vocabulary_slices.logits_of(xp, head, products), mx.arange(len(ids))
    shares, likeliest = mx.softmax(logits, axis=-1), mx.stop_gradient(mx.argmax(logits, axis=-1))
    peak, log_share = logits[rows, likeliest], mx.log(shares[rows, likeliest])
    log_probs = logits[rows, ids] - peak + log_share
    spread = mx.zeros_like(peak)
    if entropy:
        spread = -log_share - (shares[:, None] @ (logits - peak[:, None])[..., None])[:, 0, 0]
    slopes = shares - (mx.arange(shares.shape[1]) == ids[:, None])  # A scatter has no jvp.
    return log_probs, spread, vocabulary_slices.before_cap(xp, head, logits, slopes)


def _carrying(inputs: Sequence[mx.array], gradients: Sequence[mx.array]) -> mx.array:
    """A zero that has those gradients."""
    # Stopped, or the backward pass would run on through their making.
    shaped = [mx.stop_gradient(x.reshape(y.shape)) for x, y in zip(gradients, inputs, strict=True)]
    count = len(inputs)

    def plainly(*arrays: mx.array) -> mx.array:
        """Under `vmap` MLX drops `backward`, and differentiates this."""
        finite = (x if x.ndim > 1 else mx.where(mx.isinf(x), 0, x) for x in arrays[:count])
        pairs = zip(finite, arrays[count:], strict=True)
        total = sum((((x - mx.stop_gradient(x)) * y).sum() for x, y in pairs), mx.zeros(()))
        return total.astype(gradients[0].dtype)

    def backward(arrays: Sequence[mx.array], pull: mx.array, _: object) -> tuple[mx.array, ...]:
        pairs = zip(arrays[:count], arrays[count:], strict=True)
        return *((pull * y).astype(x.dtype) for x, y in pairs), *map(mx.zeros_like, arrays[count:])

    zero: Any = mx.custom_function(plainly)
    zero.vjp(backward)
    carrier: mx.array = zero(*inputs, *shaped)
    return carrier
