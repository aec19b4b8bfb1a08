"""Log-probabilities and entropies of tokens, straight from hidden states."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Generic, Literal, NamedTuple, overload

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.engine import vocabulary_slices
from rlnn_core.errors import ShapeError
from rlnn_core.maths.distributions import pick
from rlnn_core.maths.reductions import widen, zero_masked
from rlnn_core.maths.support import Support

_ROWS_SORTED_AT_ONCE = 64


class TokenScores(NamedTuple, Generic[A]):
    """What `linear_log_probs` returns with `entropy=True`. Both are 0 where masked.

    - `log_probs`: each token's log-probability.
    - `entropy`: the entropy of the distribution at each token's place.
    """

    log_probs: A
    entropy: A


@overload
def linear_log_probs(
    hidden: A,
    weight: A,
    token_ids: A,
    mask: A | None = None,
    *,
    bias: A | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    frozen_head: bool = False,
    entropy: Literal[False] = False,
    logit_cap: float | None = None,
) -> A: ...
@overload
def linear_log_probs(
    hidden: A,
    weight: A,
    token_ids: A,
    mask: A | None = None,
    *,
    bias: A | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    frozen_head: bool = False,
    entropy: Literal[True],
    logit_cap: float | None = None,
) -> TokenScores[A]: ...
def linear_log_probs(
    hidden: A,
    weight: A,
    token_ids: A,
    mask: A | None = None,
    *,
    bias: A | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    frozen_head: bool = False,
    entropy: bool = False,
    logit_cap: float | None = None,
) -> A | TokenScores[A]:
    """`token_log_probs` of hidden · weightᵀ + bias, without ever holding all those logits.

    `hidden` is [..., features], `weight` is [vocabulary, features] and `bias` is [vocabulary]. The
    gradient flows to all three. With `entropy`, it returns that too, which also has a gradient.
    `frozen_head` gives the weight and bias none. Set it in MLX, which cannot tell by itself.
    With `logit_cap` c, each logit z becomes c · tanh(z / c) before the temperature, as in Gemma 2.

    >>> import numpy as np
    >>> np.exp(linear_log_probs(np.ones((1, 1)), np.log([[1.0], [3.0]]), np.array([1])))
    array([0.75])
    """
    call = Call(hidden=hidden, weight=weight, token_ids=token_ids, mask=mask, bias=bias)
    ready = prepared(call, frozen_head, entropy, temperature, top_k, top_p, logit_cap)
    log_probs, spread = ready.scores()
    result: A = ready.finished(log_probs)
    return TokenScores(result, ready.finished(spread, by_id=False)) if entropy else result


class _Prepared(NamedTuple):
    """A call's arguments, checked and made flat."""

    head: vocabulary_slices.Head
    counted: Array
    scores: Callable[[], tuple[Array, Array]]
    """Gives the flat log-probs and entropies."""
    finished: Callable[..., Any]
    """From one of those to the caller's shape and type."""


def prepared(
    call: Call[Any],
    frozen_head: bool,
    entropy: bool,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    logit_cap: float | None = None,
) -> _Prepared:
    xp, shape, vocabulary = call.xp, *_check_shapes(call)
    checks.switch("entropy", entropy)
    support, counted = Support.read(top_k, top_p), call.mask()
    ids = call.integers("token_ids", counted, below=vocabulary)
    inside = xp.logical_and(ids >= 0, ids < vocabulary)
    head = _head(call, xp.where(inside, ids, 0), counted, temperature, logit_cap)
    if checks.switch("frozen_head", frozen_head):
        hold = call.engine.stop_gradient
        head = head._replace(
            weight=hold(head.weight), bias=None if head.bias is None else hold(head.bias)
        )
    if support is not None and math.prod(shape) > 0:
        # A floor must meet the same rounding that found it, so the products stay wide.
        head = head._replace(floor=_floor(call, head, support), temperature=None)
    flat = None if counted is None else xp.reshape(counted, (math.prod(shape),))
    kernel = call.engine.linear_scores if math.prod(shape) else _of_nothing

    def finished(scores: Array, *, by_id: bool = True) -> Any:
        scores = xp.reshape(scores, shape)
        scores = xp.where(inside, scores, math.nan) if by_id else scores
        return call.result(zero_masked(xp, scores, counted))

    return _Prepared(head, flat, lambda: kernel(head, flat, entropy, frozen_head), finished)


def _check_shapes(call: Call[object]) -> tuple[tuple[int, ...], int]:
    shape, layer = call.without_last_axis("the features"), call.shape_of("weight")
    if len(layer) != 2 or layer[1] != call.shape[-1] or layer[0] == 0:
        raise ShapeError(
            f"weight has shape {layer}, but hidden of shape {tuple(call.shape)} needs "
            f"(vocabulary, {call.shape[-1]}); transpose a kernel that is stored inputs first"
        )
    call.has_shape("token_ids", shape)
    call.has_shape("mask", shape)
    call.has_shape("bias", layer[:1])
    return shape, layer[0]


def _head(
    call: Call[object], ids: Array, counted: Array, temperature: object, cap: object
) -> vocabulary_slices.Head:
    xp, tokens = call.xp, math.prod(call.shape[:-1])
    temperature = call.setting("temperature", temperature, checks.POSITIVE)
    hidden, weight = call.variable("hidden", widen(counted)), call.unwidened("weight")
    bias = call.variable("bias") / temperature if call.given("bias") else None
    dtype = xp.result_type(hidden.dtype, *(x.dtype for x in (weight, bias) if x is not None))
    hidden = xp.astype(xp.reshape(hidden, (tokens, call.shape[-1])), dtype, copy=False)
    if bias is not None:  # A token that is banned by -inf must not make 0 · inf.
        bias = xp.astype(
            xp.where(bias < vocabulary_slices.EXCLUDED, vocabulary_slices.EXCLUDED, bias),
            dtype,
            copy=False,
        )
    ids = call.engine.stop_gradient(xp.reshape(ids, (tokens,)))
    narrow = call.is_bfloat16("hidden") and call.is_bfloat16("weight")
    exact = narrow and dtype == xp.float32 and type(temperature) is float
    if cap is not None:
        zero = call.engine.stop_gradient(xp.sum(xp.zeros_like(hidden[:1, :1])))
        cap = xp.astype(zero + call.setting("logit_cap", cap, checks.POSITIVE) / temperature, dtype)
    return vocabulary_slices.Head(
        hidden / temperature, weight, bias, ids, None, temperature if exact else None, cap
    )


def _floor(call: Call[object], head: vocabulary_slices.Head, support: Support) -> Array:
    hidden, weight, bias = (x if x is None else call.engine.stop_gradient(x) for x in head[:3])
    fixed = head._replace(hidden=hidden, weight=weight, bias=bias)

    def of_block(hidden: Array, ids: Array) -> Array:
        logits = vocabulary_slices.tile_logits(call.xp, fixed._replace(hidden=hidden))
        return support.floor(call.xp, logits, pick(call, logits, ids))

    return call.engine.in_blocks(of_block, (fixed.hidden, head.token_ids), _ROWS_SORTED_AT_ONCE)


def _of_nothing(head: vocabulary_slices.Head, *_: object) -> tuple[Array, Array]:
    return head.hidden[:, 0], head.hidden[:, 0]
