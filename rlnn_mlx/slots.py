"""Reading and writing an array where it lies."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

from rlnn_core.arrays import HostArray
from rlnn_core.storage.pieces import Region, everything
from rlnn_mlx.engine import ENGINE


class ArraySlot(NamedTuple):
    owner: Any
    key: str | int

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.owner[self.key].shape)

    def regions(self) -> Sequence[Region]:
        return [everything(self.shape)]

    def read(self, region: Region) -> HostArray:
        return ENGINE.to_numpy(self.owner[self.key])

    def write(self, source: Callable[[Region], HostArray]) -> None:
        self.owner[self.key] = mx.array(source(everything(self.shape)), self.owner[self.key].dtype)


def slots_in(tree: Any, prefix: str = "") -> Iterator[tuple[str, ArraySlot]]:
    """Of a module or any nested dicts and lists, under the names that `tree_flatten` gives."""
    for key, x in tree.items() if isinstance(tree, dict) else enumerate(tree):
        if isinstance(x, mx.array):
            yield f"{prefix}{key}", ArraySlot(tree, key)
        elif isinstance(x, dict | list):
            yield from slots_in(x, f"{prefix}{key}.")
