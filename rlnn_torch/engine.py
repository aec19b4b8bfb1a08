"""PyTorch's tensors, as the shared maths sees them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
import torch
from torch.nn import functional

from rlnn_core.arguments.value_checks import SWITCH
from rlnn_core.arrays import Array, HostArray, Kind
from rlnn_core.config.language import LoRAConfig
from rlnn_core.engine.cpu_kernels.host_engine import LEAST_FOR_TANH, HostKernelEngine
from rlnn_core.engine.registry import register_backend
from rlnn_core.engine.vocabulary_slices import Head, Objective
from rlnn_core.errors import BackendError, require_extra
from rlnn_core.language.protocols import LoadOptions, PlainModel, PretrainedModel
from rlnn_core.runtime.contract import Runtime
from rlnn_core.trees import map_leaves
from rlnn_torch import xp as torch_xp
from rlnn_torch.kernels import known_loss, products
from rlnn_torch.kernels.activations import KnownTanh
from rlnn_torch.kernels.availability import (
    INTERPRETED,
    has_memory,
    in_forward_mode,
    is_transformed,
    triton_kernels,
)
from rlnn_torch.kernels.cpu import gae_by_address
from rlnn_torch.kernels.operators import register_scan_operator
from rlnn_torch.kernels.vocabulary import linear_scores

if TYPE_CHECKING:
    from rlnn_core.control.deployment import Deployment

_view = torch.Tensor.numpy
_FEW_THREADS = 4
"""With more, Torch's own tanh is as quick as the kernel, which uses one."""

R = TypeVar("R")


class TorchEngine(HostKernelEngine):
    name = "torch"
    xp = torch_xp

    def owns(self, value: object) -> bool:
        return isinstance(value, torch.Tensor)

    def from_numpy(self, array: HostArray) -> torch.Tensor:
        return torch.asarray(
            np.array(array, order="C"), device=self.chosen_device or torch.get_default_device()
        )

    def to_numpy(self, array: torch.Tensor) -> HostArray:
        plain = array.float() if array.dtype == torch.bfloat16 else array
        return plain.numpy(force=True)

    def stop_gradient(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach()

    def value_and_grad(
        self, fn: Callable[[torch.Tensor], tuple[torch.Tensor, R]], x: torch.Tensor
    ) -> tuple[tuple[torch.Tensor, R], torch.Tensor]:
        if not _autograd_serves(x):
            # torch.func's wrapped tensors hide their values, so checks need a plain pass first.
            if SWITCH.on and self.is_concrete(x):
                fn(x)
            gradient, (value, rest) = torch.func.grad_and_value(fn, has_aux=True)(x)
            return (value, rest), gradient
        with torch.enable_grad():
            leaf = x.detach().requires_grad_()
            value, rest = fn(leaf)
            gradient = torch.zeros_like(x)
            if value.requires_grad:
                (gradient,) = torch.autograd.grad(value, leaf, materialize_grads=True)
        return detached((value, rest)), gradient

    def compile(self, fn: Callable[..., R], *, generate_code: bool = True) -> Callable[..., R]:
        # Dynamo counts recompilations by code object, so each graph gets one of its own.
        def whole(*arrays: torch.Tensor) -> R:
            return fn(*arrays)

        whole.__code__ = whole.__code__.replace()
        backend = "inductor" if generate_code else "aot_eager"
        return torch.compile(whole, fullgraph=True, dynamic=False, backend=backend)

    def vmap(self, fn: Callable[..., R]) -> Callable[..., R]:
        return torch.vmap(fn)

    def tune_for_tiny_arrays(self) -> None:
        torch.set_num_threads(1)

    def runtime(self, device: str | None = None) -> Runtime:
        from rlnn_torch.runtime import TorchRuntime

        return TorchRuntime(self, self.device_name(device))

    def version(self) -> str:
        return str(torch.__version__)

    def language_model(self, folder: Path, options: LoadOptions, device: str) -> PretrainedModel:
        require_extra("torch-llm", "transformers", "peft")
        from rlnn_torch.language.model import load

        return load(folder, options, device)

    def plain_language_model(self, model: object, lora: LoRAConfig) -> PlainModel | None:
        if "transformers" not in sys.modules:
            return None
        from rlnn_torch.language.model import wrap

        return wrap(model, lora)

    def export_policy(self, policy: "Deployment", path: Path) -> None:
        from rlnn_torch.export import export_policy

        export_policy(policy, path)

    def devices(self) -> Sequence[str]:
        cuda = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
        return [*cuda, *(["mps"] if torch.backends.mps.is_available() else []), "cpu"]

    @contextmanager
    def on_device(self, device: str | None) -> Iterator[None]:
        exact = torch.backends.cudnn.flags(enabled=True, allow_tf32=False)
        with super().on_device(device), exact if torch.cuda.is_available() else nullcontext():
            yield

    def to_device(self, array: torch.Tensor, device: str | int | torch.device) -> torch.Tensor:
        try:
            return array.to(torch.device(device))
        except (RuntimeError, AssertionError, TypeError, ImportError) as error:
            raise BackendError(
                f"device {device!r} is not present for torch; "
                f"choose from {', '.join(self.devices())}"
            ) from error

    def beside(self, array: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return array.to(like.device)

    def zero(self, like: torch.Tensor) -> torch.Tensor:
        return torch.zeros((), dtype=like.dtype, device=like.device)

    def is_concrete(self, array: torch.Tensor) -> bool:
        return (
            not torch.compiler.is_compiling() and has_memory(array.detach()) and not array.is_meta
        )

    def is_constant(self, array: torch.Tensor) -> bool:
        return not (is_transformed() or array.requires_grad or in_forward_mode())

    def kind(self, array: torch.Tensor) -> Kind:
        if array.dtype.is_floating_point:
            return "float"
        if array.dtype.is_complex:
            return "other"
        return "bool" if array.dtype == torch.bool else "integer"

    def host_views(self, arrays: Sequence[torch.Tensor]) -> Sequence[HostArray] | None:
        if is_transformed() or not arrays[0].is_cpu:
            return None
        try:
            return [_view(array.detach() if array.requires_grad else array) for array in arrays]
        except (RuntimeError, TypeError, AttributeError):
            # Wrapped by torch.func, fake, bfloat16, on another device, or no tensor at all.
            return None

    def reverse_scan(self, x: torch.Tensor, decay: torch.Tensor) -> torch.Tensor:
        if triton := triton_kernels(x, decay):
            return triton.reverse_scan(x, decay.to(x.dtype))
        scanned: torch.Tensor = super().reverse_scan(x, decay)
        return scanned

    def scan_without_kernel(self, x: torch.Tensor, decay: torch.Tensor) -> Array:
        if torch.compiler.is_compiling():
            return torch.ops.rlnn.reverse_scan(x, decay)
        return super().scan_without_kernel(x, decay)

    def fused(
        self, name: str, arrays: Sequence[torch.Tensor], settings: Sequence[Any]
    ) -> Sequence[torch.Tensor] | None:
        if is_transformed():
            return None
        if name == "gae":
            gamma, lam, axis = settings
            if arrays[0].is_cuda or INTERPRETED:
                if (triton := triton_kernels(*arrays)) and _are_steps(arrays, axis):
                    return None if SWITCH.on else triton.gae(arrays, gamma, lam, axis)
            elif axis == -1 and (outputs := gae_by_address(arrays, gamma, lam)):
                return outputs
        return super().fused(name, arrays, settings)

    def adopt(self, array: HostArray, like: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(array)

    def log_softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.log_softmax(logits, dim=-1)

    def softmax(self, logits: torch.Tensor) -> torch.Tensor:
        return torch.softmax(logits, dim=-1)

    def linear(self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return products.linear(x, weight, bias)

    def linear_scores(
        self, head: Head, counted: torch.Tensor | None, entropy: bool, frozen: bool
    ) -> tuple[torch.Tensor, torch.Tensor]:
        eager = all(self.is_concrete(x) for x in (*head[:5], counted) if x is not None)
        return linear_scores(head, counted, entropy, eager=eager)

    def scores_with_gradient(
        self,
        head: Head,
        counted: torch.Tensor | None,
        objective: Objective,
        entropy: bool,
        frozen: bool,
    ) -> Sequence[torch.Tensor] | None:
        if is_transformed() or in_forward_mode() or not known_loss.serves(head):
            return None
        learns = torch.is_grad_enabled() and any(x.requires_grad for x in head[:3] if x is not None)
        return (
            known_loss.scores_with_gradient(head, counted, objective, entropy) if learns else None
        )

    def relu(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(x)

    def tanh(self, x: torch.Tensor) -> torch.Tensor:
        is_plain = type(x) is torch.Tensor and not (is_transformed() or in_forward_mode())
        repays = (
            is_plain and x.numel() >= LEAST_FOR_TANH and torch.get_num_threads() <= _FEW_THREADS
        )
        if not (repays and (found := self.fused("tanh", (x,), ()))):
            return torch.tanh(x)
        return KnownTanh.apply(x, found) if x.requires_grad else found[0]  # type: ignore[no-untyped-call]

    def linear_relu(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor
    ) -> torch.Tensor:
        return products.linear(x, weight, bias).relu_()

    def conv2d(
        self, images: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, stride: int
    ) -> torch.Tensor:
        maps = functional.conv2d(images.movedim(3, 1), weight.movedim(3, 1), bias, stride)
        return maps.movedim(1, 3)


def _are_steps(arrays: Sequence[torch.Tensor], axis: int) -> bool:
    alike = -arrays[0].ndim <= axis < arrays[0].ndim and all(
        x.shape == arrays[0].shape for x in arrays
    )
    real = all(x.dtype == torch.float32 for x in arrays[:3])
    return alike and real and not any(x.is_complex() for x in arrays[3:])


def _autograd_serves(x: torch.Tensor) -> bool:
    """False under the compiler, inference mode or a torch.func transform."""
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    try:
        x.detach().requires_grad_()
    except RuntimeError:
        return False
    return True


def detached(tree: R) -> R:
    constant: R = map_leaves(lambda x: x.detach() if isinstance(x, torch.Tensor) else x, tree)
    return constant


def _settle_mkl() -> None:
    """MKL picks a function's kernel on first use. Threads that race there can lose four digits."""
    for dtype in (torch.float32, torch.float64):
        one = torch.ones(1, dtype=dtype, device="cpu")
        for function in (torch.exp, torch.log, torch.sqrt, torch.tanh, torch.sin, torch.cos):
            function(one)


_settle_mkl()
ENGINE = register_backend(TorchEngine())
register_scan_operator(ENGINE)
