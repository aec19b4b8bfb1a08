"""Arrays that are too large to copy whole, on their way to the disk and back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.storage.tensors import OnDisk

Region: TypeAlias = tuple[slice, ...]
"""A slice for each axis, which is `slice(None)` if it takes all of it."""


@dataclass(frozen=True)
class Deferred:
    """An array that is read from its device only as it is written."""

    shape: tuple[int, ...]
    regions: Sequence[Region]
    """Those that this process writes."""
    read: Callable[[Region], HostArray]


@dataclass(frozen=True)
class Stored:
    """An array in a checkpoint, of which only the region that is asked for is read."""

    shape: tuple[int, ...]
    pieces: Sequence[tuple[Sequence[int], OnDisk]]
    """Each with the index at which it starts."""

    def whole(self, content_of: Callable[[Path], HostArray]) -> HostArray:
        """A view of the file if it is in one piece."""
        (_, first), *others = self.pieces
        return self[everything(self.shape)] if others else first.view(content_of(first.path))

    def __getitem__(self, region: Region) -> HostArray:
        bounds = [x.indices(size)[:2] for x, size in zip(region, self.shape, strict=True)]
        low, high = np.array(bounds, int).reshape(-1, 2).T
        found = np.empty(high - low, self.pieces[0][1].dtype)
        for start, piece in self.pieces:
            first, last = np.maximum(low, start), np.minimum(high, np.add(start, piece.shape))
            if (first < last).all():
                own = piece.view()[tuple(map(slice, first - start, last - start))]
                found[tuple(map(slice, first - low, last - low))] = own
        return found


def everything(shape: Sequence[int]) -> Region:
    return (slice(None),) * len(shape)
