"""Reading and writing an array where it lies, on one device or in shards on many."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from rlnn_core.arrays import HostArray
from rlnn_core.storage.pieces import Region
from rlnn_jax.engine import ENGINE
from rlnn_jax.variables import filled


class ArraySlot(NamedTuple):
    get: Callable[[], jax.Array]
    set: Callable[[jax.Array], None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.get().shape

    def regions(self) -> Sequence[Region]:
        return [x.index for x in self.get().addressable_shards if x.replica_id == 0]

    def read(self, region: Region) -> HostArray:
        """The first axis is never sharded."""
        own = next(x.data for x in self.get().addressable_shards if x.index[1:] == region[1:])
        on_host = own.device.platform == "cpu" and own.dtype == "float32"
        return ENGINE.to_numpy(own)[region[:1]] if on_host else ENGINE.to_numpy(own[region[:1]])

    def write(self, source: Callable[[Region], HostArray]) -> None:
        old = self.get()
        self.set(filled(old, old.sharding, source))
