"""Optimiser steps on a replica, each the sum of as many micro-batches as it takes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.lm.packing import Packed
from rlnn_core.lm.replica import Replica, Sequences
from rlnn_core.records import Loss
from rlnn_core.runtime import Adam, Module, Optimizer
from rlnn_core.storage.state import State, nested, part_of

Objective: TypeAlias = Callable[[Module, Packed, dict[str, Array], dict[str, Array]], Loss[Array]]
"""Of the model, a micro-batch, its per-token tables and the whole step's numbers.

Its value and metrics are that micro-batch's share, so that they add up to the whole step's.
"""


class Trainer:
    def __init__(self, replica: Replica, objective: Objective) -> None:
        self.replica, runtime, config = replica, replica.runtime, replica.config
        adam = Adam(
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm,
        )
        self._optimizer = optimizer = runtime.optimizer([replica.model], adam, accumulates=True)

        def accumulate(optimizer: Optimizer, *inputs: Any) -> dict[str, Array]:
            loss = optimizer.accumulate(lambda model: objective(model, *inputs))
            return {"loss": loss.value, **loss.metrics}

        self._accumulate = runtime.stage(
            accumulate, optimizer, compiled=replica.compiled, in_place=True
        )
        self._apply = runtime.stage(lambda held, rate: held.apply(rate), optimizer, in_place=True)

    def step(
        self,
        sequences: Sequences,
        rows: Sequence[int],
        tables: Mapping[str, HostArray],
        numbers: Mapping[str, float],
        learning_rate: float,
    ) -> dict[str, float]:
        """Train on `rows`. The others must be those whose gradient is 0."""
        to_numpy = self.replica.runtime.engine.to_numpy
        scalars = {name: np.array(number, np.float32) for name, number in numbers.items()}
        shares = defaultdict(list)
        for _, packed, cut in self.replica.micro_batches(sequences, rows, tables):
            for name, share in self._accumulate(packed, cut, scalars).items():
                shares[name].append(share)
        norm = self._apply(np.array(learning_rate, np.float32))
        totals = {name: sum(float(to_numpy(x)) for x in parts) for name, parts in shares.items()}
        return {"loss": 0.0, **totals, "grad_norm": float(to_numpy(norm))}

    def weights(self) -> dict[str, HostArray]:
        return self._stored(self.replica.runtime.weights(self.replica.model, trained=True))

    def set_weights(self, weights: Mapping[str, HostArray]) -> None:
        self.replica.runtime.set_weights(self.replica.model, self._native(weights))

    def state(self) -> State:
        """A pretrained model's is under the same names on every backend."""
        moments = self._optimizer.moments()
        state = {"weights": self.weights(), "adam": {"steps": moments.pop("steps")}}
        for kind in "mv":
            own = {name[2:-2]: x for name, x in moments.items() if name.endswith(f".{kind}")}
            state[f"adam.{kind}"] = self._stored(own)
        return nested(state)

    def restore(self, state: State) -> None:
        self.set_weights(part_of(state, "weights"))
        moments = {
            f"0.{name}.{kind}": x
            for kind in "mv"
            for name, x in self._native(part_of(state, f"adam.{kind}")).items()
        }
        self._optimizer.set_moments({**moments, "steps": state["adam.steps"]})

    def _stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return dict(getattr(self.replica.model, "to_stored", dict)(arrays))

    def _native(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return dict(getattr(self.replica.model, "from_stored", dict)(arrays))
