"""What lies where in a network's input.

Each step is one row of one array, so rollouts, the replay buffer and compilers never meet a tree.
The row holds the observation's fields, then any action mask, and then any recurrent state.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.trees import map_leaves


@dataclass(frozen=True)
class Slot:
    """A field's columns, and its shape as a module is given it."""

    start: int
    shape: tuple[int, ...]

    @property
    def stop(self) -> int:
        return self.start + math.prod(self.shape)

    def read(self, xp: Namespace, rows: Array) -> Array:
        columns = rows[:, self.start : self.stop]
        return columns if len(self.shape) == 1 else xp.reshape(columns, (-1, *self.shape))


@dataclass(frozen=True)
class Layout:
    slots: Any
    """One `Slot`, or dicts and tuples of them that are nested as the observation is."""
    features: int
    choices: int = 0
    """The action mask's width."""
    memory: int = 0

    @property
    def is_plain(self) -> bool:
        """Whether a row is one field and no more. It then keeps that field's shape."""
        return isinstance(self.slots, Slot) and not self.choices and not self.memory

    @property
    def shape(self) -> tuple[int, ...]:
        plain: tuple[int, ...] = self.slots.shape if self.is_plain else ()
        return plain or (self.features + self.choices + self.memory,)

    def fields(self, xp: Namespace, rows: Array) -> Any:
        """What a module is given."""
        return rows if self.is_plain else map_leaves(lambda slot: slot.read(xp, rows), self.slots)

    def action_mask(self, rows: Array) -> Array:
        return rows[:, self.features : self.features + self.choices] > 0 if self.choices else None

    def state(self, rows: Array) -> Array:
        return rows[:, self.features + self.choices :]

    def observed(self, encoded: Array) -> Array:
        """An encoded observation less its action mask."""
        return encoded[:, : self.features] if self.choices else encoded

    def rows(
        self,
        xp: Namespace,
        encoded: Array,
        normalize: Callable[[Array], Array] | None,
        state: Array = None,
    ) -> Array:
        """A network's input, from encoded observations and their recurrent `state`."""
        if normalize is not None:
            normal = normalize(self.observed(encoded))
            mask = encoded[:, self.features :] if self.choices else None
            encoded = normal if mask is None else xp.concat([normal, mask], axis=1)
        if state is None:
            return encoded
        return xp.concat([xp.reshape(encoded, (-1, self.features + self.choices)), state], axis=1)
