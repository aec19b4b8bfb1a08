"""Scores of tokens from hidden states, one slice of the vocabulary at a time.

The forward pass keeps a running softmax, and the backward pass makes each slice's logits again.
Slicing the vocabulary, and not the tokens, writes each row of the weight's gradient once.
"""

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import NamedTuple, TypeAlias

from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace

_Library: TypeAlias = Namespace | ModuleType
"""A backend's own kernels pass the framework's module."""

Objective: TypeAlias = Callable[[Array], Array]
"""From flat log-probs to a loss, in which no token's slope depends on another's log-prob."""
_Product: TypeAlias = Callable[[Array, Array], Array]
"""x · weightᵀ."""

EXCLUDED = -1e30
"""A logit that has no probability. It is finite so that 0 times it is 0."""

CPU_TILE, ACCELERATOR_TILE = 2**20, 2**25
"""Logits held at once: few enough to stay in a CPU's cache, or enough to keep a GPU busy."""

_NARROWEST, _WIDEST_SHARE = 256, 256
_WHOLE_ROWS, _FEWEST_ROWS = 2**25, 256
"""Logits held at once when a loss is known, and the fewest tokens that make a product efficient."""


class Head(NamedTuple):
    """Flat tokens, already divided by the temperature, and the layer that scores them."""

    hidden: Array
    weight: Array
    """In any float dtype. Each slice is widened to that of `hidden` as it is used."""
    bias: Array
    token_ids: Array
    floor: Array
    """Logits below a token's floor are out of its support. None excludes nothing."""
    temperature: float | None = None
    """Only if the states and the weight both came in bfloat16, for `given_states`."""
    cap: Array = None
    """0-d, and divided by the temperature too: each logit z becomes cap · tanh(z / cap)."""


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
    """A multiple of the narrowest, since a GPU's quick products need aligned rows."""
    return _NARROWEST * max(1, budget // max(tokens, _WIDEST_SHARE) // _NARROWEST)


def token_blocks(tokens: int, vocabulary: int, on_cpu: bool) -> list[slice]:
    """Of even sizes, for a pass that needs all of a token's logits at once."""
    count = -(-tokens // max(_FEWEST_ROWS, _WHOLE_ROWS * (1 if on_cpu else 4) // vocabulary))
    return [slice(i * tokens // count, (i + 1) * tokens // count) for i in range(count)]


def may_widen_whole(head: Head) -> bool:
    """Whether a float32 copy of the weight is needless or small. Slices need no such copy."""
    rows, features = head.weight.shape
    return bool(head.weight.dtype == head.hidden.dtype or rows * features <= _WHOLE_ROWS)


def given_states(xp: _Library, head: Head) -> Array:
    """The bfloat16 states, exactly as they came. An accelerator multiplies those far faster."""
    return xp.astype(head.hidden * head.temperature, head.weight.dtype)


def tile_logits(xp: _Library, head: Head, product: _Product | None = None) -> Array:
    weight = xp.astype(head.weight, head.hidden.dtype, copy=False)
    if product is not None and head.floor is None:  # A floor needs the rounding that found it.
        return logits_of(xp, head, product(head.hidden, weight))
    return logits_of(xp, head, head.hidden @ xp.matrix_transpose(weight))


def logits_of(xp: _Library, head: Head, products: Array) -> Array:
    logits = _capped(xp, head, products if head.bias is None else products + head.bias)
    if head.floor is None:
        return logits
    return xp.where(logits < head.floor[:, None], EXCLUDED, logits)


def _capped(xp: _Library, head: Head, logits: Array) -> Array:
    return logits if head.cap is None else head.cap * xp.tanh(logits / head.cap)


def before_cap(xp: _Library, head: Head, logits: Array, slopes: Array) -> Array:
    """From the gradient for a slice's capped `logits`, that for the layer's own outputs."""
    if head.cap is None:
        return slopes
    share = xp.where(logits <= EXCLUDED, 0.0, logits) / head.cap
    return slopes * ((1 - share) * (1 + share))


def no_totals(xp: _Library, head: Head) -> Totals:
    zeros = xp.zeros_like(head.hidden[:, 0])
    return Totals(zeros + EXCLUDED, zeros, zeros)


def with_tile(xp: _Library, totals: Totals, logits: Array, entropy: bool) -> Totals:
    peak = xp.maximum(totals.peak, xp.max(logits, axis=-1))
    shifted, fall = logits - peak[:, None], totals.peak - peak
    masses, kept, moment = xp.exp(shifted), xp.exp(fall), totals.moment
    if entropy:
        moment = kept * (moment + fall * totals.mass) + xp.sum(masses * shifted, axis=-1)
    return Totals(peak, kept * totals.mass + xp.sum(masses, axis=-1), moment)


def _chosen_rows(xp: _Library, head: Head) -> Array:
    return xp.astype(xp.take(head.weight, head.token_ids, axis=0), head.hidden.dtype, copy=False)


def finished(xp: _Library, head: Head, totals: Totals) -> Scores:
    chosen = xp.sum(head.hidden * _chosen_rows(xp, head), axis=-1)
    if head.bias is not None:
        chosen = chosen + xp.take(head.bias, head.token_ids, axis=0)
    return scores_of(xp, totals, _capped(xp, head, chosen))


def scores_of(xp: _Library, totals: Totals, chosen: Array) -> Scores:
    log_mass = xp.log(totals.mass)
    entropy = log_mass - totals.moment / totals.mass
    return Scores(chosen - totals.peak - log_mass, entropy, totals.peak + log_mass)


def softmax_slopes(
    xp: _Library, logits: Array, scores: Scores, for_log_probs: Array, for_entropy: Array
) -> Array:
    """The gradient for a slice's logits, but for the chosen tokens' own +1."""
    log_probs, pull = logits - scores.log_total[:, None], -for_log_probs[:, None]
    if for_entropy is not None:
        pull = pull - for_entropy[:, None] * (log_probs + scores.entropy[:, None])
    return xp.exp(log_probs) * pull


def chosen_slopes(
    xp: _Library, head: Head, part: slice, for_log_probs: Array
) -> tuple[Array, Array]:
    """That +1: each token's column in the slice, and what to add there, which is 0 if it has none.

    Add it before any rounding, since for a confident token it nearly cancels the rest.
    """
    inside = xp.logical_and(head.token_ids >= part.start, head.token_ids < part.stop)
    return xp.where(inside, head.token_ids - part.start, 0), xp.where(inside, for_log_probs, 0.0)


def slices(head: Head, budget: int) -> Iterator[tuple[slice, Head]]:
    vocabulary, width = head.weight.shape[0], tile_width(head.hidden.shape[0], budget)
    for start in range(0, vocabulary, width):
        part = slice(start, min(start + width, vocabulary))
        bias = None if head.bias is None else head.bias[part]
        yield part, head._replace(weight=head.weight[part, :], bias=bias, temperature=None)


def forward(
    xp: _Library, head: Head, entropy: bool, budget: int, product: _Product | None = None
) -> Scores:
    totals = no_totals(xp, head)
    for _, tile in slices(head, budget):
        totals = with_tile(xp, totals, tile_logits(xp, tile, product), entropy)
    return finished(xp, head, totals)
