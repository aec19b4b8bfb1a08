"""Optimiser steps on a replica, each the sum of as many micro-batches and ranks as it takes."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.language.model.forward import Replica, Sequences
from rlnn_core.language.model.packing import Packed
from rlnn_core.language.model.stored_names import from_stored, to_stored
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Optimizer
from rlnn_core.storage.state import State, nested, part_of

Objective: TypeAlias = Callable[[Array, Array, dict[str, Array], dict[str, Array]], Loss[Array]]
"""Of a micro-batch's outputs, its mask, its per-token tables and the whole step's numbers.

Its value and metrics are that micro-batch's share, so that they add up to the whole step's.
"""


class Trainer:
    def __init__(self, replica: Replica) -> None:
        self.replica, runtime, config = replica, replica.runtime, replica.config
        adam = Adam(
            beta1=config.adam_beta1,
            beta2=config.adam_beta2,
            weight_decay=config.weight_decay,
            max_grad_norm=config.max_grad_norm,
        )
        self._optimizer = optimizer = runtime.optimizer(replica.modules, adam, accumulates=True)
        self._accumulator: Callable[[Objective], Any] = cache(
            lambda objective: runtime.stage(
                partial(self._accumulate, objective),
                optimizer,
                compiled=replica.compiled,
                in_place=True,
            )
        )
        self._apply = runtime.stage(lambda held, rate: held.apply(rate), optimizer, in_place=True)

    def step(
        self,
        objective: Objective,
        sequences: Sequences,
        pieces: Sequence[Sequence[int]],
        tables: Mapping[str, HostArray],
        numbers: Mapping[str, float],
        learning_rate: float,
    ) -> dict[str, float]:
        """Train on the rows in `pieces`, which every rank is given whole. No pass spans two."""
        to_numpy, ranks = self.replica.runtime.engine.to_numpy, self.replica.runtime.ranks
        scalars = {name: np.array(number, np.float32) for name, number in numbers.items()}
        shares = [
            self._accumulator(objective)(packed, cut, scalars)
            for rows in pieces
            for _, packed, cut in self.replica.micro_batches(
                sequences, sequences.share(rows, ranks), tables
            )
        ]
        norm = float(to_numpy(self._apply(np.array(learning_rate, np.float32))))
        own = [(name, float(to_numpy(x))) for share in shares for name, x in share.items()]
        totals = defaultdict(float, loss=0.0)
        for name, value in (entry for of_rank in ranks.gather(own) for entry in of_rank):
            totals[name] += value
        return {**totals, "grad_norm": norm}

    def state(self) -> State:
        moments, modules = self._optimizer.moments(), self.replica.modules
        state = {"steps": moments.pop("steps")}
        for kind in "mv":
            own = {name[:-2]: x for name, x in moments.items() if name.endswith(f".{kind}")}
            by_module = [part_of(own, str(index)) for index in range(len(modules))]
            state |= nested({kind: to_stored(modules, by_module)})
        return state

    def restore(self, state: State) -> None:
        moments = {
            f"{index}.{name}.{kind}": x
            for kind in "mv"
            for index, own in enumerate(from_stored(self.replica.modules, part_of(state, kind)))
            for name, x in own.items()
        }
        self._optimizer.set_moments({**moments, "steps": state["steps"]})

    def _accumulate(
        self, objective: Objective, optimizer: Optimizer, packed: Packed, *rest: Any
    ) -> dict[str, Array]:
        outputs = partial(self.replica.outputs, packed=packed)
        loss = optimizer.accumulate(
            lambda *modules: objective(outputs(modules), packed.mask, *rest)
        )
        return {"loss": loss.value, **loss.metrics}
