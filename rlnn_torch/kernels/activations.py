"""A derivative for the CPU's tanh kernel."""

from typing import Any

import torch


class KnownTanh(torch.autograd.Function):
    """`outputs` holds tanh(x). It is in a list, since autograd would take it for an input."""

    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, outputs: list[torch.Tensor]) -> torch.Tensor:
        ctx.save_for_backward(outputs[0])
        return outputs[0]

    @staticmethod
    def backward(ctx: Any, pull: torch.Tensor) -> tuple[torch.Tensor, None]:
        return torch.ops.aten.tanh_backward.default(pull, *ctx.saved_tensors), None
