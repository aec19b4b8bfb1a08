"""The steps of AdamW, on Torch's private kernels for lists of tensors.

If a Torch lacks one of those kernels, or takes other arguments, a plain loop does the same sums.
Both faults are raised before any tensor is written.
"""

import math

import torch

_KERNEL_HAS_CHANGED = (AttributeError, TypeError)


def global_norm(tensors: list[torch.Tensor]) -> torch.Tensor:
    try:
        norms = torch._foreach_norm(tensors)
    except _KERNEL_HAS_CHANGED:
        norms = tuple(map(torch.linalg.vector_norm, tensors))
    norm: torch.Tensor = torch.linalg.vector_norm(torch.stack(norms))
    return norm


def scale_(tensors: list[torch.Tensor], factor: torch.Tensor) -> None:
    try:
        torch._foreach_mul_(tensors, factor)
    except _KERNEL_HAS_CHANGED:
        for tensor in tensors:
            tensor.mul_(factor)


def increment_(steps: list[torch.Tensor]) -> None:
    try:
        torch._foreach_add_(steps, 1)
    except _KERNEL_HAS_CHANGED:
        for step in steps:
            step.add_(1)


def adamw_(
    weights: list[torch.Tensor],
    gradients: list[torch.Tensor],
    first: list[torch.Tensor],
    second: list[torch.Tensor],
    steps: list[torch.Tensor],
    *,
    lr: torch.Tensor,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
) -> None:
    """Updates `weights` and their `first` and `second` moments. `steps` already count this one."""
    try:
        torch._fused_adamw_(
            weights,
            gradients,
            first,
            second,
            [],
            steps,
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=weight_decay,
            eps=eps,
            amsgrad=False,
            maximize=False,
        )
    except _KERNEL_HAS_CHANGED:
        rate = float(lr)
        for weight, gradient, m, v, step in zip(
            weights, gradients, first, second, steps, strict=True
        ):
            t = float(step)
            m.lerp_(gradient, 1 - beta1)
            v.mul_(beta2).addcmul_(gradient, gradient, value=1 - beta2)
            root = v.sqrt() / math.sqrt(1 - beta2**t) + eps
            weight.mul_(1 - rate * weight_decay).addcdiv_(m, root, value=-rate / (1 - beta1**t))
