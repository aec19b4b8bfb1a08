"""Training on torch.nn and torch.optim."""

import copy
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentValueError
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime import CLIP_EPS, Adam, Forward, require_module
from rlnn_core.trees import map_leaves
from rlnn_torch.engine import ENGINE, detached
from rlnn_torch.ranks import add_up, joined

_SMALL_LAYER = 2**15
_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}


class Network(torch.nn.Module):
    """One of rlnn's networks, as an ordinary module."""

    def __init__(self, definition: Forward, weights: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.definition = definition
        for name, weight in weights.items():
            self.register_parameter(name, torch.nn.Parameter(weight))

    def forward(self, *inputs: Any) -> Any:
        return self.definition(ENGINE, self._parameters, *inputs)

    def extra_repr(self) -> str:
        return repr(self.definition)


class TorchOptimizer:
    def __init__(self, modules: Sequence[torch.nn.Module], settings: Adam, ranks: Ranks) -> None:
        self._ranks = ranks
        self._modules = tuple(modules)
        self._max_norm = settings.max_grad_norm
        everything = torch.nn.ModuleList(modules).named_parameters()
        self._named = {name: p for name, p in everything if p.requires_grad}
        self._parameters = list(self._named.values())
        self._adam = torch.optim.AdamW(
            self._parameters,
            betas=(settings.beta1, settings.beta2),
            eps=settings.eps,
            weight_decay=settings.weight_decay,
            fused=True,
        )
        for p in self._parameters:
            zeros = {key: torch.zeros_like(p) for key in _MOMENTS.values()}
            self._adam.state[p] = {"step": torch.zeros((), device=p.device), **zeros}

    def parameters(self) -> list[torch.nn.Parameter]:
        return self._parameters

    def minimize(
        self,
        loss_fn: Callable[..., Loss[torch.Tensor]],
        learning_rate: torch.Tensor,
        *,
        max_grad_norm: torch.Tensor | None = None,
    ) -> tuple[Loss[torch.Tensor], torch.Tensor]:
        self._forget_gradients()
        loss = self.accumulate(loss_fn)
        limit = self._max_norm if max_grad_norm is None else max_grad_norm
        return loss, self._apply(learning_rate, limit)

    def accumulate(self, loss_fn: Callable[..., Loss[torch.Tensor]]) -> Loss[torch.Tensor]:
        with torch.enable_grad():
            loss = loss_fn(*self._modules)
            loss.value.backward(inputs=self._parameters)
        held: Loss[torch.Tensor] = detached(loss)
        return held

    def apply(self, learning_rate: torch.Tensor) -> torch.Tensor:
        return self._apply(learning_rate, self._max_norm)

    def moments(self) -> dict[str, HostArray]:
        state = self._adam.state
        return {
            "steps": np.array(state[self._parameters[0]]["step"].item(), np.int64),
            **{
                f"{name}.{moment}": ENGINE.to_numpy(state[p][key])
                for name, p in self._named.items()
                for moment, key in _MOMENTS.items()
            },
        }

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        for name, p in self._named.items():
            self._adam.state[p]["step"].fill_(int(moments["steps"]))
            for moment, key in _MOMENTS.items():
                self._adam.state[p][key].copy_(torch.tensor(moments[f"{name}.{moment}"]))

    def _apply(self, learning_rate: torch.Tensor, max_norm: torch.Tensor | float) -> torch.Tensor:
        for p in self._parameters:
            if p.grad is None:  # Unused, but it decays as on the other backends.
                p.grad = torch.zeros_like(p)
        gradients: Any = [p.grad for p in self._parameters]
        if self._ranks.size > 1:
            add_up(gradients)
        norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(torch._foreach_norm(gradients)))
        if isinstance(max_norm, torch.Tensor) or max_norm < math.inf:
            torch._foreach_mul_(gradients, torch.clamp(max_norm / (norm + CLIP_EPS), max=1.0))
        self._adam.param_groups[0]["lr"] = learning_rate
        self._adam.step()
        self._forget_gradients()
        return norm

    def _forget_gradients(self) -> None:
        for p in self._parameters:
            p.grad = None


class TorchRuntime:
    compiles = False

    def __init__(self, engine: BaseEngine, device: str, ranks: Ranks = ALONE) -> None:
        self.engine, self.device, self.ranks = engine, device, ranks

    def parallel(self) -> "TorchRuntime":
        ranks, device = joined(self.device)
        return TorchRuntime(self.engine, device, ranks)

    def split(self, arrays: Any) -> Any:
        return arrays

    def total(self, array: torch.Tensor) -> torch.Tensor:
        if self.ranks.size > 1:
            add_up([array := array.clone()])
        return array

    def asarray(self, array: HostArray) -> torch.Tensor:
        return torch.from_numpy(np.array(array, order="C")).to(self.device)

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
        return {name: np.array(self.engine.to_numpy(x)) for name, x in named.items()}

    def identities(self, module: torch.nn.Module) -> set[int]:
        return {id(p) for p in module.parameters() if p.requires_grad}

    def set_weights(self, module: torch.nn.Module, weights: Mapping[str, HostArray]) -> None:
        own = module.state_dict()
        for name, weight in weights.items():
            own[name].copy_(torch.tensor(weight))

    def blend(self, target: torch.nn.Module, source: torch.nn.Module, tau: Any) -> None:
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
        self, modules: Sequence[torch.nn.Module], settings: Adam, *, accumulates: bool = False
    ) -> TorchOptimizer:
        return TorchOptimizer(modules, settings, self.ranks)

    def stage(
        self, fn: Callable[..., Any], *holders: Any, compiled: bool = True, in_place: bool = False
    ) -> Callable[..., Any]:
        """A plain call: torch.compile takes longer to start than a small run takes to finish."""

        def native(leaf: Any) -> Any:
            return self.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

        sizes = [parameter.numel() for holder in holders for parameter in holder.parameters()]
        small = self.device == "cpu" and max(sizes, default=0) < _SMALL_LAYER

        def staged(*inputs: Any) -> Any:
            with torch.no_grad(), _one_thread() if small else nullcontext():
                return fn(*holders, *map_leaves(native, inputs))

        return staged


@contextmanager
def _one_thread() -> Iterator[None]:
    """Small layers gain nothing from threads, and on a busy machine run several times slower."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
