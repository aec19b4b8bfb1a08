"""From a value for each token to one loss."""

import math
from typing import Literal, TypeAlias, get_args

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ArgumentValueError

Reduce: TypeAlias = Literal["token_mean", "row_mean", "row_sum", "sum", "none"]
REDUCTIONS: tuple[str, ...] = get_args(Reduce)


def aggregate(
    x: A,
    mask: A | None = None,
    *,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """Reduce the counted entries of `x`. A row is a slice along the last axis.

    With S a row's sum and L its count:

        token_mean   ΣS / ΣL
        row_mean     Σ(S / L) / rows
        row_sum      ΣS / rows
        sum          ΣS
        none         x, with 0 where masked

    `rows` leaves out empty rows, and an empty mask gives 0. `denominator` replaces the last
    divisor: give each micro-batch the whole batch's count of tokens or rows, and their results
    and gradients add up to the whole batch's. The gradient flows to `x`.

    >>> import numpy as np
    >>> x, mask = np.array([[1.0, 3.0], [8.0, np.nan]]), np.array([[1, 1], [1, 0]])
    >>> float(aggregate(x, mask)), float(aggregate(x, mask, reduce="row_mean"))
    (4.0, 5.0)
    """
    call = Call(x=x, mask=mask)
    call.same_shape()
    counted = call.mask()
    return call.result(reduce_tokens(call, call.real("x", counted), counted, reduce, denominator))


def loss_denominator(mask: A, *, reduce: Reduce = "token_mean") -> A:
    """What `reduce` divides by for this mask: its counted tokens, or its rows that have any.

    Take it of the whole batch, or add it up over shards, and pass it to each part's loss.

    >>> import numpy as np
    >>> int(loss_denominator(np.array([[1, 1], [0, 0]]), reduce="row_mean"))
    1
    """
    call = Call(mask=mask)
    checks.choice("reduce", reduce, ("token_mean", "row_mean", "row_sum"))
    counted = call.flags("mask")
    if reduce != "token_mean":
        call.needs_axis(f"reduce={reduce!r}")
        counted = call.xp.any(counted, axis=-1)
    return call.result(tally(call.xp, counted))


def reduce_tokens(
    call: Call[object], x: Array, counted: Array, reduce: Reduce, denominator: object
) -> Array:
    """`aggregate`, for an `x` that is already 0 wherever it does not count."""
    xp = call.xp
    checks.choice("reduce", reduce, REDUCTIONS)
    if reduce == "none":
        if denominator is not None:
            raise ArgumentValueError("denominator has no meaning with reduce='none'; drop one")
        return x
    if reduce in ("row_mean", "row_sum"):
        call.needs_axis(f"reduce={reduce!r}")
        lengths = row_lengths(xp, x, counted)
        x = xp.sum(x, axis=-1)
        if reduce == "row_mean":
            x = x / never_zero(xp, lengths)
        counted = lengths > 0
    total = xp.sum(x)
    if denominator is None:
        return total if reduce == "sum" else total / never_zero(xp, count(xp, x, counted))
    denominator = call.setting("denominator", denominator, checks.NON_NEGATIVE)
    if isinstance(denominator, float) and denominator > 0:
        return total / denominator
    # Zero is the true count of an empty batch. For any other it is wrong, and shows as inf or NaN.
    empty = xp.zeros_like(total) + count(xp, x, counted) == 0
    return total / xp.where(empty, xp.ones_like(total), denominator)


def count(xp: Namespace, x: Array, counted: Array) -> int | Array:
    """How many entries of `x` count: a 0-d array of its dtype, or without a mask a number."""
    if counted is None:
        return math.prod(x.shape)
    return xp.astype(tally(xp, counted), x.dtype)


def tally(xp: Namespace, flags: Array) -> Array:
    """How many are set, as a 0-d array. NumPy before 2.3 gives a Python number."""
    found = xp.count_nonzero(flags)
    return xp.asarray(found) if isinstance(found, int) else found


def row_lengths(xp: Namespace, x: Array, counted: Array) -> Array:
    ones = xp.ones_like(x) if counted is None else xp.astype(counted, x.dtype)
    return xp.sum(ones, axis=-1)


def never_zero(xp: Namespace, counts: int | Array) -> Array:
    """Counts as a divisor: an empty sum is 0, and so is its mean."""
    return max(counts, 1) if isinstance(counts, int) else xp.where(counts == 0, 1.0, counts)


def zero_masked(xp: Namespace, x: Array, counted: Array) -> Array:
    return x if counted is None else xp.where(counted, x, 0.0)


def widen(counted: Array) -> Array:
    """A mask for arrays that have one more axis, such as logits."""
    return None if counted is None else counted[..., None]


def read_rows(call: Call[object], name: str, counted: Array) -> Array:
    """A constant with one entry for each row, given to each of that row's counted tokens."""
    call.needs_axis(f"{name} to spread over")
    call.has_shape(name, call.shape[:-1])
    xp = call.xp
    rows = call.constant(name, None if counted is None else xp.any(counted, axis=-1))
    return zero_masked(xp, xp.broadcast_to(rows[..., None], call.shape), counted)
