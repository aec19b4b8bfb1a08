"""Between Gymnasium's spaces and the float32 arrays that networks see."""

from __future__ import annotations

import math

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from rlnn_core.arrays import HostArray
from rlnn_core.errors import EnvError

# Environments often write "no bound" as the largest float.
_UNBOUNDED = 1e9


class ObservationEncoder:
    """Makes a Discrete one-hot, and flattens a Box unless it holds `images`. Bytes go to 0..1."""

    def __init__(self, space: Space[object], *, images: bool = False) -> None:
        self._space = _supported(space, "observation", "FlattenObservation")
        self.shape = tuple(self._space.shape or ())
        self.encoded_shape = self.shape if images else (_size(self._space),)
        self.scales_bytes = (
            isinstance(space, Box) and space.dtype == np.uint8 and space.high.max() == 255
        )

    def __call__(self, observations: HostArray) -> HostArray:
        """[batch, *shape] to a fresh [batch, *encoded_shape]."""
        if isinstance(self._space, Discrete):
            hot = observations[:, None] == self._space.start + np.arange(self._space.n)
            if not hot.any(axis=1).all():
                raise EnvError(f"observations {observations} are not all in {self._space}")
            return np.asarray(hot, np.float32)
        shaped = observations.reshape(len(observations), *self.encoded_shape).astype(np.float32)
        return shaped / 255 if self.scales_bytes else shaped

    def pack(self, encoded: HostArray) -> HostArray:
        """The smallest form that `unpack` can undo exactly."""
        if isinstance(self._space, Discrete):
            return np.asarray(encoded.argmax(axis=1) + self._space.start)
        return np.rint(encoded * 255).astype(np.uint8) if self.scales_bytes else encoded

    def unpack(self, packed: HostArray) -> HostArray:
        return packed if packed.dtype == np.float32 else self(packed)


class ActionDecoder:
    """Turns a policy's choices, or its unbounded vectors, into actions inside the space.

    [−1, 1] is stretched over a Box's finite bounds, and whatever lies beyond is clipped.
    """

    def __init__(self, space: Space[object]) -> None:
        self._space = _supported(space, "action", "TransformAction")
        self.discrete = isinstance(space, Discrete)
        self.size = _size(self._space)
        self.bounded = False
        if isinstance(space, Box):
            low, high = space.low.astype(float), space.high.astype(float)
            bounded = np.maximum(np.abs(low), np.abs(high)) < _UNBOUNDED
            self.bounded = bool(bounded.all())
            near_zero = np.clip(0, low, high)
            low, high = (
                np.where(bounded, low, near_zero - 1),
                np.where(bounded, high, near_zero + 1),
            )
            self._centre, self._half_range = (high + low) / 2, (high - low) / 2

    def __call__(self, actions: HostArray) -> HostArray:
        space = self._space
        if isinstance(space, Discrete):
            return np.asarray(actions + space.start, space.dtype)
        shaped = actions.reshape(len(actions), *space.shape)
        shaped = self._centre + self._half_range * shaped
        if not np.issubdtype(space.dtype, np.floating):
            shaped = np.rint(shaped)
        return np.asarray(np.clip(shaped, space.low, space.high), space.dtype)


def _supported(space: Space[object], role: str, wrapper: str) -> Box | Discrete[np.int64]:
    if not isinstance(space, (Box, Discrete)):
        raise EnvError(
            f"the {role} space must be a Box or Discrete, got {space}; "
            f"wrap the environment in gymnasium.wrappers.{wrapper}"
        )
    return space


def _size(space: Box | Discrete[np.int64]) -> int:
    return int(space.n) if isinstance(space, Discrete) else math.prod(space.shape)
