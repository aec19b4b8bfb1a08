"""Walking small arrays one number at a time."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

Table: TypeAlias = npt.NDArray[Any]
Index: TypeAlias = tuple[int, ...]


def counted(shape: tuple[int, ...], mask: Table | None) -> Table:
    """The mask as bools, where no mask counts everything."""
    return np.ones(shape, bool) if mask is None else np.asarray(mask, bool)


def fill(shape: tuple[int, ...], mask: Table | None, value: Callable[[Index], float]) -> Table:
    """`value` of each position that counts, and 0 elsewhere."""
    table = np.zeros(shape)
    for at in np.ndindex(*shape):
        if mask is None or mask[at]:
            table[at] = value(at)
    return table


def clamp(x: float, low: float, high: float) -> float:
    return min(max(x, low), high)
