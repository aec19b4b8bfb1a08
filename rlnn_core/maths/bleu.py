"""BLEU on token ids."""

from __future__ import annotations

import math
import sys
from collections.abc import Sequence

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths.reductions import never_zero
from rlnn_core.maths.steps import step_ahead

_LOG_OF_NO_MATCH = math.log(sys.float_info.min)
_SMOOTHING_DIVISOR = 5.0


def bleu(
    token_ids: A,
    reference_ids: A,
    mask: A | None = None,
    reference_mask: A | None = None,
    *,
    weights: Sequence[float] = (0.5, 0.5),
    smooth: bool = False,
) -> A:
    """Sentence BLEU (Papineni et al. 2002) of each row's counted tokens against its reference's.

        BLEU = min(1, exp(1 − r / c)) · exp(Σ weights[n] · ln pₙ)

    c and r are the two lengths, and pₙ is the share of n-grams that the reference has, each
    counted at most as often as it occurs there. With no token in common the score is 0. An order
    with no match makes it 0 in effect, unless `smooth`, which is NLTK's method 4. Arrays are
    [batch, time], and the reference may have another length.

    >>> import numpy as np
    >>> bleu(np.array([[1, 2, 9]]), np.array([[1, 2, 3]]), weights=[1.0]).round(4)
    array([0.6667], dtype=float32)
    """
    call = Call(
        token_ids=token_ids, reference_ids=reference_ids, mask=mask, reference_mask=reference_mask
    )
    xp, rows = call.xp, call.without_last_axis("time")
    call.same_shape("mask")
    call.has_shape("reference_mask", call.with_last_axis("reference_ids", "time", rows))
    orders = [checks.number("weights", x, checks.UNIT) for x in checks.sequence("weights", weights)]
    if not orders:
        raise ArgumentValueError("weights needs an entry for each order of n-gram, and has none")
    checks.switch("smooth", smooth)
    own, theirs = (
        _packed(call, "token_ids", "mask"),
        _packed(call, "reference_ids", "reference_mask"),
    )
    length, wanted = (xp.sum(xp.astype(x[1], xp.float32), axis=-1) for x in (own, theirs))
    matches = _matches(call, own, theirs, len(orders))
    total = misses = xp.zeros_like(length)
    for n, (weight, found) in enumerate(zip(orders, matches, strict=True)):
        ngrams = xp.where(length - n < 1, 1.0, length - n)
        missed = xp.zeros_like(length) + _LOG_OF_NO_MATCH
        if smooth:
            misses = misses + xp.astype(found == 0, length.dtype)
            made_up = xp.log(never_zero(xp, length)) / (_SMOOTHING_DIVISOR * 2.0**misses * ngrams)
            missed = xp.log(never_zero(xp, made_up))  # One token: the order is left out.
        total = total + weight * xp.where(
            found == 0, missed, xp.log(never_zero(xp, found) / ngrams)
        )
    brevity = xp.where(length > wanted, 0.0, 1.0 - wanted / never_zero(xp, length))
    return call.result(xp.where(matches[0] == 0, 0.0, xp.exp(brevity + total)))


def _packed(call: Call[object], name: str, mask: str) -> tuple[Array, Array]:
    """Each row's counted ids, moved to its front, and where they now are."""
    xp, ids = call.xp, call.integers(name, least=None)
    if not call.given(mask):
        return ids, xp.ones_like(ids) > 0
    counted = call.flags(mask)
    order = xp.argsort(xp.astype(~counted, xp.int32), axis=-1, stable=True)
    return xp.take_along_axis(ids, order, axis=-1), xp.take_along_axis(counted, order, axis=-1)


def _matches(
    call: Call[object], own: tuple[Array, Array], theirs: tuple[Array, Array], orders: int
) -> list[Array]:
    """The k-th occurrence of an n-gram matches if the reference has at least k of it."""
    xp, places = call.xp, call.engine.arange(own[0].shape[-1], own[0])
    earlier = places[None, :] <= places[:, None]

    def how_many(flags: Array) -> Array:
        return xp.sum(xp.astype(flags, xp.float32), axis=-1)

    def equal(other: tuple[Array, Array], n: int) -> Array:
        """Whether the tokens n places after i, and n places after j in `other`, are the same."""
        (a, has_a), (b, has_b) = (
            [step_ahead(xp, x, n) if n else x for x in s] for s in (own, other)
        )
        both = xp.logical_and(has_a[..., :, None], has_b[..., None, :])
        return xp.logical_and(both, a[..., :, None] == b[..., None, :])

    found, repeats, shared = [], earlier, None
    for n in range(orders):
        repeats = xp.logical_and(repeats, equal(own, n))
        shared = equal(theirs, n) if shared is None else xp.logical_and(shared, equal(theirs, n))
        occurrence = how_many(repeats)
        found.append(how_many(xp.logical_and(occurrence > 0, occurrence <= how_many(shared))))
    return found
