"""The images of a replay buffer, with each frame stored once.

Frames are matched by their content, so it does not matter how an environment stacks them.
"""

import math
from collections import defaultdict

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.storage.state import State

_SMALLEST_FRAME = 256
_COLOURS = 3
_SPARE = 1.02
"""Room for the frames that start each episode, which are beyond one for each step."""


class Frames:
    """Turns an image into the ids of its frames. A frame goes when nothing holds its id."""

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype[np.generic], capacity: int) -> None:
        self._shape, self._axis = shape, _stacked_along(shape)
        self.per_image = 1 if self._axis is None else shape[self._axis]
        self._frame = shape if self._axis is None else tuple(np.delete(shape, self._axis).tolist())
        new_each_step = _COLOURS if len(shape) == 3 and self.per_image == _COLOURS else 1
        self.bytes_each_step = new_each_step * math.prod(self._frame) * dtype.itemsize
        self._rows, self._dtype = int(capacity * new_each_step * _SPARE) + 1, dtype
        self._allocate(0)

    def add(self, copy: int, image: HostArray) -> list[int]:
        """Each id is then held once more. Frames are matched with the last image of that `copy`."""
        image = image.reshape(self._shape)
        before, now, ids = self._latest[copy], {}, []
        for frame in [image] if self._axis is None else np.moveaxis(image, self._axis, 0):
            if (content := frame.tobytes()) not in now:
                now[content] = before[content] if content in before else self._stored(frame)
                self._holders[now[content]] += 1
            ids.append(now[content])
            self._holders[ids[-1]] += 1
        self.release(list(before.values()))
        self._latest[copy] = now
        return ids

    def release(self, ids: list[int]) -> None:
        for each in ids:
            self._holders[each] -= 1
            if not self._holders[each]:
                self._free.append(each)

    def images(self, ids: HostArray) -> HostArray:
        """[batch, per_image] to [batch, *shape]."""
        frames = self._frames[ids]
        return frames[:, 0] if self._axis is None else np.moveaxis(frames, 1, self._axis + 1)

    def state(self) -> State:
        return {"frames": self._frames[: self._used]}

    def restore(self, frames: HostArray, held: HostArray) -> None:
        """`held` is every id that the buffer holds."""
        self._allocate(len(frames))
        self._used, self._frames[: len(frames)] = len(frames), frames
        self._holders[: self._used] = np.bincount(held.ravel(), minlength=self._used)
        self._free = np.flatnonzero(self._holders[: self._used] == 0).tolist()

    def _allocate(self, rows: int) -> None:
        self._frames = np.zeros((rows and max(rows, self._rows), *self._frame), self._dtype)
        self._holders = np.zeros(len(self._frames), np.int32)
        self._used = 0
        self._free = []
        self._latest: dict[int, dict[bytes, int]] = defaultdict(dict)

    def _stored(self, frame: HostArray) -> int:
        if not self._free:
            self._make_room()
            self._free.append(self._used)
            self._used += 1
        self._frames[row := self._free.pop()] = frame
        return int(row)

    def _make_room(self) -> None:
        if not len(self._frames):  # The system gives these pages only as they are written.
            self._frames = np.zeros((self._rows, *self._frame), self._dtype)
            self._holders = np.zeros(self._rows, np.int32)
        elif self._used == len(self._frames):  # In place, so that no second copy is ever held.
            rows = self._used + self._used // 16 + 1
            self._frames.resize((rows, *self._frame), refcheck=False)
            self._holders.resize(rows, refcheck=False)


def _stacked_along(shape: tuple[int, ...]) -> int | None:
    """The axis of an image's frames or channels, unless those are too small to be worth an id."""
    axis = 2 if len(shape) == 3 and shape[2] <= shape[0] else 0
    return axis if len(shape) > 2 and math.prod(shape) >= _SMALLEST_FRAME * shape[axis] else None
