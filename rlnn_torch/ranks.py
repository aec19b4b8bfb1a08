"""The processes of torch.distributed."""

import atexit
import os
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
from torch import distributed

from rlnn_core.ranks import ALONE, Ranks, lost_rank, rank_timeout

T = TypeVar("T")


class TorchRanks(Ranks):
    def __init__(self) -> None:
        self.rank, self.size = distributed.get_rank(), distributed.get_world_size()
        self._group = _host_group(distributed.group.WORLD)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [None] * self.size
        try:
            distributed.all_gather_object(values, value, self._group)
        except RuntimeError as error:
            raise lost_rank(error) from error
        return values


@cache
def _host_group(world: Any) -> Any:
    """Objects go through the host. NCCL would stage them on the GPU, and spin while it waits."""
    if distributed.get_backend(world) == "gloo":
        return None
    return distributed.new_group(backend="gloo", timeout=timedelta(seconds=rank_timeout()))


def joined(device: str) -> tuple[Ranks, str]:
    """The launcher's ranks, and this one's device: its own GPU, if `device` is a GPU."""
    if device.startswith("cuda") and "LOCAL_RANK" in os.environ:
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    if not distributed.is_initialized():
        if os.environ.get("WORLD_SIZE", "1") == "1":
            return ALONE, device
        backend = "nccl" if device.startswith("cuda") else "gloo"
        distributed.init_process_group(backend, timeout=timedelta(seconds=rank_timeout()))
        atexit.register(distributed.destroy_process_group)
    # No backend of torch.distributed can reach an array on a Mac's GPU.
    return TorchRanks(), "cpu" if device.startswith("mps") else device


def add_up(tensors: list[torch.Tensor]) -> None:
    """In place, over all ranks."""
    try:
        pending = [distributed.all_reduce(tensor, async_op=True) for tensor in tensors]
        for work in pending:
            work.wait()
    except RuntimeError as error:
        raise lost_rank(error) from error


def broadcast(module: torch.nn.Module, device: str) -> None:
    for tensor in module.state_dict().values():
        sent = tensor.to(device).contiguous()
        distributed.broadcast(sent, 0)
        if sent is not tensor:
            tensor.copy_(sent)
