"""What the backends' KV caches share, whose layers are [rows, heads, slots, features]."""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from rlnn_core.arrays import Array
from rlnn_core.engine import BaseEngine

_Slots: TypeAlias = tuple[Sequence[tuple[Array, ...]], Array]
"""Each layer's keys and values, which may have room to spare, and which slots each row sees."""


def growth(slots: int) -> int:
    """The room that a full cache gains, so that copying it costs little for each token."""
    return max(32, slots // 4)


def joined(engine: BaseEngine, *caches: _Slots) -> tuple[list[tuple[Array, ...]], Array]:
    """With their ends in line, since a window counts slots, and without slots that no row sees."""
    xp, spans = engine.xp, []
    for _, visible in caches:
        seen = engine.to_numpy(visible).any(axis=0)
        spans.append((int(np.argmax(seen)), visible.shape[1]))
    width = max(end - start for start, end in spans)

    def stacked(arrays: Sequence[Array], axis: int) -> Array:
        parts = []
        for x, (start, end) in zip(arrays, spans, strict=True):
            own = x[(slice(None),) * axis + (slice(start, end),)]
            shape = (*x.shape[:axis], width - (end - start), *x.shape[axis + 1 :])
            gap = xp.broadcast_to(engine.zero(x), shape)
            parts.append(xp.concat([gap, own], axis=axis) if shape[axis] else own)
        return xp.concat(parts, axis=0)

    layers = [
        tuple(stacked(arrays, 2) for arrays in zip(*held, strict=True))
        for held in zip(*(layers for layers, _ in caches), strict=True)
    ]
    return layers, stacked([visible for _, visible in caches], 1)
