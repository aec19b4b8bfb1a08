"""The processes of torch.distributed."""

import atexit
import os
from typing import Any, TypeVar

import torch
from torch import distributed

from rlnn_core.ranks import ALONE, Ranks

T = TypeVar("T")


class TorchRanks(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        distributed.all_gather_object(values, value)
        return values


def joined(device: str) -> tuple[Ranks, str]:
    """The launcher's ranks, and this one's device: its own GPU, if `device` is a GPU."""
    if device.startswith("cuda") and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        if os.environ.get("WORLD_SIZE", "1") == "1":
            return ALONE, device
        distributed.init_process_group("nccl" if device.startswith("cuda") else "gloo")
        atexit.register(distributed.destroy_process_group)
    return TorchRanks(), device


def add_up(tensors: list[torch.Tensor]) -> None:
    """In place, over all ranks."""
    pending = [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]
    for work in pending:
        work.wait()
