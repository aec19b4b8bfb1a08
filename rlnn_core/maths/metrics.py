"""Metrics that stay on the device, and that shards can combine."""

from collections.abc import Mapping, Sequence

from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths.reductions import count, never_zero, zero_masked


def token_means(
    call: Call[A], like: Array, counted: Array, per_token: Mapping[str, Array]
) -> dict[str, A]:
    """Each array's mean over the counted tokens, where None stands for zeros, and their `count`."""
    xp, hold = call.xp, call.engine.stop_gradient
    zero = call.engine.zero(like)
    tokens = zero + count(xp, like, counted)
    divisor, means = never_zero(xp, tokens), {}
    for name, x in per_token.items():
        total = (
            zero if x is None else xp.sum(zero_masked(xp, xp.astype(hold(x), like.dtype), counted))
        )
        means[name] = call.result(total / divisor)
    return {**means, "count": call.result(tokens)}


def merge_metrics(parts: Sequence[Mapping[str, A]]) -> dict[str, A]:
    """The metrics of a whole batch, from the `Loss.metrics` of its shards or micro-batches.

    Each is a mean, weighted by its part's `count` of tokens. An empty part changes nothing.

    >>> import numpy as np
    >>> parts = [{"kl": np.array(kl), "count": np.array(n)} for kl, n in [(1.0, 3), (5.0, 1)]]
    >>> float(merge_metrics(parts)["kl"])
    2.0
    """
    names = [sorted(part) for part in parts]
    if not names or "count" not in names[0] or any(each != names[0] for each in names):
        raise ArgumentValueError(
            f"parts must be one or more dicts with the same keys, 'count' among them, got {names}"
        )
    call = Call(
        **{f"parts[{i}][{k!r}]": x for i, part in enumerate(parts) for k, x in part.items()}
    )
    call.same_shape()
    columns = {
        k: [call.constant(f"parts[{i}][{k!r}]") for i in range(len(parts))] for k in parts[0]
    }
    counts = columns.pop("count")
    total = sum(counts[1:], counts[0])
    merged = {
        name: sum(x * n for x, n in zip(column, counts, strict=True)) / never_zero(call.xp, total)
        for name, column in columns.items()
    }
    return {name: call.result(x) for name, x in {**merged, "count": total}.items()}
