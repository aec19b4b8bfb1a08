"""Training on flax.nnx and optax."""

import math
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
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime import CLIP_EPS, Adam, Forward, require_module, rounding_factor
from rlnn_jax.engine import ENGINE

_ROWS = "rows"
_STORED = nnx.All(nnx.Variable, nnx.Not(nnx.RngState))


class Network(nnx.Module):
    """One of rlnn's networks, as an ordinary module."""

    def __init__(self, definition: Forward, weights: Mapping[str, jax.Array]) -> None:
        self.definition = definition
        self.names = tuple(weights)
        for name, weight in weights.items():
            setattr(self, name, nnx.Param(weight))

    def __call__(self, *inputs: Any) -> Any:
        weights = {name: getattr(self, name).get_value() for name in self.names}
        return self.definition(ENGINE, weights, *inputs)


class JaxOptimizer(nnx.Module):
    def __init__(
        self, modules: Sequence[nnx.Module], settings: Adam, device: Any, accumulates: bool
    ) -> None:
        self.modules = nnx.List(modules)
        self.settings = settings
        # Committed from the start, as a step's outputs are, or the second step would recompile.
        self.adam_state = nnx.OptState(jax.device_put(self._adam(0.0).init(self._values()), device))
        self.sums = nnx.OptState(self._zeros() if accumulates else [])

    def minimize(
        self,
        loss_fn: Callable[..., Loss[jax.Array]],
        learning_rate: jax.Array,
        *,
        max_grad_norm: jax.Array | None = None,
    ) -> tuple[Loss[jax.Array], jax.Array]:
        loss, gradients = self._differentiate(loss_fn)
        limit = self.settings.max_grad_norm if max_grad_norm is None else max_grad_norm
        return loss, self._apply(gradients, learning_rate, limit)

    def accumulate(self, loss_fn: Callable[..., Loss[jax.Array]]) -> Loss[jax.Array]:
        loss, gradients = self._differentiate(loss_fn)
        self.sums.set_value(optax.tree.add(self.sums.get_value(), gradients))
        return loss

    def apply(self, learning_rate: jax.Array) -> Array:
        norm = self._apply(self.sums.get_value(), learning_rate, self.settings.max_grad_norm)
        self.sums.set_value(self._zeros())
        return norm

    def moments(self) -> dict[str, HostArray]:
        adam, *_ = self.adam_state.get_value()
        return {
            "steps": np.array(adam.count, np.int64),
            **{
                f"{name}.{moment}": ENGINE.to_numpy(value)
                for moment, values in (("m", adam.mu), ("v", adam.nu))
                for name, value in zip(_named(self.modules, nnx.Param), values, strict=True)
            },
        }

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        adam, *rest = self.adam_state.get_value()
        names = _named(self.modules, nnx.Param)
        stored = adam._replace(
            count=moments["steps"],
            mu=[moments[f"{name}.m"] for name in names],
            nu=[moments[f"{name}.v"] for name in names],
        )
        self.adam_state.set_value((jax.tree.map(_placed_like, stored, adam), *rest))

    def _differentiate(
        self, loss_fn: Callable[..., Loss[jax.Array]]
    ) -> tuple[Loss[jax.Array], list[jax.Array]]:
        graph, state = nnx.split(self.modules)
        parameters, rest = nnx.split_state(state, nnx.Param, ...)
        layout = jax.tree.structure(parameters)

        def evaluate(values: list[jax.Array]) -> tuple[jax.Array, Any]:
            modules = nnx.merge(graph, jax.tree.unflatten(layout, values), rest, copy=True)
            loss = loss_fn(*modules)
            return loss.value, (loss, nnx.state(modules, nnx.Not(nnx.Param)))

        gradients, (loss, changed) = jax.grad(evaluate, has_aux=True)(self._values())
        nnx.update(self.modules, changed)
        return loss, gradients

    def _apply(self, gradients: list[jax.Array], learning_rate: jax.Array, max_norm: Any) -> Array:
        values, norm = self._values(), optax.tree.norm(gradients)
        if not isinstance(max_norm, float) or max_norm < math.inf:
            gradients = optax.tree.scale(jnp.minimum(max_norm / (norm + CLIP_EPS), 1.0), gradients)
        before = self.adam_state.get_value()
        rate = learning_rate * rounding_factor(jnp, self.settings, before[0].count + 1)
        updates, adam_state = self._adam(rate).update(gradients, before, values)
        self.adam_state.set_value(adam_state)
        parameters = _named(self.modules, nnx.Param).values()
        for parameter, value in zip(parameters, optax.apply_updates(values, updates), strict=True):
            parameter.set_value(value)
        return norm

    def _zeros(self) -> list[jax.Array]:
        return [jnp.zeros_like(value) for value in self._values()]

    def _values(self) -> list[jax.Array]:
        return [parameter.get_value() for parameter in _named(self.modules, nnx.Param).values()]

    def _adam(self, learning_rate: Any) -> Any:
        settings = self.settings
        return optax.adamw(
            learning_rate,
            b1=settings.beta1,
            b2=settings.beta2,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
        )


class JaxRuntime:
    compiles = True
    ranks: Ranks = ALONE

    def __init__(self, engine: BaseEngine, device: str, native_device: Any) -> None:
        self.engine = engine
        self.device = device
        self._device = native_device

    def parallel(self) -> "JaxRuntime":
        """Weights are copied to every device, and the compiler adds up their gradients."""
        mesh = Mesh(jax.local_devices(backend=self.device.partition(":")[0]), _ROWS)
        return JaxRuntime(self.engine, self.device, NamedSharding(mesh, PartitionSpec()))

    def split(self, arrays: Any) -> Any:
        if not isinstance(self._device, NamedSharding):
            return arrays
        by_rows = NamedSharding(self._device.mesh, PartitionSpec(_ROWS))

        def spread(x: jax.Array) -> Any:
            traced = isinstance(x, jax.core.Tracer)
            return jax.lax.with_sharding_constraint(x, by_rows) if traced else x

        return jax.tree.map(spread, arrays)

    def total(self, array: jax.Array) -> jax.Array:
        return array

    def asarray(self, array: HostArray) -> Array:
        return jax.device_put(np.array(array), self._device)

    def module(self, forward: Forward, weights: Mapping[str, HostArray]) -> Network:
        return Network(forward, {name: self.asarray(weight) for name, weight in weights.items()})

    def adopt(self, module: nnx.Module, name: str) -> nnx.Module:
        require_module(module, nnx.Module, name, "flax.nnx.Module")
        module.eval()
        for variable in _named(module, nnx.Variable).values():
            variable.set_value(jax.device_put(variable.get_value(), self._device))
        return module

    def clone(self, module: nnx.Module, *, trains: bool = False) -> nnx.Module:
        twin = nnx.clone(module)
        for parameter in _named(twin, nnx.Param).values():  # Or a step in place would take both.
            parameter.set_value(jnp.copy(parameter.get_value()))
        return twin

    def weights(self, module: nnx.Module, *, trained: bool = False) -> dict[str, HostArray]:
        stored = _named(module, nnx.Param if trained else _STORED)
        return {name: np.array(self.engine.to_numpy(x.get_value())) for name, x in stored.items()}

    def identities(self, module: nnx.Module) -> set[int]:
        return set(map(id, _named(module, nnx.Param).values()))

    def set_weights(self, module: nnx.Module, weights: Mapping[str, HostArray]) -> None:
        own = _named(module, nnx.Variable)
        for name, weight in weights.items():
            own[name].set_value(_placed_like(weight, own[name].get_value()))

    def blend(self, target: nnx.Module, source: nnx.Module, tau: Any) -> None:
        sources = _named(source, _STORED)
        for name, old in _named(target, _STORED).items():
            new, trains = sources[name].get_value(), isinstance(old, nnx.Param)
            old.set_value(optax.incremental_update(new, old.get_value(), tau) if trains else new)

    def advice(self) -> None:
        return None

    def optimizer(
        self, modules: Sequence[nnx.Module], settings: Adam, *, accumulates: bool = False
    ) -> JaxOptimizer:
        return JaxOptimizer(modules, settings, self._device, accumulates)

    def stage(
        self, fn: Callable[..., Any], *holders: Any, compiled: bool = True, in_place: bool = False
    ) -> Callable[..., Any]:
        """One `jax.jit` over state that is split once; `nnx.jit` would walk it on every call."""
        if not compiled:
            return lambda *inputs: fn(*holders, *jax.device_put(inputs, self._device))
        graph, state = nnx.split(holders)
        leaves, layout = jax.tree.flatten(state, is_leaf=_is_variable)
        variables = [leaf for leaf in leaves if _is_variable(leaf)]
        reusable = [in_place and isinstance(x, nnx.Param | nnx.OptState) for x in variables]

        @partial(jax.jit, donate_argnums=0)
        def pure(given: list[Any], lent: list[Any], inputs: Any) -> tuple[dict[int, Any], Any]:
            sources = iter(lent), iter(given)
            values = [next(sources[reused]) for reused in reusable]
            traced = [old.replace(value) for old, value in zip(variables, values, strict=True)]
            fresh = iter(traced)
            rebuilt = [next(fresh) if _is_variable(leaf) else leaf for leaf in leaves]
            outputs = fn(*nnx.merge(graph, jax.tree.unflatten(layout, rebuilt)), *inputs)
            after = enumerate(variable.get_raw_value() for variable in traced)
            return {i: new for i, new in after if reusable[i] or new is not values[i]}, outputs

        groups = [
            [x for x, r in zip(variables, reusable, strict=True) if r is kind]
            for kind in (True, False)
        ]

        def staged(*inputs: Any) -> Any:
            changed, outputs = pure(
                *([x.get_raw_value() for x in group] for group in groups), inputs
            )
            for index, value in changed.items():
                variables[index].set_raw_value(value)
            return outputs

        return staged


def _named(module: Any, kind: Any) -> dict[str, Any]:
    """The module's own variables of one kind, by dotted path."""
    return {".".join(map(str, path)): x for path, x in nnx.to_flat_state(nnx.state(module, kind))}


def _placed_like(array: HostArray, like: jax.Array) -> Array:
    return jax.device_put(np.array(array, like.dtype), like.sharding)


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)
