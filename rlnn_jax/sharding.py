"""The `Sharded` protocol, on jax.sharding.

Every process is given every row, and the compiler divides the rows and gathers the weights.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlnn_core.engine import BaseEngine
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.runtime.contract import R, require_module
from rlnn_jax.ranks import JaxRanks
from rlnn_jax.runtime import ROWS, JaxRuntime
from rlnn_jax.variables import filled, named


class ShardedRuntime(JaxRuntime):
    row_ranks: Ranks = ALONE
    _is_sharded = True

    def __init__(self, engine: BaseEngine, device: str) -> None:
        platform = device.partition(":")[0]
        self._mesh = Mesh(jax.devices(platform), ROWS)
        self._own = NamedSharding(Mesh(jax.local_devices(backend=platform), ROWS), PartitionSpec())
        super().__init__(engine, device, NamedSharding(self._mesh, PartitionSpec()))
        self.shards = self._mesh.size
        self.ranks = JaxRanks() if jax.process_count() > 1 else ALONE

    def adopt(self, module: nnx.Module, name: str) -> nnx.Module:
        require_module(module, nnx.Module, name, "flax.nnx.Module")
        module.eval()
        return module

    def broadcast(self, module: nnx.Module) -> None:
        for variable in named(module, nnx.Not(nnx.RngState)).values():
            first = multihost_utils.broadcast_one_to_all(np.asarray(own := variable.get_value()))
            variable.set_value(jax.device_put(first.astype(own.dtype), own.sharding))

    def shard(self, model: nnx.Module) -> None:
        for variable in named(model, nnx.Not(nnx.RngState)).values():
            array = variable.get_value()
            parts = NamedSharding(self._mesh, self._layout(array.shape))
            variable.set_value(filled(array, parts, np.asarray(array).__getitem__))

    def through(self, model: nnx.Module, run: Callable[[], R]) -> R:
        return run()

    @contextmanager
    def gathered(self, model: nnx.Module) -> Iterator[None]:
        everywhere = self._device
        held = [(x, x.get_value()) for x in named(model, nnx.Not(nnx.RngState)).values()]
        try:
            for variable, array in held:
                copies = [x.data for x in jax.device_put(array, everywhere).addressable_shards]
                own = jax.make_array_from_single_device_arrays(array.shape, self._own, copies)
                variable.set_value(own)
            self._device = self._own
            yield
        finally:
            self._device = everywhere
            for variable, array in held:
                variable.set_value(array)

    def _layout(self, shape: tuple[int, ...]) -> PartitionSpec:
        """By the longest axis that divides, but never the first, along which layers are scanned."""
        axes = [axis for axis in range(1, len(shape)) if shape[axis] % self.shards == 0]
        chosen = max(axes, key=shape.__getitem__, default=None)
        return PartitionSpec(*(ROWS if axis == chosen else None for axis in range(len(shape))))  # type: ignore[no-untyped-call, unused-ignore]
