"""The processes that train one model together. By default there is one."""

import os
import pickle
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ConfigError, RlnnError, WorkerError
from rlnn_core.interruption import INTERRUPTION, Abandoned

T = TypeVar("T")
_TIMEOUT = "RLNN_RANK_TIMEOUT"
_USUAL_TIMEOUT = "7200"


class Ranks:
    """Every rank must make the same calls in the same order. A backend overrides `gather`."""

    rank, size = 0, 1

    def gather(self, value: T) -> list[T]:
        """Each rank's value, in rank order."""
        return [value]

    def share(self, sizes: Sequence[float]) -> slice:
        """This rank's run of rows, of about an equal total size. It may be empty."""
        middles = np.cumsum(sizes) - np.asarray(sizes) / 2
        start, stop = np.searchsorted(middles, sum(sizes) * (self.rank + np.arange(2)) / self.size)
        return slice(int(start), len(sizes) if self.rank == self.size - 1 else int(stop))

    def each(self, work: Callable[[], T]) -> list[T]:
        """Each rank's `work()`. If any raises an error of rlnn's, all do, so none waits."""
        if self.size == 1:
            return [work()]
        outcome: T | RlnnError | Abandoned
        try:
            outcome = work()
        except (RlnnError, Abandoned) as error:
            outcome = error
        results = []
        for error_or_result in self.gather(outcome):
            if isinstance(error_or_result, RlnnError | Abandoned):
                raise error_or_result
            results.append(error_or_result)
        return results

    def each_unless_stopped(self, work: Callable[[], T]) -> list[T]:
        """`each`, for work that changes no weight, and that a signal may therefore cut short."""
        return self.each(INTERRUPTION.anywhere()(work))

    def first(self, work: Callable[[], T]) -> T:
        """Rank 0 does `work`, and all get its result."""
        result: T = self.each(lambda: work() if self.rank == 0 else None)[0]  # type: ignore[assignment]
        return result

    def globally(
        self, fn: Callable[..., HostArray], *arrays: HostArray, axis: int = 0
    ) -> HostArray:
        """This rank's part of `fn` of all ranks' NumPy arrays, joined along `axis`.

        For a statistic that is not a sum, such as `whiten` or `high_entropy_mask` take.
        """
        parts = self.gather(arrays)
        whole = fn(*(np.concatenate(column, axis) for column in zip(*parts, strict=True)))
        ends = np.cumsum([part[0].shape[axis] for part in parts])
        return np.split(whole, ends, axis)[self.rank]


class ArrayRanks(Ranks):
    """Ranks that gather only arrays of one shape, so each value travels pickled and padded."""

    def gather(self, value: T) -> list[T]:
        own = np.frombuffer(pickle.dumps(value), np.uint8)
        try:
            lengths = self._stacked(np.array([len(own)], np.int32))[:, 0]
            width = 1 << int(lengths.max()).bit_length()  # A compiler pays for each new shape.
            rows = self._stacked(np.pad(own, (0, width - len(own))))
        except (RuntimeError, ValueError) as error:
            raise lost_rank(error) from error
        return [pickle.loads(row[:n].tobytes()) for row, n in zip(rows, lengths, strict=True)]

    def _stacked(self, own: HostArray) -> HostArray:
        raise NotImplementedError


ALONE = Ranks()


def lost_rank(cause: Exception) -> WorkerError:
    return WorkerError(
        f"another rank has died, or kept this one waiting past {_TIMEOUT}: "
        f"{' '.join(str(cause).split()):.200}"
    )


def rank_timeout() -> int:
    """The seconds that a rank waits for another, which may be saving, or at a slow reward."""
    if not (text := os.environ.get(_TIMEOUT, _USUAL_TIMEOUT)).isdecimal() or not int(text):
        raise ConfigError(f"{_TIMEOUT} must be a whole number of seconds above 0, got {text!r}")
    return int(text)


def launcher() -> tuple[str, int] | None:
    """The backend whose launcher started this process, and the rank that it gave it."""
    if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ:
        return "torch", int(os.environ["RANK"])
    if "MLX_RANK" in os.environ:
        return "mlx", int(os.environ["MLX_RANK"])
    if os.environ.get("JAX_NUM_PROCESSES", "1") != "1":
        if not (rank := os.environ.get("JAX_PROCESS_ID", "")).isdecimal():
            raise ConfigError("with JAX_NUM_PROCESSES, set JAX_PROCESS_ID to this one's, from 0")
        return "jax", int(rank)
    # From mlx.launch --backend mpi. A plain mpirun may be starting runs that are meant to be apart.
    if os.environ.get("OMPI_COMM_WORLD_SIZE", "1") != "1" and "MLX_MPI_LIBNAME" in os.environ:
        return "mlx", int(os.environ["OMPI_COMM_WORLD_RANK"])
    return None


def is_follower() -> bool:
    """Whether a launcher made this process a rank other than 0, which writes and prints for all."""
    return (launched := launcher()) is not None and launched[1] > 0
