"""Large float32 products on a CPU, through oneDNN.

Torch sends them to MKL, which for a few rows spends most of its time arranging the weight. On AMD's
processors MKL also leaves AVX-512 unused, and then takes twice as long for any number of rows.
"""

import platform
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from rlnn_torch.kernels.availability import has_memory, in_forward_mode, is_transformed

_LEAST_WEIGHT, _LEAST_WORK = 2**16, 2**22
"""In numbers, and in multiplications. Below them, the call costs more than it saves."""
_NARROWEST, _FEW_ROWS = 32, 256
_HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def serves(x: torch.Tensor, weight: torch.Tensor) -> bool:
    """Whether oneDNN can, and should, take x · weightᵀ."""
    if is_transformed():  # First, or a trace would keep the tests of sizes as its limits.
        return False
    outputs, inputs = weight.shape
    if min(outputs, inputs) < _NARROWEST or x.shape[-1] != inputs or not x.numel():
        return False
    has_few_rows = outputs * inputs > _LEAST_WEIGHT and x.numel() <= _FEW_ROWS * inputs
    if not (has_few_rows or (_HAS_AVX512 and outputs * x.numel() >= _LEAST_WORK)):
        return False
    return (
        not (in_forward_mode() or torch.is_autocast_enabled("cpu"))
        and _is_plain(x)
        and _is_plain(weight)
        and bool(torch.backends.mkldnn.enabled)
        and _works()
    )


def product(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    """x · weightᵀ. It is by plain operations if they are being recorded."""
    is_recorded = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return multiplied(x, weight) if not is_recorded and serves(x, weight) else x @ weight.T


def linear(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> torch.Tensor:
    if weight.ndim != 2 or not serves(x, weight) or not (bias is None or _is_plain(bias)):
        return functional.linear(x, weight, bias)
    if not torch.is_grad_enabled():
        return multiplied(x, weight, bias)
    # Flat, since a view that is made inside a custom function cannot be changed in place.
    outputs: torch.Tensor = _Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias)  # type: ignore[no-untyped-call]
    return outputs if x.ndim == 2 else outputs.view(*x.shape[:-1], len(weight))


def packed(weight: torch.Tensor, rows: int) -> torch.Tensor:
    """A copy in the layout that oneDNN reads quickest, for `multiplied`."""
    arranged: torch.Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), rows)
    return arranged


def multiplied(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None = None
) -> torch.Tensor:
    if not (weight.is_mkldnn or weight.is_contiguous() or weight.T.is_contiguous()):
        weight = weight.contiguous()  # Other strides get a kernel that is 1,000 times slower.
    bias = None if bias is None else bias.contiguous()
    outputs: torch.Tensor = torch.ops.mkldnn._linear_pointwise.default(
        x, weight, bias, "none", [], ""
    )
    return outputs


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
    ) -> torch.Tensor:
        wants = ctx.needs_input_grad
        ctx.save_for_backward(x if wants[1] else None, weight if wants[0] else None)
        return multiplied(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, pull: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return (
            None if weight is None else product(pull, weight.T),
            None if x is None else product(pull.T, x.T),
            pull.sum(0) if ctx.needs_input_grad[2] else None,
        )


def _is_plain(x: torch.Tensor) -> bool:
    is_dense = type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout is torch.strided
    return is_dense and x.dtype is torch.float32 and x.is_cpu and has_memory(x) and not x.is_neg()


@cache
def _works() -> bool:
    """These operators are private to Torch's compiler, so one that has changed is not used."""
    if platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    x = torch.arange(6, dtype=torch.float32, device="cpu").reshape(2, 3)
    try:
        with torch.no_grad():
            found = multiplied(x, x), multiplied(x, packed(x, 2))
    except (AttributeError, RuntimeError, TypeError):
        return False
    return all(torch.equal(each, x @ x.T) for each in found)
