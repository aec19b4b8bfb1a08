"""A runtime for any engine that has gradients, with modules and an optimiser of its own."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Self, TypeVar

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import BackendError
from rlnn_core.maths.adam import adamw_step
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import CLIP_EPS, Adam, Forward, Runtime, rate_factor, require_module
from rlnn_core.runtime.large import Shardable
from rlnn_core.trees import map_leaves

R = TypeVar("R")

_PROBES: dict[str, Callable[[Namespace, Array], Array]] = {
    "concat": lambda xp, x: xp.concat([x, xp.zeros_like(x)], axis=0),
    "matrix_transpose": lambda xp, x: xp.matrix_transpose(x),
    "mean": lambda xp, x: xp.mean(x),
}
"""Training differentiates these, and the formulas alone may not."""


def with_default_runtime(engine: BaseEngine) -> BaseEngine:
    """`engine`, which from now on can train if it has gradients."""
    if engine.overrides("value_and_grad") and not engine.overrides("runtime"):
        if lacking := [name for name in _PROBES if not _differentiates(engine, name)]:
            engine.untrainable = f"no gradient flows through its xp.{', xp.'.join(lacking)}"
        else:
            engine.runtime = partial(DefaultRuntime, engine)  # type: ignore[method-assign]
    return engine


def _differentiates(engine: BaseEngine, name: str) -> bool:
    def total(x: Array) -> tuple[Array, tuple[()]]:
        return engine.xp.sum(_PROBES[name](engine.xp, x)), ()

    try:
        _, gradient = engine.value_and_grad(total, engine.from_numpy(np.ones((1, 1), "f")))
        return bool(engine.to_numpy(gradient).tolist() == [[1.0]])
    except Exception:
        return False


def start_runtime(
    engine: BaseEngine, device: str | None, *, data_parallel: bool = False, shard: bool = False
) -> Runtime:
    runtime = with_default_runtime(engine).runtime(device)
    if not shard:
        return runtime.parallel() if data_parallel else runtime
    if not isinstance(runtime, Shardable):
        raise BackendError(f"shard=true needs torch or jax; on {engine.name}, set shard=false")
    return runtime.sharded()


class PlainModule:
    """Named arrays, some of which train, and a `forward` method."""

    forward: Callable[..., Array]

    def __init__(self) -> None:
        self.arrays: dict[str, Array] = {}
        self.trains: dict[str, bool] = {}
        self.training = True

    def __call__(self, *inputs: object, **options: object) -> Array:
        return self.forward(*inputs, **options)

    def __repr__(self) -> str:
        shapes = (f"{name}={tuple(x.shape)}" for name, x in self.arrays.items())
        return f"{type(self).__name__}({', '.join(shapes)})"

    def train(self, mode: bool = True) -> Self:
        self.training = mode
        return self

    def eval(self) -> Self:
        return self.train(False)

    def declare(self, name: str, array: Array, *, trains: bool) -> None:
        self.arrays[name], self.trains[name] = array, trains

    def read_array(self, name: str) -> Array:
        return self.arrays[name]

    def write_array(self, name: str, array: Array) -> None:
        self.arrays[name] = array

    def is_training(self) -> bool:
        return self.training


class PlainNetwork(PlainModule):
    """One of rlnn's networks."""

    def __init__(self, engine: BaseEngine, definition: Forward) -> None:
        super().__init__()
        self.engine, self.definition = engine, definition

    def forward(self, *inputs: object) -> Array:
        return self.definition(self.engine, self.arrays, *inputs)


class PlainOptimizer:
    """AdamW on all the weights as one vector, since `value_and_grad` takes one array."""

    def __init__(
        self,
        runtime: DefaultRuntime,
        modules: Sequence[PlainModule],
        settings: Adam,
        rate_factors: Sequence[float] | None,
    ) -> None:
        self._runtime, self._engine = runtime, runtime.engine
        self._modules, self._settings = tuple(modules), settings
        # A module that is listed twice is stepped once, under its first index.
        self._weights = {
            f"{self._modules.index(module)}.{name}": (module, name)
            for module in modules
            for name, trains in module.trains.items()
            if trains
        }
        self._shapes = [tuple(module.arrays[name].shape) for module, name in self._weights.values()]
        sizes = list(map(math.prod, self._shapes))
        self._spans = [slice(end - n, end) for n, end in zip(sizes, accumulate(sizes), strict=True)]
        factors = [rate_factor(rate_factors, name) for name in self._weights]
        self._factors = runtime.asarray(np.repeat(np.array(factors, np.float32), sizes))
        self._zeros = self._engine.xp.zeros_like(self._factors)
        self._moments, self._sum, self._steps = (self._zeros, self._zeros), self._zeros, 0

    def minimize(
        self,
        loss_fn: Callable[..., Loss[Array]],
        learning_rate: Array,
        *,
        max_grad_norm: Array = None,
    ) -> tuple[Loss[Array], Array]:
        loss, gradient = self._differentiate(loss_fn)
        limit = self._settings.max_grad_norm if max_grad_norm is None else max_grad_norm
        return loss, self._step(gradient, learning_rate, limit)

    def accumulate(self, loss_fn: Callable[..., Loss[Array]]) -> Loss[Array]:
        loss, gradient = self._differentiate(loss_fn)
        self._sum = self._sum + gradient
        return loss

    def apply(self, learning_rate: Array) -> Array:
        gradient, self._sum = self._sum, self._zeros
        return self._step(gradient, learning_rate, self._settings.max_grad_norm)

    def moments(self) -> dict[str, HostArray]:
        moments = {"steps": np.array(self._steps, np.int64)}
        for kind, vector in zip("mv", map(self._engine.to_numpy, self._moments), strict=True):
            for name, span, shape in zip(self._weights, self._spans, self._shapes, strict=True):
                moments[f"{name}.{kind}"] = vector[span].reshape(shape)
        return moments

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        def joined(kind: str) -> Array:
            parts = [moments[f"{name}.{kind}"].ravel() for name in self._weights]
            return self._runtime.asarray(np.concatenate(parts))

        self._moments, self._steps = (joined("m"), joined("v")), int(moments["steps"])

    def _differentiate(self, loss_fn: Callable[..., Loss[Array]]) -> tuple[Loss[Array], Array]:
        def evaluate(vector: Array) -> tuple[Array, dict[str, Array]]:
            self._write(vector)
            value, metrics = loss_fn(*self._modules)
            return value, metrics

        before = self._read()
        try:
            (value, metrics), gradient = self._engine.value_and_grad(evaluate, before)
        finally:
            self._write(before)
        return Loss(value, metrics), gradient

    def _step(self, gradient: Array, learning_rate: Array, max_norm: Array) -> Array:
        xp, settings = self._engine.xp, self._settings
        norm = xp.sqrt(xp.sum(gradient * gradient))
        scale = max_norm / (norm + CLIP_EPS)
        self._steps += 1
        vector, self._moments = adamw_step(
            xp,
            self._read(),
            gradient * xp.where(scale > 1, 1.0, scale),
            self._moments,
            self._runtime.asarray(np.array(self._steps, np.float32)),
            lr=learning_rate * self._factors,
            weight_decay=settings.weight_decay,
            eps=settings.eps,
            betas=(settings.beta1, settings.beta2),
        )
        self._write(vector)
        return norm

    def _read(self) -> Array:
        xp, places = self._engine.xp, self._weights.values()
        return xp.concat(
            [xp.reshape(module.arrays[name], (-1,)) for module, name in places], axis=0
        )

    def _write(self, vector: Array) -> None:
        places = zip(self._weights.values(), self._spans, self._shapes, strict=True)
        for (module, name), span, shape in places:
            module.arrays[name] = self._engine.xp.reshape(vector[span], shape)


class DefaultRuntime:
    """Eager, and in one process. Arrays are replaced and never written to."""

    compiles = False
    layer_type: type = PlainModule
    ranks: Ranks = ALONE

    def __init__(self, engine: BaseEngine, device: str | None = None) -> None:
        self.engine, self.device = engine, engine.device_name(device)

    def parallel(self) -> Runtime:
        raise BackendError(f"data_parallel needs a runtime of the {self.engine.name} backend's own")

    def split(self, arrays: R) -> R:
        return arrays

    def total(self, array: Array) -> Array:
        return array

    def asarray(self, array: HostArray) -> Array:
        return self.engine.to_device(self.engine.from_numpy(array), self.device)

    def module(self, forward: Forward, weights: Mapping[str, HostArray]) -> PlainNetwork:
        network = PlainNetwork(self.engine, forward)
        for name, weight in weights.items():
            network.declare(name, self.asarray(weight), trains=True)
        return network

    def adopt(self, module: PlainModule, name: str) -> PlainModule:
        require_module(module, PlainModule, name, "module from mlp() or cnn()")
        module.arrays = {k: self.engine.to_device(x, self.device) for k, x in module.arrays.items()}
        return module.eval()

    def clone(self, module: PlainModule, *, trains: bool = False) -> PlainModule:
        twin = copy.copy(module)
        twin.arrays = dict(module.arrays)
        twin.trains = {name: trains and own for name, own in module.trains.items()}
        return twin

    def weights(self, module: PlainModule, *, trained: bool = False) -> dict[str, HostArray]:
        names = [name for name, trains in module.trains.items() if trains or not trained]
        return {name: np.array(self.engine.to_numpy(module.arrays[name])) for name in names}

    def identities(self, module: PlainModule) -> set[int]:
        return {hash((id(module), name)) for name, trains in module.trains.items() if trains}

    def set_weights(self, module: PlainModule, weights: Mapping[str, HostArray]) -> None:
        for name, weight in weights.items():
            dtype = module.arrays[name].dtype
            module.arrays[name] = self.engine.xp.astype(self.asarray(weight), dtype)

    def blend(self, target: PlainModule, source: PlainModule, tau: Array) -> None:
        for name, new in source.arrays.items():
            old = target.arrays[name]
            target.arrays[name] = tau * new + (1 - tau) * old if source.trains[name] else new

    def advice(self) -> None:
        return None

    def optimizer(
        self,
        modules: Sequence[PlainModule],
        settings: Adam,
        *,
        accumulates: bool = False,
        rate_factors: Sequence[float] | None = None,
    ) -> PlainOptimizer:
        return PlainOptimizer(self, modules, settings, rate_factors)

    def stage(
        self, fn: Callable[..., R], *holders: object, compiled: bool = True, in_place: bool = False
    ) -> Callable[..., R]:
        def native(leaf: object) -> object:
            return self.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

        return lambda *inputs: fn(*holders, *map_leaves(native, inputs))
