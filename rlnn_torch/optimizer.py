"""The `Optimizer` protocol, on torch.optim."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime import CLIP_EPS, Adam, rate_factor
from rlnn_torch.engine import ENGINE, detached
from rlnn_torch.ranks import add_up

_MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq"}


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
        groups: dict[float, list[torch.nn.Parameter]] = {}
        for name, p in self._named.items():
            groups.setdefault(rate_factor(rate_factors, name), []).append(p)
        self._adam = torch.optim.AdamW(
            [{"params": own, "factor": factor} for factor, own in groups.items()],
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
        for group in self._adam.param_groups:
            group["lr"] = learning_rate if group["factor"] == 1 else learning_rate * group["factor"]
        self._adam.step()
        self._forget_gradients()
        return norm

    def _forget_gradients(self) -> None:
        for p in self._parameters:
            p.grad = None
