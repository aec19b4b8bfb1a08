"""The `Sharded` protocol, on FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, fully_shard

from rlnn_core.engine import BaseEngine
from rlnn_core.ranks import Ranks
from rlnn_core.runtime.contract import R, require_module
from rlnn_core.trees import map_leaves
from rlnn_torch.blocks import blocks_of
from rlnn_torch.runtime import TorchRuntime


class _Root(torch.nn.Module):
    """FSDP2 gathers the embedding and the head in its root's `forward`, which rlnn never calls."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], object]) -> object:
        # FSDP2 hooks its outputs, and a view may lose its hook.
        return map_leaves(lambda x: x.clone() if isinstance(x, torch.Tensor) else x, run())


class ShardedRuntime(TorchRuntime):
    def __init__(self, engine: BaseEngine, device: str, ranks: Ranks) -> None:
        super().__init__(engine, device, ranks)
        self.shards, self.row_ranks = ranks.size, ranks
        self._roots: dict[torch.nn.Module, _Root] = {}

    def adopt(self, module: torch.nn.Module, name: str) -> torch.nn.Module:
        require_module(module, torch.nn.Module, name, "torch.nn.Module")
        return module.eval()

    def shard(self, model: torch.nn.Module) -> None:
        _own_parameters(model)
        mesh = init_device_mesh(torch.device(self.device).type, (self.shards,))
        self._roots[model] = root = _Root(model)
        for unit in (*blocks_of(model), root):
            fully_shard(unit, mesh=mesh, reshard_after_forward=True)
        with torch.no_grad():
            root(lambda: None)  # The first module that runs becomes FSDP2's root.

    def through(self, model: torch.nn.Module, run: Callable[[], R]) -> R:
        outputs: R = self._roots[model](run)
        return outputs

    @contextmanager
    def gathered(self, model: torch.nn.Module) -> Iterator[None]:
        root = self._roots[model]
        units: list[Any] = [x for x in root.modules() if isinstance(x, FSDPModule)]
        for unit in units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            # A backward pass prefetches whatever ran before it, which must be alike on all ranks.
            with torch.no_grad():
                root(lambda: None)
            for unit in units:
                unit.set_reshard_after_forward(True, recurse=False)
                unit.reshard()


def _own_parameters(model: torch.nn.Module) -> None:
    """FSDP2 moves a parameter in place, and copies of a model share their frozen ones."""
    fresh = {p: torch.nn.Parameter(p.data, p.requires_grad) for p in model.parameters()}
    for layer in model.modules():
        for name, p in list(layer.named_parameters(recurse=False, remove_duplicate=False)):
            setattr(layer, name, fresh.get(p, p))
