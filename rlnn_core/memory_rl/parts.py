"""A model's parts with their optimiser, which follows the rates of the stage and phase."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import combinations
from typing import TypeVar

import numpy as np

from rlnn_core.arrays import Array
from rlnn_core.errors import ModelError, suggestion
from rlnn_core.memory_rl.protocols import Parts
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Runtime, as_on_rank_zero
from rlnn_core.runtime.trainable import Moments, Trainable, stage
from rlnn_core.storage.state import State, nested, part_of

R = TypeVar("R")
Outcome = dict[str, Array]


class TrainedParts(Trainable):
    def __init__(self, runtime: Runtime, parts: Parts, known: Sequence[str], clip: float) -> None:
        for name in parts:
            if name not in known:
                raise ModelError(f"a model has no part {name!r}; {suggestion(name, known)}")
        names = [name for name in known if name in parts]
        super().__init__(
            runtime, {k: as_on_rank_zero(runtime, runtime.adopt(parts[k], k)) for k in names}
        )
        self._identities = {name: runtime.identities(x) for name, x in self.modules.items()}
        for one, other in combinations(self.modules, 2):
            if self._identities[one] & self._identities[other]:
                raise ModelError(f"{one} and {other} share a weight, which must be in one part")
        self._rates: dict[str, float] = {}
        self._clip, self._decay = clip, 0.0
        self._steps: dict[object, Callable[..., Outcome]] = {}

    def use(self, rates: Mapping[str, float], decay: float) -> None:
        """Train the parts whose rate is above 0. Any change starts Adam's moments afresh."""
        trained = {
            k: rates[k] for k, weights in self._identities.items() if weights and rates.get(k)
        }
        if (trained, decay) != (self._rates, self._decay):
            self._rates, self._decay, self._steps = trained, decay, {}
            self.start_optimizer(
                trained,
                Adam(weight_decay=decay, max_grad_norm=self._clip),
                rate_factors=[rate / max(trained.values()) for rate in trained.values()],
            )

    def staged(self, fn: Callable[..., R]) -> Callable[..., R]:
        """`lambda *inputs: fn(parts, *inputs)`, compiled."""
        return stage(lambda traced, *inputs: fn(traced.modules, *inputs), self)

    def step(self, loss_fn: Callable[..., Loss[Array]], *inputs: object) -> Outcome:
        """Minimise `loss_fn(parts, *inputs)` once. Gives its metrics, `loss` and `grad_norm`."""
        if loss_fn not in self._steps:
            self._steps[loss_fn] = stage(partial(_step, loss_fn), self, trains=bool(self.trained))
        return self._steps[loss_fn](np.array(max(self._rates.values(), default=0.0), "f"), inputs)

    def has_statistics(self) -> bool:
        return len(self.named_weights()) > len(nested(self.weights(trained=True)))

    def named_weights(self) -> State:
        return nested(self.weights())

    def state(self) -> State:
        """With zero moments for a frozen part, so that every phase has one layout."""
        steps, moments = self.moments()
        for name in self.modules.keys() - moments.keys():
            own = self.runtime.weights(self.modules[name], trained=True)
            moments[name] = {f"{k}.{m}": np.zeros_like(x) for k, x in own.items() for m in "mv"}
        adam = {"steps": steps, **nested(moments)}
        setting = json.dumps([self._rates, self._decay])
        return {"rates": setting, **nested({"weights": self.named_weights(), "adam": adam})}

    def restore(self, state: State) -> None:
        self.set_weights(part_of(state, "weights"))
        self.use(*json.loads(state["rates"]))
        moments = {name: part_of(state, f"adam.{name}") for name in self.trained}
        self.set_moments(Moments(state["adam.steps"], moments))


def _step(
    loss_fn: Callable[..., Loss[Array]], traced: Trainable, rate: Array, inputs: Sequence[object]
) -> Outcome:
    if traced.trained:
        loss, norm = traced.minimize(lambda parts: loss_fn(parts, *inputs), rate)
    else:
        loss, norm = loss_fn(traced.modules, *inputs), 0.0
    return {**loss.metrics, "loss": loss.value, "grad_norm": norm + 0 * loss.value}
