"""What a runtime may add for large models: state that is read in place, and sharding."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, TypeVar, runtime_checkable

from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks
from rlnn_core.runtime.contract import Module, Runtime
from rlnn_core.storage.pieces import Region

R = TypeVar("R")


class Spent(NamedTuple):
    """An input of a staged function that its caller will not use again.

    A compiler may write the outputs over it.
    """

    value: object


class Slot(Protocol):
    """The place of one weight or moment, which may be spread over devices and processes."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def regions(self) -> Sequence[Region]:
        """Those that this process is the one to save."""

    def read(self, region: Region) -> HostArray:
        """One of `regions`, or some of its first axis. It may share memory with the array."""

    def write(self, source: Callable[[Region], HostArray]) -> None:
        """Fill each region that this process holds."""


@runtime_checkable
class HasWeightSlots(Protocol):
    def slots(self, module: Module) -> dict[str, Slot]:
        """Of the weights that train, under the names that `Runtime.weights` gives."""


@runtime_checkable
class HasMomentSlots(Protocol):
    steps: int

    def slots(self) -> dict[str, Slot] | None:
        """Under the names that `Optimizer.moments` gives, or None if they are held joined."""


@runtime_checkable
class HasCapacity(Protocol):
    def capacity(self) -> int | None:
        """The bytes of the device's own memory, or None if it uses the host's."""


@runtime_checkable
class Shardable(Protocol):
    def sharded(self) -> Runtime:
        """A runtime over the launcher's ranks that is also `Sharded`, if there are several."""


@runtime_checkable
class Sharded(Protocol):
    """Every rank must make each of these calls, and each pass through a sharded model."""

    shards: int
    row_ranks: Ranks
    """Over which rlnn shares out a pass's rows. It is one rank if `split` does that."""

    def shard(self, model: Module) -> None:
        """From now on each device holds a part of its weights, gradients and moments.

        Until then the model lies in the host's memory, where `adopt` leaves it.
        """

    def through(self, model: Module, run: Callable[[], R]) -> R:
        """`run()`, which makes a pass through `model` and may then use its head."""

    def gathered(self, model: Module) -> AbstractContextManager[None]:
        """Meanwhile each process has all of the weights, and makes passes of its own."""
