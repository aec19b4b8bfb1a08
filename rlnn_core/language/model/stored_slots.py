"""A language model's state under its stored names, read and written where it lies.

Only one array at a time is copied, and of a sharded one only this process's part.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.language.model.stored_names import MODEL, VALUE_HEAD
from rlnn_core.language.protocols import HasStoredNames
from rlnn_core.runtime.large import HasMomentSlots, HasWeightSlots, Slot
from rlnn_core.runtime.trainable import Trainable
from rlnn_core.storage.pieces import Deferred, Region
from rlnn_core.storage.state import State, nested

_STEPS = "adam.steps"
_Renaming = Callable[[Mapping[str, HostArray]], dict[str, HostArray]]


class _Placed(NamedTuple):
    """A slot is stored as one array, or as one for each index of its first axis."""

    slot: Slot
    prefix: str
    name: str
    to_stored: _Renaming
    from_stored: _Renaming

    def shapes(self) -> dict[str, tuple[int, ...]]:
        hollow = np.broadcast_to(np.float32(0), self.slot.shape)
        return {name: x.shape for name, x in self.to_stored({self.name: hollow}).items()}

    def deferred(self) -> State:
        state, regions = {}, self.slot.regions()
        for index, (name, shape) in enumerate(self.shapes().items()):
            stacked = len(self.slot.shape) - len(shape)
            read = partial(self._read, (slice(index, index + 1),) * stacked)
            state[self.prefix + name] = Deferred(shape, [x[stacked:] for x in regions], read)
        return state

    def restore(self, state: State) -> None:
        shapes = self.shapes()

        def source(region: Region) -> HostArray:
            own = {
                name: state[self.prefix + name][region[len(region) - len(shape) :]]
                for name, shape in shapes.items()
            }
            return self.from_stored(own)[self.name]

        self.slot.write(source)

    def _read(self, layer: Region, region: Region) -> HostArray:
        (array,) = self.to_stored({self.name: self.slot.read(layer + region)}).values()
        return array


def deferred_state(trainable: Trainable, trains: bool) -> State | None:
    """None if the runtime or the model gives its state only whole."""
    if (placed := _placed(trainable, trains)) is None:
        return None
    state = {name: x for each in placed for name, x in each.deferred().items()}
    if trains and isinstance(trainable.optimizer, HasMomentSlots):
        state[_STEPS] = np.array(trainable.optimizer.steps, np.int64)
    return state


def restore(trainable: Trainable, state: State) -> bool:
    """Whether it could. The state's arrays may be `Stored`."""
    if (placed := _placed(trainable, _STEPS in state)) is None:
        return False
    for each in placed:
        each.restore(state)
    if _STEPS in state and isinstance(trainable.optimizer, HasMomentSlots):
        trainable.optimizer.steps = int(state[_STEPS])
    return True


def _placed(trainable: Trainable, with_moments: bool) -> list[_Placed] | None:
    runtime, model, optimizer = trainable.runtime, trainable.modules[MODEL], trainable.optimizer
    renames = isinstance(model, HasStoredNames)
    if not isinstance(runtime, HasWeightSlots) or (
        renames and not getattr(model, "stores_separately", False)
    ):
        return None
    moments = optimizer.slots() if with_moments and isinstance(optimizer, HasMomentSlots) else None
    if with_moments and moments is None:
        return None
    placed = []
    for index, (role, module) in enumerate(trainable.modules.items()):
        renamed = role == MODEL and renames
        names = (model.to_stored, model.from_stored) if renamed else (dict, dict)
        inner = f"{VALUE_HEAD}." * (role == VALUE_HEAD)
        for name, slot in runtime.slots(module).items():
            slots = {"weights": slot}
            if moments is not None:
                slots |= nested({"adam": {k: moments[f"{index}.{name}.{k}"] for k in "mv"}})
            placed += [_Placed(x, f"{kind}.{inner}", name, *names) for kind, x in slots.items()]
    return placed
