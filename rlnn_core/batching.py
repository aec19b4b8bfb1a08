"""From rows of unequal length to arrays: parting them into micro-batches, and padding them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import compress, count
from operator import ne
from typing import TypeVar

import numpy as np

from rlnn_core.arrays import HostArray

S = TypeVar("S")


def micro_batches(
    rows: Iterable[int], budget: float, empty: S, add: Callable[[S, int], tuple[S, int]]
) -> Iterator[list[int]]:
    """`rows` in order, in parts that each cost at most `budget` or have one row.

    `add` takes a summary of a part, at first `empty`, and a row. It gives the summary and the cost
    of the part with that row.
    """
    part: list[int] = []
    summary = empty
    for row in rows:
        summary, cost = add(summary, row)
        if part and cost > budget:
            yield part
            part, (summary, _) = [], add(empty, row)
        part.append(row)
    if part:
        yield part


def padded(
    rows: Sequence[Sequence[float] | HostArray], shape: tuple[int, int], dtype: type
) -> HostArray:
    """With zeros on the right and below."""
    table: HostArray = np.zeros(shape, dtype)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return table


def shared_length(first: Sequence[object] | HostArray, second: Sequence[object] | HostArray) -> int:
    """Of the start that the two have in common."""
    differing = compress(count(), map(ne, first, second))
    return next(differing, min(len(first), len(second)))


def row_bucket(rows: int) -> int:
    """The next power of two. A compiler pays for each new shape, so sizes are rounded up."""
    return 1 << (rows - 1).bit_length()


def width_bucket(width: int, narrowest: int) -> int:
    """Such as 16, 24, 32, 48, 64: two shapes for each doubling, and at most a third padding."""
    whole = row_bucket(max(width, narrowest))
    return whole * 3 // 4 if narrowest < width <= whole * 3 // 4 else whole
