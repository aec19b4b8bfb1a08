"""When a kernel may serve. Triton's are opt-in until the suite has passed with them on a GPU."""

import os
from importlib import import_module
from typing import Any

import torch

from rlnn_core.errors import require_extra

TRITON_WANTED = os.environ.get("RLNN_TRITON") == "1"
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch


def is_transformed() -> bool:
    """Whether anything records or rewrites operations, which a kernel would go behind."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._is_tracing()
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def triton_kernels(*tensors: torch.Tensor) -> Any:
    """Their module, if all of `tensors` are plain ones on a single device that runs Triton."""
    if not TRITON_WANTED or is_transformed():
        return None
    lead = tensors[0]
    if not (lead.is_cuda or (_INTERPRETED and lead.is_cpu)):
        return None
    if not all(type(x) is torch.Tensor and x.device == lead.device and x.numel() for x in tensors):
        return None
    require_extra("triton", "triton")
    return import_module("rlnn_torch.triton_kernels")
