"""The processes of mlx.distributed."""

import mlx.core as mx
import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import WorkerError
from rlnn_core.ranks import ALONE, ArrayRanks, Ranks, launcher


class MlxRanks(ArrayRanks):
    def __init__(self) -> None:
        group = mx.distributed.init()
        self.rank, self.size = group.rank(), group.size()

    def _stacked(self, own: HostArray) -> HostArray:
        return np.array(mx.distributed.all_gather(mx.array(own[None])))


def joined() -> Ranks:
    ranks = MlxRanks()
    if ranks.size == 1 and launcher() is not None:
        raise WorkerError(
            "a launcher started this process, but MLX finds no others, so each would train alone; "
            "with --backend mpi, check that MLX can load Open MPI's library"
        )
    return ranks if ranks.size > 1 else ALONE
