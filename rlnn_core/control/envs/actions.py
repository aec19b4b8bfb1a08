"""From a policy's choices and vectors to actions inside Gymnasium's spaces, and their masks."""

from __future__ import annotations

import math
from collections.abc import Callable
from itertools import accumulate
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary, MultiDiscrete, Space

from rlnn_core.arrays import Array, HostArray
from rlnn_core.control.envs.observations import choices_of
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import EnvError

# Environments often write "no bound" as the largest float.
_UNBOUNDED = 1e9


class ActionDecoder:
    """Choices count from 0. [−1, 1] is stretched over a Box's finite bounds, and then clipped."""

    def __init__(self, space: Space[Any]) -> None:
        if not isinstance(space, (Box, Discrete, MultiDiscrete, MultiBinary)):
            raise EnvError(
                "the action space must be a Box, Discrete, MultiDiscrete or MultiBinary, got "
                f"{space}; write a gymnasium.ActionWrapper that offers one of those, and name it "
                "in wrappers="
            )
        self.space, self._shape = space, tuple(space.shape or ())
        self.discrete, self.binary = isinstance(space, Discrete), isinstance(space, MultiBinary)
        entries = math.prod(self._shape)
        self.choices = (2,) * entries if self.binary else tuple(map(len, choices_of(space)))
        """How many each part of an action has. A Box has none."""
        self.size = entries if self.binary else sum(self.choices) or entries
        """The logits or means that a policy gives."""
        self.shape = () if self.discrete else (entries,)
        """Of one action, as a policy draws it."""
        self.bounded = False
        self._constants: tuple[HostArray, ...] = (np.asarray(getattr(space, "start", 0)),)
        if isinstance(space, Box):
            low, high = space.low.astype(float), space.high.astype(float)
            bounded = np.maximum(np.abs(low), np.abs(high)) < _UNBOUNDED
            self.bounded = bool(bounded.all())
            near_zero = np.clip(0, low, high)
            start, end = np.where(bounded, [low, high], [near_zero - 1, near_zero + 1])
            self._constants = ((end + start) / 2, (end - start) / 2, low, high)
        self._rounds = isinstance(space, Box) and not np.issubdtype(space.dtype, np.floating)

    def __call__(self, actions: HostArray) -> HostArray:
        return np.asarray(self._decoded(np, actions, *self._constants), self.space.dtype)

    def native(self, xp: Namespace, place: Callable[[HostArray], Array]) -> Callable[..., Array]:
        """The same for a backend's arrays, in its own float32 or integers."""
        constants = [place(np.asarray(x, "i" if self.choices else "f")) for x in self._constants]

        def decode(actions: Array) -> Array:
            decoded = self._decoded(xp, actions, *constants)
            return xp.astype(decoded, xp.int32) if self._rounds else decoded

        return decode

    def _decoded(self, xp: Any, actions: Array, *constants: Array) -> Array:
        shaped = actions if self.discrete else xp.reshape(actions, (-1, *self._shape))
        if self.choices:
            return shaped + constants[0]
        centre, half_range, low, high = constants
        stretched = centre + half_range * shaped
        if self._rounds:
            stretched = _nearest(xp, stretched)
        return xp.minimum(xp.maximum(stretched, low), high)

    def masks(self, given: Any, source: str) -> HostArray:
        """A mask for each copy, as bools [copies, all choices]. A part may have its own array."""
        width = sum(self.choices)
        try:
            rows = [np.concatenate(x, None) if isinstance(x, tuple) else x for x in given]
            masks = np.asarray(rows).reshape(len(rows), -1)
        except (ValueError, TypeError):
            masks = np.zeros((0, 0))
        if masks.shape[1] != width or not ((masks == 0) | (masks == 1)).all():
            raise EnvError(
                f"{source} must hold {width} values of 0 or 1, one for each choice of "
                f"{self.space}, got {given!r:.200}"
            )
        return masks.astype(bool)

    def are_stuck(self, masks: HostArray) -> HostArray:
        """For each of the masks, whether it leaves some part of the action no choice."""
        starts = [0, *accumulate(self.choices[:-1])]
        return np.asarray(~np.logical_or.reduceat(masks, starts, axis=-1).all(axis=-1))


def _nearest(xp: Any, x: Array) -> Array:
    """Halves go to the even number. A backend's namespace need not have `round`."""
    down = xp.ceil(x - 0.5)
    return xp.where(x - down == 0.5, 2 * xp.ceil(down / 2), down)
