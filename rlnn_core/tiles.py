"""Scores of tokens from hidden states, one slice of the vocabulary at a time.

The forward pass keeps a running softmax, and the backward pass makes each slice's logits again.
Slicing the vocabulary, and not the tokens, writes each row of the weight's gradient once.
"""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rlnn_core.arrays import Array

EXCLUDED = -1e30
"""A logit that has no probability. It is finite so that 0 times it is 0."""

CPU_TILE, ACCELERATOR_TILE = 2**20, 2**25
"""Logits held at once: few enough to stay in a CPU's cache, or enough to keep a GPU busy."""

_NARROWEST, _WIDEST_SHARE = 256, 256


class Head(NamedTuple):
    """Flat tokens, already divided by the temperature, and the layer that scores them."""

    hidden: Array
    weight: Array
    """In any float dtype. Each slice is widened to that of `hidden` as it is used."""
    bias: Array
    token_ids: Array
    floor: Array
    """Logits below a token's floor are out of its support. None excludes nothing."""


class Totals(NamedTuple):
    """Over the logits z so far: their peak, Σ e^(z − peak), and Σ e^(z − peak) · (z − peak)."""

    peak: Array
    mass: Array
    moment: Array


class Scores(NamedTuple):
    log_probs: Array
    entropy: Array
    log_total: Array


def tile_width(tokens: int, budget: int) -> int:
    return max(_NARROWEST, budget // max(tokens, _WIDEST_SHARE))


def tile_logits(xp: Any, head: Head) -> Array:
    logits = head.hidden @ xp.matrix_transpose(
        xp.astype(head.weight, head.hidden.dtype, copy=False)
    )
    if head.bias is not None:
        logits = logits + head.bias
    if head.floor is None:
        return logits
    return xp.where(logits < head.floor[:, None], EXCLUDED, logits)


def no_totals(xp: Any, head: Head) -> Totals:
    zeros = xp.zeros_like(head.hidden[:, 0])
    return Totals(zeros + EXCLUDED, zeros, zeros)


def with_tile(xp: Any, totals: Totals, logits: Array, entropy: bool) -> Totals:
    peak = xp.maximum(totals.peak, xp.max(logits, axis=-1))
    shifted, fall = logits - peak[:, None], totals.peak - peak
    masses, kept, moment = xp.exp(shifted), xp.exp(fall), totals.moment
    if entropy:
        moment = kept * (moment + fall * totals.mass) + xp.sum(masses * shifted, axis=-1)
    return Totals(peak, kept * totals.mass + xp.sum(masses, axis=-1), moment)


def chosen_rows(xp: Any, head: Head) -> Array:
    return xp.astype(xp.take(head.weight, head.token_ids, axis=0), head.hidden.dtype, copy=False)


def finished(xp: Any, head: Head, totals: Totals) -> Scores:
    chosen = xp.sum(head.hidden * chosen_rows(xp, head), axis=-1)
    if head.bias is not None:
        chosen = chosen + xp.take(head.bias, head.token_ids, axis=0)
    log_mass = xp.log(totals.mass)
    entropy = log_mass - totals.moment / totals.mass
    return Scores(chosen - totals.peak - log_mass, entropy, totals.peak + log_mass)


def softmax_slopes(
    xp: Any, logits: Array, scores: Scores, for_log_probs: Array, for_entropy: Array
) -> Array:
    """The gradient for a slice's logits, but for the chosen tokens' own +1."""
    log_probs, pull = logits - scores.log_total[:, None], -for_log_probs[:, None]
    if for_entropy is not None:
        pull = pull - for_entropy[:, None] * (log_probs + scores.entropy[:, None])
    return xp.exp(log_probs) * pull


def slices(head: Head, budget: int) -> Iterator[tuple[slice, Head]]:
    vocabulary, width = head.weight.shape[0], tile_width(head.hidden.shape[0], budget)
    for start in range(0, vocabulary, width):
        part = slice(start, min(start + width, vocabulary))
        bias = None if head.bias is None else head.bias[part]
        yield part, Head(head.hidden, head.weight[part, :], bias, head.token_ids, head.floor)


def forward(
    xp: Any, head: Head, entropy: bool, budget: int, absorb: Callable[..., Totals] = with_tile
) -> Scores:
    totals = no_totals(xp, head)
    for _, tile in slices(head, budget):
        totals = absorb(xp, totals, tile_logits(xp, tile), entropy)
    return finished(xp, head, totals)
