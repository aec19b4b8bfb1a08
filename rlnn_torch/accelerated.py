"""When the Triton kernels serve. They are opt-in until the suite has passed with them on a GPU."""

import os
from importlib import import_module
from typing import Any

import torch

from rlnn_core.errors import require_extra

TRITON_WANTED = os.environ.get("RLNN_TRITON") == "1"
_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"


def triton_kernels(*tensors: torch.Tensor) -> Any:
    """Their module, if all of `tensors` are plain ones on a single device that runs Triton."""
    if not TRITON_WANTED or torch.compiler.is_compiling():
        return None
    lead = tensors[0]
    if not (lead.is_cuda or (_INTERPRETED and lead.is_cpu)):
        return None
    try:
        if not all(
            type(x) is torch.Tensor and x.device == lead.device and x.data_ptr() for x in tensors
        ):
            return None
    except RuntimeError:  # Wrapped by torch.func.
        return None
    require_extra("triton", "triton")
    return import_module("rlnn_torch.triton_kernels")
