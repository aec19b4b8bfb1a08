"""A model's parts with their optimiser, which follows the rates of the stage and phase."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from rlnn_core.arrays import Array
from rlnn_core.errors import ModelError, suggestion
from rlnn_core.memory_rl.protocols import Parts
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Optimizer, Runtime, as_on_rank_zero
from rlnn_core.storage.state import State, nested, part_of


class Trainee:
    def __init__(self, runtime: Runtime, parts: Parts, known: Sequence[str], clip: float) -> None:
        for name in parts:
            if name not in known:
                raise ModelError(f"a model has no part {name!r}; {suggestion(name, known)}")
        self._runtime, self._clip = runtime, clip
        self.parts = {
            k: as_on_rank_zero(runtime, runtime.adopt(parts[k], k)) for k in known if k in parts
        }
        self._weights = {name: runtime.identities(x) for name, x in self.parts.items()}
        for one, other in combinations(self.parts, 2):
            if self._weights[one] & self._weights[other]:
                raise ModelError(f"{one} and {other} share a weight, which must be in one part")
        self._rates: dict[str, float] = {}
        self._decay = 0.0
        self._optimizer: Optimizer | None = None
        self._steps: dict[Callable[..., Any], Callable[..., Any]] = {}

    def use(self, rates: Mapping[str, float], decay: float) -> None:
        """Train the parts whose rate is above 0. Any change starts Adam's moments afresh."""
        trained = {name: rates[name] for name, x in self._weights.items() if x and rates.get(name)}
        if (trained, decay) == (self._rates, self._decay):
            return
        self._rates, self._decay, self._steps, self._optimizer = trained, decay, {}, None
        if trained:
            self._optimizer = self._runtime.optimizer(
                [self.parts[name] for name in trained],
                Adam(weight_decay=decay, max_grad_norm=self._clip),
                rate_factors=[rate / max(trained.values()) for rate in trained.values()],
            )

    def staged(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`lambda *inputs: fn(parts, *inputs)`, compiled."""
        count = len(self.parts)

        def with_parts(*arguments: Any) -> Any:
            return fn(dict(zip(self.parts, arguments, strict=False)), *arguments[count:])

        return self._runtime.stage(with_parts, *self.parts.values())

    def step(self, loss_fn: Callable[..., Loss[Array]], *inputs: Any) -> dict[str, Array]:
        """Minimise `loss_fn(parts, *inputs)` once. Gives its metrics, `loss` and `grad_norm`."""
        if loss_fn not in self._steps:
            frozen = {name: x for name, x in self.parts.items() if name not in self._rates}
            self._steps[loss_fn] = (
                self.staged(lambda parts, _, inputs: _outcome(loss_fn(parts, *inputs), 0.0))
                if self._optimizer is None
                else self._runtime.stage(
                    partial(self._minimize, loss_fn, tuple(frozen)),
                    self._optimizer,
                    *frozen.values(),
                )
            )
        rate = np.array(max(self._rates.values(), default=0.0), "f")
        outcome: dict[str, Array] = self._steps[loss_fn](rate, inputs)
        return outcome

    def has_statistics(self) -> bool:
        weights = self._runtime.weights
        return any(len(weights(x)) > len(weights(x, trained=True)) for x in self.parts.values())

    def weights(self) -> State:
        return nested({name: self._runtime.weights(x) for name, x in self.parts.items()})

    def set_weights(self, weights: State) -> None:
        for name, module in self.parts.items():
            self._runtime.set_weights(module, part_of(weights, name))

    def state(self) -> State:
        """With zero moments for a frozen part, so that every phase has one layout."""
        held = self._optimizer.moments() if self._optimizer else {"steps": np.array(0, np.int64)}
        moments = {name: part_of(held, str(index)) for index, name in enumerate(self._rates)}
        for name in self.parts.keys() - moments.keys():
            own = self._runtime.weights(self.parts[name], trained=True)
            moments[name] = {f"{k}.{m}": np.zeros_like(x) for k, x in own.items() for m in "mv"}
        adam = {"steps": held["steps"], **nested(moments)}
        setting = json.dumps([self._rates, self._decay])
        return {"rates": setting, **nested({"weights": self.weights(), "adam": adam})}

    def restore(self, state: State) -> None:
        self.set_weights(part_of(state, "weights"))
        self.use(*json.loads(state["rates"]))
        if self._optimizer is not None:
            parts = {str(i): part_of(state, f"adam.{name}") for i, name in enumerate(self._rates)}
            self._optimizer.set_moments({"steps": state["adam.steps"], **nested(parts)})

    def _minimize(
        self, loss_fn: Callable[..., Loss[Array]], frozen: Sequence[str], optimizer: Any, *rest: Any
    ) -> dict[str, Array]:
        *held, rate, inputs = rest
        names = [*frozen, *self._rates]

        def loss(*trained: Any) -> Loss[Array]:
            return loss_fn(dict(zip(names, (*held, *trained), strict=True)), *inputs)

        return _outcome(*optimizer.minimize(loss, rate))


def _outcome(loss: Loss[Array], norm: Any) -> dict[str, Array]:
    return {**loss.metrics, "loss": loss.value, "grad_norm": norm + 0 * loss.value}
