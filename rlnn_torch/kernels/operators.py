"""The scan as one operator for torch.compile.

Traced, its doubling loop would need a new graph for each length, and could not use the kernel.
"""

from collections.abc import Sequence
from typing import Protocol

import torch

from rlnn_core.engine import BaseEngine

_NAME = "rlnn::reverse_scan"


class _VmapInfo(Protocol):
    batch_size: int


def register_scan_operator(engine: BaseEngine) -> None:
    def run(x: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
        scanned: torch.Tensor = engine.reverse_scan(x, decay)
        return (scanned.clone() if scanned is x else scanned).contiguous()

    def batched(
        info: _VmapInfo, axes: Sequence[int | None], *tensors: torch.Tensor
    ) -> tuple[torch.Tensor, int]:
        stacked = [
            x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
            for x, axis in zip(tensors, axes, strict=True)
        ]
        return torch.ops.rlnn.reverse_scan(*stacked), 0

    if hasattr(torch.ops.rlnn, "reverse_scan"):  # The package was reloaded.
        return
    torch.library.define(_NAME, "(Tensor x, Tensor decay) -> Tensor")
    torch.library.impl(_NAME, "default", run)
    torch.library.register_fake(_NAME, lambda x, decay: x.new_empty(x.shape))
    torch.library.register_vmap(_NAME, batched)
