"""The processes of mlx.distributed."""

import pickle
from typing import TypeVar

import mlx.core as mx
import numpy as np

from rlnn_core.ranks import ALONE, Ranks

T = TypeVar("T")


class MlxRanks(Ranks):
    def __init__(self) -> None:
        group = mx.distributed.init()
        self.rank, self.size = group.rank(), group.size()

    def gather(self, value: T) -> list[T]:
        """MLX gathers only arrays of one shape, so each value travels pickled and padded."""
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        lengths = np.array(mx.distributed.all_gather(mx.array([len(own)], mx.int64)))
        padded = mx.array(np.pad(own, (0, lengths.max() - len(own)))[None])
        rows = np.array(mx.distributed.all_gather(padded))
        return [
            pickle.loads(row[:length].tobytes()) for row, length in zip(rows, lengths, strict=True)
        ]


def joined() -> Ranks:
    ranks = MlxRanks()
    return ranks if ranks.size > 1 else ALONE
