"""Walking arrays one number at a time."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Table: TypeAlias = npt.NDArray[Any]
Index: TypeAlias = tuple[int, ...]


def counted(shape: tuple[int, ...], mask: Table | None) -> list[Index]:
    """The positions that count, in order."""
    return [at for at in np.ndindex(*shape) if mask is None or mask[at]]


def rows(shape: tuple[int, ...], mask: Table | None, axis: int = -1) -> list[list[Index]]:
    """The positions that count, as one list for each line along `axis` that has any."""
    axis %= len(shape)
    lines: dict[Index, list[Index]] = {}
    for at in counted(shape, mask):
        lines.setdefault(at[:axis] + at[axis + 1 :], []).append(at)
    return list(lines.values())


def fill(shape: tuple[int, ...], mask: Table | None, value: Callable[[Index], float]) -> Table:
    """`value` of each position that counts, and 0 elsewhere."""
    table = np.zeros(shape)
    for at in counted(shape, mask):
        table[at] = value(at)
    return table


def clamp(x: float, low: float, high: float) -> float:
    return min(max(x, low), high)


def bounded(log_ratio: float) -> float:
    return clamp(log_ratio, -20.0, 20.0)
