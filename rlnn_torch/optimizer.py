"""The `Optimizer` protocol, on the fused kernel behind torch.optim.AdamW.

That class takes longer to gather a small network's state than to step it, and imports the compiler.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property, partial
from itertools import compress

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import CLIP_EPS, Adam, rate_factor
from rlnn_core.runtime.large import Slot
from rlnn_torch.engine import ENGINE, detached
from rlnn_torch.kernels import adam
from rlnn_torch.ranks import add_up
from rlnn_torch.slots import TensorSlot, is_sharded, local, whole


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
        zeros = partial(torch.zeros_like, memory_format=torch.contiguous_format)
        self._moments = {k: list(map(zeros, self._parameters)) for k in "mv"}
        self._steps = [torch.zeros((), device=p.device) for p in self._parameters]
        self._groups: dict[float, list[int]] = {}
        for index, name in enumerate(self._named):
            self._groups.setdefault(rate_factor(rate_factors, name), []).append(index)

    # These are made on first use, since a pickle from release 0.1.0 lacks them.
    @cached_property
    def _has_shards(self) -> bool:
        return any(map(is_sharded, self._parameters))

    @cached_property
    def _own_moments(self) -> list[list[torch.Tensor]]:
        return [list(map(local, x)) for x in self._moments.values()]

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
            # FSDP2 differentiates gathered copies, which cannot be named here.
            loss.value.backward(inputs=None if self._has_shards else self._parameters)
        return detached(loss)

    def apply(self, learning_rate: torch.Tensor) -> torch.Tensor:
        return self._apply(learning_rate, self._max_norm)

    @property
    def steps(self) -> int:
        return int(self._steps[0].item())

    @steps.setter
    def steps(self, steps: int) -> None:
        for count in self._steps:
            count.fill_(steps)

    def slots(self) -> dict[str, Slot]:
        return {name: TensorSlot(x, self._ranks) for name, x in self._named_moments().items()}

    def moments(self) -> dict[str, HostArray]:
        arrays = {name: ENGINE.to_numpy(whole(x)) for name, x in self._named_moments().items()}
        return {"steps": np.array(self.steps, np.int64), **arrays}

    def set_moments(self, moments: Mapping[str, HostArray]) -> None:
        self.steps = int(moments["steps"])
        for name, slot in self.slots().items():
            slot.write(moments[name].__getitem__)

    def _named_moments(self) -> dict[str, torch.Tensor]:
        return {
            f"{name}.{moment}": tensors[index]
            for index, name in enumerate(self._named)
            for moment, tensors in self._moments.items()
        }

    def _summed_over_shards(self) -> tuple[list[torch.Tensor], torch.Tensor]:
        """This rank's part of each gradient, and the norm of them all."""
        gradients = [local(p.grad).contiguous() for p in self._parameters]
        are_sharded = list(map(is_sharded, self._parameters))
        parts = list(compress(gradients, are_sharded))
        adam.scale_(parts, parts[0].new_tensor(self._ranks.size))  # FSDP2 gives their mean.
        others = [x for x, sharded in zip(gradients, are_sharded, strict=True) if not sharded]
        add_up([square := adam.global_norm(parts) ** 2, *others])
        return gradients, (square + (adam.global_norm(others) ** 2 if others else 0)).sqrt()

    def _apply(self, learning_rate: torch.Tensor, max_norm: torch.Tensor | float) -> torch.Tensor:
        for p in self._parameters:
            if p.grad is None:  # Unused, but it decays as on the other backends.
                p.grad = torch.zeros_like(p)
        weights: Sequence[torch.Tensor] = self._parameters
        if self._has_shards:
            weights, (gradients, norm) = list(map(local, weights)), self._summed_over_shards()
        else:
            gradients = [p.grad.contiguous() for p in weights]  # type: ignore[union-attr]
            if self._ranks.size > 1:
                add_up(gradients)
            norm = adam.global_norm(gradients)
        if isinstance(max_norm, torch.Tensor) or max_norm < math.inf:
            adam.scale_(gradients, torch.clamp(max_norm / (norm + CLIP_EPS), max=1.0))
        settings = self._settings
        with torch.no_grad():
            # The kernel reads memory in order, whatever the strides.
            dense = [p.contiguous() for p in weights]
            columns = [dense, gradients, *self._own_moments, self._steps]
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
            for weight, stepped in zip(weights, dense, strict=True):
                if stepped is not weight:
                    weight.copy_(stepped)
        self._forget_gradients()
        return norm

    def _forget_gradients(self) -> None:
        for p in self._parameters:
            p.grad = None
