"""The `Runtime` protocol, on flax.nnx."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ConfigError
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.runtime.contract import Adam, Forward, R, require_module
from rlnn_core.runtime.large import Slot, Spent
from rlnn_jax.engine import ENGINE
from rlnn_jax.layer import Layer
from rlnn_jax.optimizer import JaxOptimizer
from rlnn_jax.slots import ArraySlot
from rlnn_jax.variables import filled, named, placed_like

ROWS = "rows"
_STORED = nnx.All(nnx.Variable, nnx.Not(nnx.RngState))


class Network(nnx.Module):
    """One of rlnn's networks, as an ordinary module."""

    def __init__(self, definition: Forward, weights: Mapping[str, jax.Array]) -> None:
        self.definition = definition
        self.names = tuple(weights)
        for name, weight in weights.items():
            setattr(self, name, nnx.Param(weight))

    def __call__(self, *inputs: object) -> Any:
        weights = {name: getattr(self, name).get_value() for name in self.names}
        return self.definition(ENGINE, weights, *inputs)


class JaxRuntime:
    compiles = True
    layer_type: type = Layer
    ranks: Ranks = ALONE
    _is_sharded = False

    def __init__(
        self, engine: BaseEngine, device: str, native_device: jax.Device | NamedSharding
    ) -> None:
        self.engine = engine
        self.device = device
        self._device = native_device

    def parallel(self) -> "JaxRuntime":
        """Weights are copied to every device, and the compiler adds up their gradients."""
        if jax.process_count() > 1:
            raise ConfigError(
                "JAX spans several processes only for language models, with shard=true"
            )
        mesh = Mesh(jax.local_devices(backend=self.device.partition(":")[0]), ROWS)
        return JaxRuntime(self.engine, self.device, NamedSharding(mesh, PartitionSpec()))

    def sharded(self) -> "JaxRuntime":
        from rlnn_jax.sharding import ShardedRuntime

        alone = jax.device_count(self.device.partition(":")[0]) == 1
        return self if alone else ShardedRuntime(self.engine, self.device)

    def capacity(self) -> int | None:
        first = jax.local_devices(backend=self.device.partition(":")[0])[0]
        limit: int | None = (first.memory_stats() or {}).get("bytes_limit")
        return limit

    def split(self, arrays: R) -> R:
        if not isinstance(self._device, NamedSharding):
            return arrays
        by_rows = NamedSharding(self._device.mesh, PartitionSpec(ROWS))

        def spread(x: jax.Array) -> object:
            traced = isinstance(x, jax.core.Tracer)
            return jax.lax.with_sharding_constraint(x, by_rows) if traced else x

        by_device: R = jax.tree.map(spread, arrays)
        return by_device

    def total(self, array: jax.Array) -> jax.Array:
        return array

    def asarray(self, array: HostArray) -> Array:
        if isinstance(self._device, NamedSharding) and not self._device.is_fully_addressable:
            return filled(array, self._device, array.__getitem__)
        return jax.device_put(np.array(array), self._device)

    def module(self, forward: Forward, weights: Mapping[str, HostArray]) -> Network:
        return Network(forward, {name: self.asarray(weight) for name, weight in weights.items()})

    def adopt(self, module: nnx.Module, name: str) -> nnx.Module:
        require_module(module, nnx.Module, name, "flax.nnx.Module")
        module.eval()
        for variable in named(module, nnx.Variable).values():
            variable.set_value(jax.device_put(variable.get_value(), self._device))
        return module

    def clone(self, module: nnx.Module, *, trains: bool = False) -> nnx.Module:
        twin = nnx.clone(module)
        for parameter in named(twin, nnx.Param).values():  # Or a step in place would take both.
            parameter.set_value(jnp.copy(parameter.get_value()))
        return twin

    def weights(self, module: nnx.Module, *, trained: bool = False) -> dict[str, HostArray]:
        if type(module) is Network:  # Walking its graph takes a tenth of a small PPO update.
            stored = {name: getattr(module, name) for name in sorted(module.names)}
        else:
            stored = named(module, nnx.Param if trained else _STORED)
        return {name: np.array(self.engine.to_numpy(x.get_value())) for name, x in stored.items()}

    def slots(self, module: nnx.Module) -> dict[str, Slot]:
        return {k: ArraySlot(x.get_value, x.set_value) for k, x in named(module, nnx.Param).items()}

    def identities(self, module: nnx.Module) -> set[int]:
        return set(map(id, named(module, nnx.Param).values()))

    def set_weights(self, module: nnx.Module, weights: Mapping[str, HostArray]) -> None:
        own = named(module, nnx.Variable)
        for name, weight in weights.items():
            own[name].set_value(placed_like(weight, own[name].get_value()))

    def blend(self, target: nnx.Module, source: nnx.Module, tau: jax.Array) -> None:
        sources = named(source, _STORED)
        for name, old in named(target, _STORED).items():
            new, trains = sources[name].get_value(), isinstance(old, nnx.Param)
            old.set_value(optax.incremental_update(new, old.get_value(), tau) if trains else new)

    def advice(self) -> None:
        return None

    def optimizer(
        self,
        modules: Sequence[nnx.Module],
        settings: Adam,
        *,
        accumulates: bool = False,
        rate_factors: Sequence[float] | None = None,
    ) -> JaxOptimizer:
        return JaxOptimizer(
            modules, settings, self._device, accumulates, rate_factors, self._is_sharded
        )

    def stage(
        self, fn: Callable[..., R], *holders: object, compiled: bool = True, in_place: bool = False
    ) -> Callable[..., R]:
        """One `jax.jit` over state that is split once; `nnx.jit` would walk it on every call."""
        if not compiled:
            return lambda *inputs: fn(*holders, *jax.device_put(inputs, self._device))
        graph, state = nnx.split(holders)
        leaves, layout = jax.tree.flatten(state, is_leaf=_is_variable)
        variables = [leaf for leaf in leaves if _is_variable(leaf)]
        reusable = [in_place and isinstance(x, nnx.Param | nnx.OptState) for x in variables]

        # Traced again for another mesh, which `split` reads.
        @partial(jax.jit, donate_argnums=(0, 2), static_argnums=4)
        def pure(
            given: list[jax.Array],
            lent: list[jax.Array],
            spent: dict[int, Spent],
            inputs: Sequence[object],
            _: object,
        ) -> tuple[dict[int, jax.Array], R]:
            inputs = [spent.get(index, x) for index, x in enumerate(inputs)]
            sources = iter(lent), iter(given)
            values = [next(sources[reused]) for reused in reusable]
            traced = [old.replace(value) for old, value in zip(variables, values, strict=True)]
            fresh = iter(traced)
            rebuilt = [next(fresh) if _is_variable(leaf) else leaf for leaf in leaves]
            outputs = fn(*nnx.merge(graph, jax.tree.unflatten(layout, rebuilt)), *inputs)
            after = enumerate(variable.get_raw_value() for variable in traced)
            changed = {i: new for i, new in after if reusable[i] or new is not values[i]}
            for i in changed if self._is_sharded else ():  # Or the compiler may gather them.
                before = jax.tree.map(lambda x: x.sharding, variables[i].get_raw_value())
                changed[i] = jax.lax.with_sharding_constraint(changed[i], before)
            return changed, outputs

        groups = [
            [x for x, r in zip(variables, reusable, strict=True) if r is kind]
            for kind in (True, False)
        ]

        def staged(*inputs: object) -> R:
            outputs: R
            held = ([x.get_raw_value() for x in group] for group in groups)
            spent = {index: x for index, x in enumerate(inputs) if isinstance(x, Spent)}
            kept = [None if index in spent else x for index, x in enumerate(inputs)]
            mesh = self._device if self._is_sharded else None
            changed, outputs = pure(next(held), next(held), spent, kept, mesh)
            for index, value in changed.items():
                variables[index].set_raw_value(value)
            return outputs

        return staged

    def repeat(self, fn: Callable[..., R], holders: Sequence[object], inputs: object) -> R:
        graph, state = nnx.split(tuple(holders))

        def once(state: Any, row: object) -> tuple[Any, R]:
            copies = nnx.merge(graph, state, copy=True)
            outputs = fn(*copies, row)
            return nnx.state(copies), outputs

        state, outputs = jax.lax.scan(once, state, inputs)
        nnx.update(tuple(holders), state)
        return outputs


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)
