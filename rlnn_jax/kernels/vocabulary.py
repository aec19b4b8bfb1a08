"""`linear_scores` as loops that XLA keeps as loops, with its own backward pass.

Counted tokens are sorted to the front, and the loop over blocks of tokens stops after them. So
masked tokens cost nothing, although every shape is fixed.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from rlnn_core.arrays import Array
from rlnn_core.engine import vocabulary_slices
from rlnn_core.engine.vocabulary_slices import Head, Scores, Totals
from rlnn_jax.kernels.linear_map import linear_map

_CPU_BLOCK, _ACCELERATOR_BLOCK = 512, 4096

T = TypeVar("T")
_Pair: TypeAlias = tuple[jax.Array, jax.Array]
"""Log-probabilities and entropies."""
_Saved: TypeAlias = tuple[Head, jax.Array, Scores]
"""For the derivative: the arguments, with the count of tokens, and the result."""
_Tangents: TypeAlias = tuple[jax.Array, jax.Array, jax.Array | None]
"""For the states, the weight and the bias."""
_Sums: TypeAlias = tuple[jax.Array, tuple[jax.Array, jax.Array | None]]
"""The same, as they are added up: by token, and by column."""


@partial(jax.jit, static_argnums=2)
def linear_scores(head: Head, counted: Array, entropy: bool) -> tuple[Array, Array]:
    tokens = len(head.hidden)
    order = jnp.argsort(~counted)
    # Padding repeats a token, and is never read back.
    padded = jnp.pad(order, (0, -tokens % _sizes(head)[0]))
    floor = None if head.floor is None else head.floor[padded]
    packed = head._replace(
        hidden=head.hidden[padded], token_ids=head.token_ids[padded], floor=floor
    )
    if _on_cpu():
        packed = packed._replace(temperature=None)
    log_probs, spread = _scores(entropy, packed, counted.sum())
    back = jnp.argsort(order)
    return jnp.where(counted, log_probs[back], 0), jnp.where(counted, spread[back], 0)


def _on_cpu() -> bool:
    return jax.default_backend() == "cpu"


def _sizes(head: Head) -> tuple[int, int]:
    """Of a block of tokens, and of a slice of the vocabulary."""
    on_cpu = _on_cpu()
    block = min(len(head.hidden), _CPU_BLOCK if on_cpu else _ACCELERATOR_BLOCK)
    width = vocabulary_slices.tile_width(
        block, vocabulary_slices.CPU_TILE if on_cpu else vocabulary_slices.ACCELERATOR_TILE
    )
    return block, min(width, len(head.weight))


def _map(fn: Callable[..., jax.Array], tree: T, *others: T) -> T:
    mapped: T = jax.tree.map(fn, tree, *others)
    return mapped


def _repeat(times: jax.Array | int, step: Callable[[jax.Array, T], T], carry: T) -> T:
    last: T = lax.fori_loop(0, times, step, carry)
    return last


def _rows(tree: T, start: Array, size: int) -> T:
    return _map(lambda x: lax.dynamic_slice_in_dim(x, start, size), tree)


def _put(tree: T, rows: T, start: Array) -> T:
    return _map(lambda x, new: lax.dynamic_update_slice_in_dim(x, new, start, 0), tree, rows)


def _add(tree: T, rows: T, start: Array) -> T:
    def add(x: Array, new: Array) -> Array:
        return _put(x, (_rows(x, start, len(new)) + new).astype(x.dtype), start)

    return _map(add, tree, rows)


def _product(left: Array, right: Array) -> Array:
    """In the dtype of `right`, but added up and returned in float32 or wider."""
    wide = jnp.promote_types(right.dtype, jnp.float32)
    return jnp.matmul(left.astype(right.dtype), right, preferred_element_type=wide)


def _tempered(head: Head, product: Array) -> Array:
    return product if head.temperature is None else product / head.temperature


def _over_tiles(
    head: Head, count: Array, visit: Callable[[T, Head, Array, Array, Array], T], carry: T
) -> T:
    """`visit(carry, tile, its logits, its first token, its first column)` for each tile.

    A tile's ids count from its first column, and are -1 where an earlier tile had them.
    """
    (block, width), vocabulary = _sizes(head), len(head.weight)
    states = head.hidden if head.temperature is None else vocabulary_slices.given_states(jnp, head)

    def over_blocks(index: Array, carry: T) -> T:
        # The last slice overlaps the one before it, whose columns it must not count again.
        column = jnp.minimum(index * width, vocabulary - width)
        repeated = column + jnp.arange(width) < index * width
        weight, bias = _rows((head.weight, head.bias), column, width)

        def one(number: Array, carry: T) -> T:
            hidden, ids, floor = _rows((states, head.token_ids, head.floor), number * block, block)
            ids = jnp.where(ids < index * width, -1, ids - column)
            tile = Head(hidden, weight.astype(hidden.dtype), bias, ids, floor, cap=head.cap)
            products = _tempered(head, _product(hidden, tile.weight.T))
            logits = jnp.where(
                repeated,
                vocabulary_slices.EXCLUDED,
                vocabulary_slices.logits_of(jnp, tile, products),
            )
            return visit(carry, tile, logits, number * block, column)

        return _repeat(-(-count // block), one, carry)

    return _repeat(-(-vocabulary // width), over_blocks, carry)


def _forward(entropy: bool, head: Head, count: Array) -> tuple[_Pair, _Saved]:
    def visit(totals: Totals, tile: Head, logits: Array, token: Array, column: Array) -> Totals:
        so_far = _rows(totals, token, len(logits))
        return _put(totals, vocabulary_slices.with_tile(jnp, so_far, logits, entropy), token)

    totals = _over_tiles(head, count, visit, vocabulary_slices.no_totals(jnp, head))
    unvisited = totals.mass == 0
    scores = vocabulary_slices.finished(jnp, head, totals._replace(mass=totals.mass + unvisited))
    return (scores.log_probs, scores.entropy), (head, count, scores)


def _backward(entropy: bool, saved: _Saved, pulls: Sequence[jax.Array]) -> _Tangents:
    head, count, scores = saved
    for_log_probs, for_entropy = pulls[0], pulls[1] if entropy else None

    def visit(sums: _Sums, tile: Head, logits: Array, token: Array, column: Array) -> _Sums:
        own = _rows((scores, for_log_probs, for_entropy), token, len(logits))
        slopes = vocabulary_slices.softmax_slopes(jnp, logits, *own)
        # Added before any rounding, since for a confident token the two nearly cancel.
        chosen = jnp.arange(logits.shape[1]) == tile.token_ids[:, None]
        slopes += jnp.where(chosen, own[1][:, None], 0)
        slopes = vocabulary_slices.before_cap(jnp, tile, logits, slopes)
        for_weight = _tempered(head, _product(slopes.T, tile.hidden))
        for_layer = for_weight, None if head.bias is None else slopes.sum(0)
        return _add(sums[0], _product(slopes, tile.weight), token), _add(sums[1], for_layer, column)

    start = jax.tree.map(jnp.zeros_like, (head.hidden, (head.weight, head.bias)))
    for_hidden, for_layer = _over_tiles(head, count, visit, start)
    return for_hidden, *for_layer


def _pushed(entropy: bool, saved: _Saved, tangents: _Tangents) -> _Pair:
    head, count, _ = saved

    def scores(hidden: Array, weight: Array, bias: Array) -> tuple[Array, Array]:
        return _forward(entropy, head._replace(hidden=hidden, weight=weight, bias=bias), count)[0]

    pushed: _Pair = jax.jvp(scores, head[:3], tangents)[1]
    return pushed


@partial(jax.custom_jvp, nondiff_argnums=(0,))
def _scores(entropy: bool, head: Head, count: Array) -> tuple[Array, Array]:
    return _forward(entropy, head, count)[0]


@_scores.defjvp
def _derivative(
    entropy: bool, arguments: tuple[Head, Array], tangents: tuple[Head, Array]
) -> tuple[_Pair, _Pair]:
    scores, saved = _forward(entropy, *arguments)
    both = partial(_pushed, entropy), partial(_backward, entropy)
    for_log_probs, for_entropy = linear_map(*both, scores, saved, tangents[0][:3])
    return scores, (for_log_probs, for_entropy)
