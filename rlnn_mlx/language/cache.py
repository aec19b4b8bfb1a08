"""What mlx-lm's layers ask of a cache. Its own write in place, which has no gradient."""

from typing import TypeAlias

import mlx.core as mx

from rlnn_core.language.sampling.caches import growth

Held: TypeAlias = tuple[mx.array, ...]
"""A layer's keys and values, or its recurrent states. Empty before the prompt."""


class Masks:
    """For one pass over `width` new tokens, after the slots in `before` if there are any."""

    def __init__(self, width: int, before: mx.array | None) -> None:
        self._width, self._before = width, before
        self._made: dict[int | None, mx.array] = {}
        self.filled = 0 if before is None else before.shape[1]
        self.offset = 0 if before is None else before.sum(axis=1)

    def within(self, window: int | None, spelt_out: bool) -> mx.array | str:
        slots = self._width + self.filled
        window = None if window is None or slots <= window else window
        if self._before is None and window is None and not spelt_out:
            return "causal"
        if window not in self._made:
            self._made[window] = self._make(window, slots)
        return self._made[window]

    def _make(self, window: int | None, count: int) -> mx.array:
        slots, first = mx.arange(count), count - self._width
        mask = slots <= slots[first:, None]
        if self._before is None:
            return mask if window is None else mx.logical_and(mask, slots > slots[:, None] - window)
        visible = mx.pad(self._before, [(0, 0), (0, self._width)], constant_values=True)
        mask = mx.logical_and(visible[:, None], mask)
        if window is not None:  # By position and not by slot, which padding would move.
            positions = mx.cumsum(visible.astype(mx.int32), axis=1)
            mask = mx.logical_and(mask, positions[:, None] > positions[:, first:, None] - window)
        return mask[:, None]


class AttentionCache:
    """Sliding layers keep every key too, and their masks do the rest."""

    def __init__(self, held: Held, masks: Masks) -> None:
        self.held, self.offset, self._masks = held, masks.offset, masks

    def holding(self, held: Held) -> "AttentionCache":
        return AttentionCache(held, self._masks)

    def make_mask(
        self, width: int, return_array: bool = False, window_size: int | None = None
    ) -> mx.array | str:
        return self._masks.within(window_size, return_array)

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if self.held:
            keys = mx.concatenate([self.held[0], keys], axis=2)
            values = mx.concatenate([self.held[1], values], axis=2)
        self.held = keys, values
        return keys, values


class RoomyCache(AttentionCache):
    """For sampling. It writes in place, into arrays that have room for more tokens."""

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        end = (filled := self._masks.filled) + keys.shape[2]
        if end > self.held[0].shape[2]:
            room = [(0, 0), (0, 0), (0, end - filled + growth(end)), (0, 0)]
            self.held = tuple(mx.pad(x[:, :, :filled], room) for x in self.held)
        for buffer, new in zip(self.held, (keys, values), strict=True):
            buffer[:, :, filled:end] = new
        return self.held[0][:, :, :end], self.held[1][:, :, :end]


class RecurrentCache:
    """With `lengths`, a layer keeps the state of each prompt's last token, not its padding's."""

    def __init__(self, held: Held, lengths: mx.array | None) -> None:
        self._states, self.lengths = dict(enumerate(held)), lengths

    @property
    def held(self) -> Held:
        return tuple(self._states[index] for index in range(len(self._states)))

    @held.setter
    def held(self, held: Held) -> None:
        self._states = dict(enumerate(held))

    def holding(self, held: Held) -> "RecurrentCache":
        return RecurrentCache(held, self.lengths)

    def __getitem__(self, index: int) -> mx.array | None:
        return self._states.get(index)

    def __setitem__(self, index: int, state: mx.array) -> None:
        self._states[index] = state

    def make_mask(self, width: int) -> mx.array | None:
        return None if self.lengths is None else mx.arange(width) < self.lengths[:, None]

    def advance(self, width: int) -> None:
        """Each pass has a cache of its own, so there is nothing to count."""
