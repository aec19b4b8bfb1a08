"""Named modules with one optimiser. Every learner trains through this."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Module, Optimizer, Repeating, Runtime
from rlnn_core.storage.state import nested, part_of

R = TypeVar("R")
Modules: TypeAlias = Mapping[str, Module]
LossFunction: TypeAlias = Callable[[Modules], Loss[Array]]
ByModule: TypeAlias = dict[str, dict[str, HostArray]]


class Moments(NamedTuple):
    """Adam's state."""

    steps: HostArray
    arrays: ByModule
    """For each module that trains, `<weight>.m` and `<weight>.v`."""


class Trainable:
    """Nothing trains until `start_optimizer` says which modules do."""

    def __init__(
        self,
        runtime: Runtime,
        modules: Modules,
        trained: Sequence[str] = (),
        optimizer: Optimizer | None = None,
    ) -> None:
        self.runtime, self.modules = runtime, modules
        self.trained, self.optimizer = trained, optimizer

    def start_optimizer(
        self,
        trained: Iterable[str],
        adam: Adam,
        *,
        accumulates: bool = False,
        rate_factors: Sequence[float] | None = None,
    ) -> None:
        """With fresh moments. Code that was staged before goes on using the old optimiser."""
        self.trained, self.optimizer = tuple(trained), None
        if modules := [self.modules[name] for name in self.trained]:
            self.optimizer = self.runtime.optimizer(
                modules, adam, accumulates=accumulates, rate_factors=rate_factors
            )

    def minimize(
        self, loss_fn: LossFunction, learning_rate: Array, max_grad_norm: Array = None
    ) -> tuple[Loss[Array], Array]:
        """One step on `loss_fn(modules)`. Gives the loss, and the gradient's unclipped norm."""
        loss = self._of_trained(loss_fn)
        return self._started().minimize(loss, learning_rate, max_grad_norm=max_grad_norm)

    def accumulate(self, loss_fn: LossFunction) -> Loss[Array]:
        """Add the gradient of `loss_fn(modules)` to the sum that `apply` steps on."""
        return self._started().accumulate(self._of_trained(loss_fn))

    def apply(self, learning_rate: Array) -> Array:
        return self._started().apply(learning_rate)

    def repeat(self, fn: Callable[[Trainable, Array], R], inputs: object) -> R:
        """In staged code, `fn(self, row)` for each row of `inputs`, as one compiled loop."""
        if not isinstance(runtime := self.runtime, Repeating):
            raise RuntimeError("this runtime compiles no loops")

        def once(*arguments: Module) -> R:
            *modules, optimizer, row = arguments
            traced = dict(zip(self.modules, modules, strict=True))
            return fn(Trainable(self.runtime, traced, self.trained, optimizer), row)

        return runtime.repeat(once, [*self.modules.values(), self._started()], inputs)

    def weights(self, *, trained: bool = False) -> ByModule:
        return {name: self.runtime.weights(x, trained=trained) for name, x in self.modules.items()}

    def set_weights(self, weights: Mapping[str, HostArray]) -> None:
        """From arrays named `<module>.<weight>`."""
        for name, module in self.modules.items():
            self.runtime.set_weights(module, part_of(weights, name))

    def moments(self) -> Moments:
        held = self.optimizer.moments() if self.trained and self.optimizer is not None else {}
        arrays = {name: part_of(held, str(index)) for index, name in enumerate(self.trained)}
        return Moments(held.get("steps", np.array(0, np.int64)), arrays)

    def set_moments(self, moments: Moments) -> None:
        if self.optimizer is not None:
            arrays = {str(index): moments.arrays[name] for index, name in enumerate(self.trained)}
            self.optimizer.set_moments({"steps": moments.steps, **nested(arrays)})

    def _of_trained(self, loss_fn: LossFunction) -> Callable[..., Loss[Array]]:
        return lambda *own: loss_fn({**self.modules, **dict(zip(self.trained, own, strict=True))})

    def _started(self) -> Optimizer:
        if self.optimizer is None:
            raise RuntimeError("a step needs start_optimizer(), and to be staged with trains=True")
        return self.optimizer


def stage(
    fn: Callable[..., R],
    *trainables: Trainable,
    trains: bool = False,
    only: Sequence[str] = (),
    compiled: bool = True,
    in_place: bool = False,
) -> Callable[..., R]:
    """`lambda *inputs: fn(*trainables, *inputs)` as one compiled function.

    `fn` is given copies that hold what the compiler traces: the modules, or `only` some of them,
    and if it `trains`, the optimisers. `compiled` and `in_place` are those of `Runtime.stage`.
    """
    layouts = [(each.trained, tuple(only or each.modules)) for each in trainables]
    runtime, holders = trainables[0].runtime, []
    for each, (_, names) in zip(trainables, layouts, strict=True):
        holders += [each.modules[name] for name in names] + [each.optimizer] * trains

    def with_copies(*arguments: Module) -> R:
        held = iter(arguments)
        copies = [
            Trainable(
                runtime, {x: next(held) for x in names}, trained, next(held) if trains else None
            )
            for trained, names in layouts
        ]
        return fn(*copies, *held)

    return runtime.stage(with_copies, *holders, compiled=compiled, in_place=in_place)
