"""When a kernel may serve."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from typing import Protocol, TypeAlias

import torch
from torch.autograd import forward_ad

from rlnn_core.engine.vocabulary_slices import Head, Scores
from rlnn_core.errors import require_extra

_OLDEST_TRITON = 3, 4
_TRITON_WANTED = os.environ.get("RLNN_TRITON") == "1"  # Until the whole suite passes on a GPU.
INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
try:
    _PRE_DISPATCH: "torch._C.DispatchKey | None" = torch._C.DispatchKey.PreDispatch
except AttributeError:
    _PRE_DISPATCH = None


Pulls: TypeAlias = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]
"""The gradients that arrive for the three `Scores`. The entropy's is None if it is not wanted."""
Gradients: TypeAlias = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""For a `Head`'s states, weight and bias."""
ScoredBlock: TypeAlias = tuple[
    torch.Tensor,
    torch.Tensor,
    Callable[[torch.Tensor, torch.Tensor | None, torch.Tensor | None], torch.Tensor],
]
"""Log-probs and entropies, and a function of the slopes of the log-probs. That adds to the sums
that it is given for the weight and the bias, and returns the states' gradient."""


class TritonKernels(Protocol):
    """The package `gpu`, which can be imported only where Triton is installed."""

    def reverse_scan(self, x: torch.Tensor, decay: torch.Tensor) -> torch.Tensor: ...

    def gae(
        self, arrays: Sequence[torch.Tensor], gamma: float, lam: float, axis: int
    ) -> tuple[torch.Tensor, torch.Tensor]: ...

    def scores(self, head: Head) -> Scores: ...

    def scored_block(self, head: Head) -> ScoredBlock: ...

    def gradients(
        self, head: Head, known: Scores, pulls: Pulls, wants_weight: bool
    ) -> Gradients: ...


def is_transformed() -> bool:
    """Whether anything may record or rewrite operations, which a kernel would go behind.

    Torch tells only through private functions. Without one of them the answer is always yes, and
    plain Torch operations do all the work.
    """
    if torch.compiler.is_compiling() or _PRE_DISPATCH is None:
        return True
    try:
        probes = torch._C
        return bool(
            probes._is_tracing()
            or probes._are_functorch_transforms_active()
            or probes._len_torch_dispatch_stack()
            or probes._dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
        )
    except (AttributeError, TypeError):
        return True


def in_forward_mode() -> bool:
    """Whether tensors may carry tangents: always, if Torch's private count of levels is gone."""
    return getattr(forward_ad, "_current_level", 0) >= 0


def has_memory(tensor: torch.Tensor) -> bool:
    """False if a transform has wrapped it."""
    try:
        tensor.data_ptr()
    except RuntimeError:
        return False
    return True


def triton_kernels(*tensors: torch.Tensor) -> TritonKernels | None:
    """Their module, if all of `tensors` are plain ones on a single device that runs Triton."""
    if not _TRITON_WANTED or is_transformed():
        return None
    lead = tensors[0]
    if not (lead.is_cuda or (INTERPRETED and lead.is_cpu)):
        return None
    device = lead.device
    for x in tensors:
        if type(x) is not torch.Tensor or x.device != device or not x.numel() or x.is_neg():
            return None
    return _working_kernels(device)


@cache
def _working_kernels(device: torch.device) -> TritonKernels | None:
    """Triton comes with Torch, even where it lacks a C compiler, a cache or a GPU that it knows."""
    require_extra("triton", "triton")
    try:
        if tuple(map(int, import_module("triton").__version__.split(".")[:2])) < _OLDEST_TRITON:
            return None
        kernels: TritonKernels = import_module("rlnn_torch.kernels.gpu")
        kernels.reverse_scan(*torch.ones(2, 4, dtype=torch.float32, device=device))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        warnings.warn(
            f"Triton cannot run on {device}, so rlnn uses slower Torch operations; "
            f"RLNN_TRITON=0 chooses those without this warning. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return None
    return kernels
