"""Reading and writing a tensor where it lies, whole or as FSDP2's shard of its first axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks
from rlnn_core.storage.pieces import Region, everything
from rlnn_torch.engine import ENGINE


def is_sharded(tensor: object) -> bool:
    """By what it has, since `DTensor` is slow to import."""
    return hasattr(tensor, "to_local")


def local(tensor: Any) -> torch.Tensor:
    """This rank's part, in the same memory."""
    own: torch.Tensor = tensor.detach().to_local() if is_sharded(tensor) else tensor
    return own


def whole(tensor: Any) -> torch.Tensor:
    """Every rank must ask for it."""
    gathered: torch.Tensor = tensor.detach().full_tensor() if is_sharded(tensor) else tensor
    return gathered


class TensorSlot(NamedTuple):
    tensor: torch.Tensor
    ranks: Ranks

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape)

    def regions(self) -> Sequence[Region]:
        saves = len(local(self.tensor)) if is_sharded(self.tensor) else self.ranks.rank == 0
        return [self._held()] if saves else []

    def read(self, region: Region) -> HostArray:
        return ENGINE.to_numpy(local(self.tensor))

    def write(self, source: Callable[[Region], HostArray]) -> None:
        stored = np.require(source(self._held()), requirements=["C", "W"])
        local(self.tensor).detach().copy_(torch.from_numpy(stored))

    def _held(self) -> Region:
        if not is_sharded(self.tensor):
            return everything(self.shape)
        rows = -(-self.shape[0] // self.ranks.size)  # As `torch.chunk` divides them.
        start = min(self.shape[0], rows * self.ranks.rank)
        return slice(start, start + len(local(self.tensor))), *everything(self.shape[1:])
