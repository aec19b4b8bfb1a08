"""The `Optimizer` protocol, on the fused kernel behind torch.optim.AdamW.

That class takes longer to gather a small network's state than to step it, and imports the compiler.
"""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import CLIP_EPS, Adam, rate_factor
from rlnn_torch.engine import ENGINE, detached
from rlnn_torch.kernels import adam
from rlnn_torch.ranks import add_up


class TorchOptimizer:
    def __init__(
        self,
        modules: Sequence[torch.nn.Module],
        settings: Adam,
        ranks: Ranks,
        rate_factors: Sequence[float] | None,
    ) -> None:
        self._ranks = ranks
        self._modules = tuple(modules)
        self._max_norm = settings.max_grad_norm
        everything = torch.nn.ModuleList(modules).named_parameters()
        self._named = {name: p for name, p in everything if p.requires_grad}
        self._parameters = list(self._named.values())
        self._settings = settings
        self._moments = {k: [p.new_zeros(p.shape) for p in self._parameters] for k in "mv"}
        self._steps = [torch.zeros((), device=p.device) for p in self._parameters]
        self._groups: dict[float, list[int]] = {}
        for index, name in enumerate(self._named):
            self._groups.setdefault(rate_factor(rate_factors, name), []).append(index)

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
        return detached(loss)

    def apply(self, learning_rate: torch.Tensor) -> torch.Tensor:
        return self._apply(learning_rate, self._max_norm)

    def moments(self) -> dict[str, HostArray]:
        return {
            "steps": np.array(self._steps[0].item(), np.int64),
            **{
                f"{name}.{moment}": ENGINE.to_numpy(tensors[index])
                for index, name in enumerate(self._named)
                for moment, tensors in self._moments.items()
            },
        }

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        for index, name in enumerate(self._named):
            self._steps[index].fill_(int(moments["steps"]))
            for moment, tensors in self._moments.items():
                tensors[index].copy_(torch.tensor(moments[f"{name}.{moment}"]))

    def _apply(self, learning_rate: torch.Tensor, max_norm: torch.Tensor | float) -> torch.Tensor:
        for p in self._parameters:
            if p.grad is None:  # Unused, but it decays as on the other backends.
                p.grad = torch.zeros_like(p)
        gradients = [p.grad.contiguous() for p in self._parameters]  # type: ignore[union-attr]
        if self._ranks.size > 1:
            add_up(gradients)
        norm = adam.global_norm(gradients)
        if isinstance(max_norm, torch.Tensor) or max_norm < math.inf:
            adam.scale_(gradients, torch.clamp(max_norm / (norm + CLIP_EPS), max=1.0))
        settings = self._settings
        with torch.no_grad():
            # The kernel reads memory in order, whatever the strides.
            dense: list[torch.Tensor] = [p.contiguous() for p in self._parameters]
            columns = [dense, gradients, *self._moments.values(), self._steps]
            adam.increment_(self._steps)
            for factor, own in self._groups.items():
                adam.adamw_(
                    *([x[i] for i in own] for x in columns),
                    lr=learning_rate if factor == 1 else learning_rate * factor,
                    beta1=settings.beta1,
                    beta2=settings.beta2,
                    weight_decay=settings.weight_decay,
                    eps=settings.eps,
                )
            for p, stepped in zip(self._parameters, dense, strict=True):
                if stepped is not p:
                    p.copy_(stepped)
        self._forget_gradients()
        return norm

    def _forget_gradients(self) -> None:
        for p in self._parameters:
            p.grad = None
