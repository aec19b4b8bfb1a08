"""The processes that train one model together. By default there is one."""

import os
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import RlnnError

T = TypeVar("T")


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
        outcome: T | RlnnError
        try:
            outcome = work()
        except RlnnError as error:
            outcome = error
        results = []
        for error_or_result in self.gather(outcome):
            if isinstance(error_or_result, RlnnError):
                raise error_or_result
            results.append(error_or_result)
        return results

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


ALONE = Ranks()


def launcher() -> tuple[str, int] | None:
    """The backend whose launcher started this process, and the rank that it gave it."""
    if os.environ.get("WORLD_SIZE", "1") != "1" and "RANK" in os.environ:
        return "torch", int(os.environ["RANK"])
    if "MLX_RANK" in os.environ:
        return "mlx", int(os.environ["MLX_RANK"])
    return None


def is_follower() -> bool:
    """Whether a launcher made this process a rank other than 0, which writes and prints for all."""
    return (launched := launcher()) is not None and launched[1] > 0
