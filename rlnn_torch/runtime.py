"""The `Runtime` protocol, on torch.nn."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentValueError
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.runtime.contract import Adam, Forward, R, require_module
from rlnn_core.runtime.large import Slot
from rlnn_core.trees import map_leaves
from rlnn_torch.engine import ENGINE
from rlnn_torch.layer import Layer
from rlnn_torch.optimizer import TorchOptimizer
from rlnn_torch.ranks import add_up, broadcast, joined
from rlnn_torch.slots import TensorSlot, whole

_SMALL_LAYER, _SMALL_PRODUCT = 2**15, 2**22
"""In weights, and in multiplications."""


class Network(torch.nn.Module):
    """One of rlnn's networks, as an ordinary module."""

    def __init__(self, definition: Forward, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.definition = definition
        for name, weight in weights.items():
            self.register_parameter(name, torch.nn.Parameter(weight))

    def forward(self, *inputs: object) -> Any:
        # Torch's private table is far quicker to read than its public walk.
        weights = getattr(self, "_parameters", None)
        if weights is None:
            weights = dict(self.named_parameters(recurse=False, remove_duplicate=False))
        return self.definition(ENGINE, weights, *inputs)

    def extra_repr(self) -> str:
        return repr(self.definition)


class TorchRuntime:
    compiles = False
    layer_type: type = Layer

    def __init__(self, engine: BaseEngine, device: str, ranks: Ranks = ALONE) -> None:
        self.engine, self.device, self.ranks = engine, device, ranks
        self._queues = device.startswith("cuda")  # A blocking copy would wait for all its work.

    def parallel(self) -> "TorchRuntime":
        ranks, device = joined(self.device)
        return TorchRuntime(self.engine, device, ranks)

    def sharded(self) -> "TorchRuntime":
        from rlnn_torch.sharding import ShardedRuntime  # FSDP2 is slow to import.

        ranks, device = joined(self.device)
        return (ShardedRuntime if ranks.size > 1 else TorchRuntime)(self.engine, device, ranks)

    def broadcast(self, module: torch.nn.Module) -> None:
        broadcast(module, self.device)

    def capacity(self) -> int | None:
        if not self.device.startswith("cuda"):
            return None
        return int(torch.cuda.get_device_properties(self.device).total_memory)

    def split(self, arrays: R) -> R:
        return arrays

    def total(self, array: torch.Tensor) -> torch.Tensor:
        if self.ranks.size > 1:
            add_up([array := array.clone()])
        return array

    def asarray(self, array: HostArray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(
            self.device, non_blocking=self._queues
        )

    def module(self, forward: Forward, weights: Mapping[str, HostArray]) -> Network:
        return Network(forward, {name: self.asarray(weight) for name, weight in weights.items()})

    def adopt(self, module: torch.nn.Module, name: str) -> torch.nn.Module:
        require_module(module, torch.nn.Module, name, "torch.nn.Module")
        if any(map(torch.nn.parameter.is_lazy, module.parameters())):
            raise ArgumentValueError(
                f"{name} has lazy layers; call it once on an observation first"
            )
        return module.to(self.device).eval()

    def clone(self, module: torch.nn.Module, *, trains: bool = False) -> torch.nn.Module:
        frozen = {id(p): p for p in module.parameters() if not p.requires_grad}
        twin = copy.deepcopy(module, frozen)
        return twin if trains else twin.requires_grad_(False)

    def weights(self, module: torch.nn.Module, *, trained: bool = False) -> dict[str, HostArray]:
        learning = {name: p for name, p in module.named_parameters() if p.requires_grad}
        named = learning if trained else module.state_dict()
        return {name: np.array(self.engine.to_numpy(whole(x))) for name, x in named.items()}

    def slots(self, module: torch.nn.Module) -> dict[str, Slot]:
        named = module.named_parameters()
        return {name: TensorSlot(p, self.ranks) for name, p in named if p.requires_grad}

    def identities(self, module: torch.nn.Module) -> set[int]:
        return {id(p) for p in module.parameters() if p.requires_grad}

    def set_weights(self, module: torch.nn.Module, weights: Mapping[str, HostArray]) -> None:
        own = module.state_dict()
        for name, weight in weights.items():
            TensorSlot(own[name], self.ranks).write(np.asarray(weight).__getitem__)

    def blend(self, target: torch.nn.Module, source: torch.nn.Module, tau: torch.Tensor) -> None:
        with torch.no_grad():
            for old, new in zip(target.parameters(), source.parameters(), strict=True):
                if new.requires_grad:
                    old.lerp_(new, tau)
                elif old is not new:
                    old.copy_(new)
            for held, current in zip(target.buffers(), source.buffers(), strict=True):
                held.copy_(current)

    def advice(self) -> None:
        return None

    def optimizer(
        self,
        modules: Sequence[torch.nn.Module],
        settings: Adam,
        *,
        accumulates: bool = False,
        rate_factors: Sequence[float] | None = None,
    ) -> TorchOptimizer:
        return TorchOptimizer(modules, settings, self.ranks, rate_factors)

    def stage(
        self, fn: Callable[..., R], *holders: Any, compiled: bool = True, in_place: bool = False
    ) -> Callable[..., R]:
        """A plain call: torch.compile takes longer to start than a small run takes to finish."""

        def native(leaf: object) -> object:
            return self.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

        sizes = [parameter.numel() for holder in holders for parameter in holder.parameters()]
        largest = max(sizes, default=0)
        small = self.device == "cpu" and largest < _SMALL_LAYER

        def staged(*inputs: object) -> R:
            is_light = small and largest * _fewest_rows(inputs) < _SMALL_PRODUCT
            with torch.no_grad(), _one_thread() if is_light else nullcontext():
                return fn(*holders, *map_leaves(native, inputs))

        return staged


def _fewest_rows(inputs: Sequence[Any]) -> int:
    """Among the arrays and the records of arrays that a staged function is given."""
    firsts = (x[0] if isinstance(x, tuple) and x else x for x in inputs)
    return min((x.shape[0] for x in firsts if getattr(x, "shape", ())), default=0)


@contextmanager
def _one_thread() -> Iterator[None]:
    """Small layers gain nothing from threads, and on a busy machine run several times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
