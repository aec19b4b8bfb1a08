"""The `Optimizer` protocol, on optax."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from types import ModuleType
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine.namespace import Namespace
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import CLIP_EPS, Adam, rate_factor, rounding_factor
from rlnn_core.runtime.large import Slot
from rlnn_jax.engine import ENGINE
from rlnn_jax.slots import ArraySlot
from rlnn_jax.variables import named, placed_like

_MOST_JOINED = 2**15
_Values = TypeVar("_Values", jax.Array, HostArray)


class JaxOptimizer(nnx.Module):
    def __init__(
        self,
        modules: Sequence[nnx.Module],
        settings: Adam,
        device: jax.Device | jax.sharding.Sharding,
        accumulates: bool,
        rate_factors: Sequence[float] | None,
        sharded: bool,
    ) -> None:
        self.modules = nnx.List(modules)
        self.settings = settings
        self.factors = tuple(rate_factor(rate_factors, x) for x in named(self.modules, nnx.Param))
        values = self._values()
        alike = len({x.dtype for x in values}) == 1
        self.joins = alike and not sharded and sum(x.size for x in values) <= _MOST_JOINED
        # Committed from the start, as a step's outputs are, or the second step would recompile.
        adam, *rest = start = self._adam(0.0).init(self._joined(values))
        if sharded:  # The moments already lie as their weights do.
            start = adam._replace(count=jax.device_put(np.int32(0), device)), *rest
        self.adam_state = nnx.OptState(start if sharded else jax.device_put(start, device))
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

    @property
    def steps(self) -> int:
        return int(self.adam_state.get_value()[0].count)

    @steps.setter
    def steps(self, steps: int) -> None:
        adam, *rest = self.adam_state.get_value()
        count = placed_like(np.array(steps), adam.count)
        self.adam_state.set_value((adam._replace(count=count), *rest))

    def slots(self) -> dict[str, Slot] | None:
        def get(field: str, index: int) -> Array:
            return getattr(self.adam_state.get_value()[0], field)[index]

        def put(field: str, index: int, array: jax.Array) -> None:
            adam, *rest = self.adam_state.get_value()
            arrays = [array if i == index else x for i, x in enumerate(getattr(adam, field))]
            self.adam_state.set_value((adam._replace(**{field: arrays}), *rest))

        slots: dict[str, Slot] = {
            f"{name}.{moment}": ArraySlot(partial(get, field, index), partial(put, field, index))
            for moment, field in (("m", "mu"), ("v", "nu"))
            for index, name in enumerate(named(self.modules, nnx.Param))
        }
        return None if self.joins else slots

    def moments(self) -> dict[str, HostArray]:
        adam, *_ = self.adam_state.get_value()
        names = named(self.modules, nnx.Param)
        return {
            "steps": np.array(adam.count, np.int64),
            **{
                f"{name}.{moment}": value
                for moment, values in (("m", adam.mu), ("v", adam.nu))
                for name, value in zip(
                    names, self._parted(list(map(ENGINE.to_numpy, values))), strict=True
                )
            },
        }

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        adam, *rest = self.adam_state.get_value()
        names = named(self.modules, nnx.Param)
        stored = adam._replace(
            count=moments["steps"],
            mu=self._joined([moments[f"{name}.m"] for name in names], np),
            nu=self._joined([moments[f"{name}.v"] for name in names], np),
        )
        self.adam_state.set_value((jax.tree.map(placed_like, stored, adam), *rest))

    def _differentiate(
        self, loss_fn: Callable[..., Loss[jax.Array]]
    ) -> tuple[Loss[jax.Array], list[jax.Array]]:
        graph, state = nnx.split(self.modules)
        parameters, rest = nnx.split_state(state, nnx.Param, ...)
        layout = jax.tree.structure(parameters)

        def evaluate(values: list[jax.Array]) -> tuple[jax.Array, object]:
            modules = nnx.merge(graph, jax.tree.unflatten(layout, values), rest, copy=True)
            loss = loss_fn(*modules)
            return loss.value, (loss, nnx.state(modules, nnx.Not(nnx.Param)))

        gradients, (loss, changed) = jax.grad(evaluate, has_aux=True)(self._values())
        nnx.update(self.modules, changed)
        return loss, gradients

    def _apply(
        self, gradients: list[jax.Array], learning_rate: jax.Array, max_norm: jax.Array | float
    ) -> Array:
        values, gradients = self._values(), self._joined(gradients)
        norm = optax.tree.norm(gradients)
        if not isinstance(max_norm, float) or max_norm < math.inf:
            gradients = optax.tree.scale(jnp.minimum(max_norm / (norm + CLIP_EPS), 1.0), gradients)
        before = self.adam_state.get_value()
        xp: Namespace = jnp  # type: ignore[assignment]  # Its stubs depart from the standard.
        rate = learning_rate * rounding_factor(xp, self.settings, before[0].count + 1)
        updates, adam_state = self._adam(rate).update(gradients, before, self._joined(values))
        self.adam_state.set_value(adam_state)
        factors = zip(self._parted(updates), self.factors, strict=True)
        updates = [x if factor == 1 else x * factor for x, factor in factors]
        parameters = named(self.modules, nnx.Param).values()
        for parameter, value in zip(parameters, optax.apply_updates(values, updates), strict=True):
            parameter.set_value(value)
        return norm

    def _joined(self, arrays: list[_Values], xp: ModuleType = jnp) -> list[_Values]:
        """A small network steps as one vector, since XLA compiles five kernels for each array."""
        return [xp.concatenate([x.ravel() for x in arrays])] if self.joins else arrays

    def _parted(self, arrays: list[_Values]) -> list[_Values]:
        if not self.joins:
            return arrays
        values = self._values()
        ends = accumulate(x.size for x in values)
        return [
            arrays[0][end - x.size : end].reshape(x.shape)
            for x, end in zip(values, ends, strict=True)
        ]

    def _zeros(self) -> list[jax.Array]:
        return [jnp.zeros_like(value) for value in self._values()]

    def _values(self) -> list[jax.Array]:
        return [parameter.get_value() for parameter in named(self.modules, nnx.Param).values()]

    def _adam(self, learning_rate: jax.Array | float) -> optax.GradientTransformation:
        settings = self.settings
        return optax.adamw(
            learning_rate,
            b1=settings.beta1,
            b2=settings.beta2,
            eps=settings.eps,
            weight_decay=settings.weight_decay,
        )
