"""The `Optimizer` protocol, on mlx.optimizers."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np
from mlx import optimizers
from mlx.nn.layers.base import Module
from mlx.nn.utils import average_gradients
from mlx.utils import tree_flatten, tree_map

from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import CLIP_EPS, Adam, rate_factor, rounding_factor
from rlnn_core.runtime.large import Slot
from rlnn_mlx.engine import ENGINE
from rlnn_mlx.slots import slots_in

_Tree: TypeAlias = dict[str, dict[str, object]]
"""Each layer's own arrays, under the layer's path."""


class MlxOptimizer:
    def __init__(
        self,
        modules: Sequence[Module],
        settings: Adam,
        accumulates: bool,
        ranks: Ranks,
        rate_factors: Sequence[float] | None,
    ) -> None:
        self._ranks = ranks
        self._modules = tuple(modules)
        self._settings, self._factors = settings, rate_factors
        # By owner and name, so that a layer reached through two modules is stepped once.
        owners: dict[int, tuple[str, Module]] = {}
        for index, module in enumerate(modules):
            for path, layer in module.named_modules():
                owners.setdefault(id(layer), (f"{index}.{path}".rstrip("."), layer))
        self._owners = dict(owners.values())
        self._adam = optimizers.AdamW(
            0.0,
            betas=[settings.beta1, settings.beta2],
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            bias_correction=True,
        )
        self._adam.init(self._parameters())
        self._sums = tree_map(mx.zeros_like, self._parameters()) if accumulates else {}
        self.holdings = [self._adam.state, self._sums, *modules]

    def minimize(
        self,
        loss_fn: Callable[..., Loss[mx.array]],
        learning_rate: mx.array,
        *,
        max_grad_norm: mx.array | None = None,
    ) -> tuple[Loss[mx.array], mx.array]:
        loss, gradients = self._differentiate(loss_fn)
        limit = self._settings.max_grad_norm if max_grad_norm is None else max_grad_norm
        return loss, self._apply(gradients, learning_rate, limit)

    def accumulate(self, loss_fn: Callable[..., Loss[mx.array]]) -> Loss[mx.array]:
        loss, gradients = self._differentiate(loss_fn)
        self._sums.update(tree_map(mx.add, self._sums, gradients))
        return loss

    def apply(self, learning_rate: mx.array) -> mx.array:
        norm = self._apply(self._sums, learning_rate, self._settings.max_grad_norm)
        self._sums.update(tree_map(mx.zeros_like, self._sums))
        return norm

    @property
    def steps(self) -> int:
        return int(self._adam.step)

    @steps.setter
    def steps(self, steps: int) -> None:
        self._adam.state["step"] = mx.array(steps, self._adam.step.dtype)

    def slots(self) -> dict[str, Slot]:
        return dict(slots_in({path: self._adam.state[path] for path in self._owners}))

    def moments(self) -> dict[str, HostArray]:
        named = dict(tree_flatten({path: self._adam.state[path] for path in self._owners}))
        steps = np.array(self._adam.step, np.int64)
        return {"steps": steps, **{name: ENGINE.to_numpy(x) for name, x in named.items()}}

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        self.steps = int(moments["steps"])
        for name, slot in self.slots().items():
            slot.write(moments[name].__getitem__)

    def _differentiate(
        self, loss_fn: Callable[..., Loss[mx.array]]
    ) -> tuple[Loss[mx.array], _Tree]:
        def evaluate(parameters: _Tree) -> Loss[mx.array]:
            self._assign(parameters)
            return loss_fn(*self._modules)

        parameters = self._parameters()
        try:
            loss, gradients = mx.value_and_grad(evaluate)(parameters)
        finally:
            self._assign(parameters)
        return loss, gradients

    def _apply(
        self, gradients: _Tree, learning_rate: mx.array, max_norm: mx.array | float
    ) -> mx.array:
        if self._ranks.size > 1:
            own: list[mx.array] = []
            tree_map(own.append, gradients)
            means = iter(average_gradients(own))
            gradients = tree_map(lambda _: next(means) * self._ranks.size, gradients)
        flat = dict(tree_flatten(gradients)).values()
        norm = mx.sqrt(mx.sum(mx.stack([ENGINE.xp.sum(mx.square(x)) for x in flat])))
        if not isinstance(max_norm, float) or max_norm < math.inf:
            scale = mx.minimum(max_norm / (norm + CLIP_EPS), 1.0)
            gradients = tree_map(lambda gradient: gradient * scale, gradients)
        factor = rounding_factor(ENGINE.xp, self._settings, self._adam.step + 1)
        self._adam.learning_rate = learning_rate * factor
        before = self._parameters()
        after = self._adam.apply_gradients(gradients, before)
        for path in after:
            if (share := rate_factor(self._factors, path)) != 1:
                after[path] = tree_map(partial(_part_way, share), before[path], after[path])
        self._assign(after)
        return norm

    def _parameters(self) -> _Tree:
        def own(layer: Module) -> Any:
            return layer.filter_and_map(
                lambda module, key, value: (
                    not isinstance(value, Module)
                    and Module.trainable_parameter_filter(module, key, value)
                )
            )

        return {path: own(layer) for path, layer in self._owners.items()}

    def _assign(self, parameters: _Tree) -> None:
        for path, layer in self._owners.items():
            layer.update(parameters[path])


def _part_way(share: float, before: mx.array, after: mx.array) -> mx.array:
    return before + share * (after - before)
