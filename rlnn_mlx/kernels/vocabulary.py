"""`linear_scores` with its own backward pass.

MLX would make many slices' logits before using any, so each is made to wait for the one before.
"""

from collections.abc import Sequence
from typing import Any

import mlx.core as mx
import numpy as np

from rlnn_core.arrays import Array
from rlnn_core.engine import vocabulary_slices
from rlnn_core.engine.vocabulary_slices import Head, Scores
from rlnn_mlx import xp


def linear_scores(
    head: Head, counted: mx.array | None, entropy: bool, budget: int, frozen: bool
) -> tuple[mx.array, mx.array]:
    """Masked tokens are skipped if `counted` is given, which it can be only in eager code."""
    if counted is None:
        return _with_gradient(head._replace(temperature=None), entropy, budget, frozen)
    flags = np.asarray(counted)
    # One token at least, since MLX cannot reduce an empty tile.
    kept = np.flatnonzero(flags).tolist() or [0]
    rows = mx.array(kept)
    floor = None if head.floor is None else head.floor[rows]
    packed = head._replace(
        hidden=head.hidden[rows], token_ids=head.token_ids[rows], floor=floor, temperature=None
    )
    log_probs, spread = _with_gradient(packed, entropy, budget, frozen)
    back = mx.array(np.maximum(np.cumsum(flags) - 1, 0))  # A scatter has no forward mode in MLX.
    return mx.where(counted, log_probs[back], 0), mx.where(counted, spread[back], 0)


def _with_gradient(
    head: Head, entropy: bool, budget: int, frozen: bool
) -> tuple[mx.array, mx.array]:
    names = [name for name, x in head._asdict().items() if x is not None]

    def rebuilt(arrays: Sequence[Array]) -> Head:
        own = head._replace(**dict(zip(names, arrays, strict=True)))
        # Forward mode gives every argument a tangent, which MLX refuses for indices.
        return own._replace(token_ids=mx.stop_gradient(own.token_ids))

    def forward(*arrays: mx.array) -> tuple[mx.array, ...]:
        return tuple(_forward(rebuilt(arrays), entropy, budget))

    def backward(
        arrays: Sequence[mx.array], pulls: Sequence[mx.array], outputs: Sequence[mx.array]
    ) -> tuple[mx.array, ...]:
        wanted = pulls[0], pulls[1] if entropy else None, pulls[2]
        gradients = _backward(rebuilt(arrays), Scores(*outputs), wanted, budget, frozen)
        return tuple(gradients.get(k, mx.zeros_like(x)) for k, x in zip(names, arrays, strict=True))

    scored: Any = mx.custom_function(forward)
    scored.vjp(backward)
    log_probs, spread, _ = scored(*(getattr(head, name) for name in names))
    return log_probs, spread


def after(tile: Head, *earlier: mx.array) -> Head:
    """Through a condition that always holds, since `mx.depends` fails under vmap."""
    done = mx.any(mx.stack([mx.array(True), *(x.reshape(-1)[0] == 0 for x in earlier)]))
    return tile._replace(hidden=mx.where(done, tile.hidden, 0))


def _forward(head: Head, entropy: bool, budget: int) -> Scores:
    totals = vocabulary_slices.no_totals(xp, head)
    for _, tile in vocabulary_slices.slices(head, budget):
        totals = vocabulary_slices.with_tile(
            xp, totals, vocabulary_slices.tile_logits(xp, after(tile, *totals)), entropy
        )
    return vocabulary_slices.finished(xp, head, totals)


def _backward(
    head: Head,
    scores: Scores,
    pulls: tuple[mx.array, mx.array | None, mx.array],
    budget: int,
    frozen: bool,
) -> dict[str, mx.array]:
    hidden, weight, bias, *_ = head
    for_log_probs, for_entropy, for_total = pulls  # Only a second derivative pulls on the total.
    for_hidden, tokens = mx.zeros_like(hidden), mx.arange(len(hidden))
    # Joined at the end: writing each into one array would copy that array every time.
    weight_parts: list[mx.array] = []
    bias_parts: list[mx.array] = []
    for part, tile in vocabulary_slices.slices(head, budget):
        waiting = after(tile, for_hidden, *weight_parts[-1:], *bias_parts[-1:])
        logits = vocabulary_slices.tile_logits(xp, waiting)
        slopes = vocabulary_slices.softmax_slopes(
            xp, logits, scores, for_log_probs - for_total, for_entropy
        )
        columns, own = vocabulary_slices.chosen_slopes(xp, head, part, for_log_probs)
        slopes = vocabulary_slices.before_cap(xp, tile, logits, slopes.at[tokens, columns].add(own))
        for_hidden = mx.addmm(for_hidden, slopes, tile.weight.astype(hidden.dtype))
        if not frozen:
            weight_parts.append((slopes.T @ hidden).astype(weight.dtype))
            bias_parts += [] if bias is None else [xp.sum(slopes, axis=0)]
    gradients = {"hidden": for_hidden}
    if weight_parts:
        gradients["weight"] = mx.concatenate(weight_parts)
    if bias_parts:
        gradients["bias"] = mx.concatenate(bias_parts)
    return gradients
