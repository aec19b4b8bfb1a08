"""All that an object has learnt or counted, as arrays and JSON values under dotted names."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Protocol, TypeAlias, runtime_checkable

import numpy as np

from rlnn_core.errors import CheckpointError
from rlnn_core.storage.pieces import Deferred, Stored

State: TypeAlias = dict[str, Any]


class Stateful(Protocol):
    def state(self) -> State: ...

    def restore(self, state: State) -> None: ...


@runtime_checkable
class Defers(Protocol):
    def deferred_state(self) -> State:
        """With large arrays as `Deferred`. For each of those, `restore` takes a `Stored`."""


def state_in_place(part: Stateful) -> State:
    """To be written or compared at once, before the part changes."""
    return part.deferred_state() if isinstance(part, Defers) else part.state()


def nested(states: Mapping[str, Mapping[str, object]]) -> State:
    return {f"{part}.{name}": x for part, state in states.items() for name, x in state.items()}


def part_of(state: Mapping[str, object], part: str) -> State:
    prefix = f"{part}."
    return {name.removeprefix(prefix): x for name, x in state.items() if name.startswith(prefix)}


def require_layout(
    stored: Mapping[str, Any], own: Mapping[str, Any], source: object, *, growing: str = "\0"
) -> None:
    """Require the names, types and shapes of `own`. Arrays named `growing`… have any length."""
    if missing := sorted(own.keys() - stored.keys()):
        raise CheckpointError(f"{source} lacks {missing[0]}: it is for other networks or settings")
    if extra := sorted(stored.keys() - own.keys()):
        raise CheckpointError(f"{source} holds {extra[0]}: it is for other networks or settings")
    for name, expected in own.items():
        found, skipped = stored[name], int(name.startswith(growing))
        if type(found) is not (Stored if isinstance(expected, Deferred) else type(expected)):
            raise CheckpointError(f"{name} in {source} is not of type {type(expected).__name__}")
        is_array = isinstance(found, np.ndarray | Stored)
        if is_array and found.shape[skipped:] != expected.shape[skipped:]:
            raise CheckpointError(
                f"{name} in {source} has shape {found.shape}, but {expected.shape} is needed: "
                "it is for another environment or network"
            )


class RandomStream:
    """The position of a NumPy generator."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._bits = rng.bit_generator

    def state(self) -> State:
        return {"position": self._bits.state}

    def restore(self, state: State) -> None:
        self._bits.state = state["position"]
