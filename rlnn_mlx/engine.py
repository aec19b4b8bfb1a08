"""MLX's arrays, as the shared maths sees them."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar

import mlx.core as mx
import numpy as np

from rlnn_core.arrays import HostArray, Kind
from rlnn_core.config.language import LoRAConfig
from rlnn_core.engine import vocabulary_slices
from rlnn_core.engine.cpu_kernels.host_engine import HostKernelEngine
from rlnn_core.engine.registry import register_backend
from rlnn_core.errors import require_extra
from rlnn_core.language.protocols import LoadOptions, PlainModel, PretrainedModel
from rlnn_core.runtime.contract import Runtime
from rlnn_mlx import xp as mlx_xp
from rlnn_mlx.kernels.known_loss import scores_with_gradient
from rlnn_mlx.kernels.vocabulary import linear_scores

R = TypeVar("R")


class MlxEngine(HostKernelEngine):
    """MLX's memory is unified: an array has no device, and work runs on the default one."""

    name = "mlx"
    xp = mlx_xp

    def owns(self, value: object) -> bool:
        return isinstance(value, mx.array)

    def from_numpy(self, array: HostArray) -> mx.array:
        """float64 is kept on the CPU. MLX's GPUs lack it, so there it rounds to float32."""
        wide = array.dtype == np.float64 and _on_cpu()
        return mx.array(np.asarray(array, order="C"), dtype=mx.float64 if wide else None)

    def to_numpy(self, array: mx.array) -> HostArray:
        plain = array.astype(mx.float32) if array.dtype == mx.bfloat16 else array
        mx.eval(plain)
        return np.asarray(plain)

    def stop_gradient(self, array: mx.array) -> mx.array:
        return mx.stop_gradient(array)

    def value_and_grad(
        self, fn: Callable[[mx.array], tuple[mx.array, R]], x: mx.array
    ) -> tuple[tuple[mx.array, R], mx.array]:
        outputs, gradient = mx.value_and_grad(fn)(x)
        return outputs, gradient

    def compile(self, fn: Callable[..., R], *, generate_code: bool = True) -> Callable[..., R]:
        if generate_code:
            return mx.compile(fn)

        def traced(*arrays: mx.array) -> R:
            """Export traces as mx.compile does, without a C++ build for each fused kernel."""
            with TemporaryDirectory() as folder:
                try:
                    mx.export_function(f"{folder}/graph.mlxfn", fn, *arrays)
                except ValueError as error:
                    if "CustomTransforms" not in str(error):
                        raise
                    return mx.compile(fn)(*arrays)  # A custom gradient cannot be exported.
                graph: Any = mx.import_function(f"{folder}/graph.mlxfn")
                outputs: R = graph(*arrays)
                mx.eval(outputs)
            return outputs

        return traced

    def vmap(self, fn: Callable[..., R]) -> Callable[..., R]:
        return mx.vmap(fn)

    def runtime(self, device: str | None = None) -> Runtime:
        from rlnn_mlx.runtime import MlxRuntime

        return MlxRuntime(self, self.device_name(device))

    def language_model(self, folder: Path, options: LoadOptions, device: str) -> PretrainedModel:
        require_extra("mlx-llm", "mlx_lm")
        from rlnn_mlx.language.model import load

        return load(folder, options, device)

    def plain_language_model(self, model: object, lora: LoRAConfig) -> PlainModel | None:
        if "mlx_lm" not in sys.modules:
            return None
        from rlnn_mlx.language.model import wrap

        return wrap(model, lora)

    def devices(self) -> Sequence[str]:
        return ["gpu", "cpu"] if mx.is_available(mx.Device(mx.gpu)) else ["cpu"]

    @contextmanager
    def on_device(self, device: str | None) -> Iterator[None]:
        with super().on_device(device), mx.stream(getattr(mx, self.device_name(None))):
            yield

    def to_device(self, array: mx.array, device: str | mx.Device | mx.DeviceType) -> mx.array:
        if not isinstance(device, (mx.Device, mx.DeviceType)):
            self.device_name(device)
        return array

    def is_concrete(self, array: mx.array) -> bool:
        return _evaluates([array])

    def kind(self, array: mx.array) -> Kind:
        if mx.issubdtype(array.dtype, mx.floating):
            return "float"
        if mx.issubdtype(array.dtype, mx.integer):
            return "integer"
        return "bool" if array.dtype == mx.bool_ else "other"

    def arange(self, count: int, like: mx.array) -> mx.array:
        return mx.arange(count)

    def host_views(self, arrays: Sequence[mx.array]) -> Sequence[HostArray] | None:
        if not all(self.owns(array) and array.dtype != mx.bfloat16 for array in arrays):
            return None
        return [np.asarray(array) for array in arrays] if _on_cpu() and _evaluates(arrays) else None

    def adopt(self, array: HostArray, like: mx.array) -> mx.array:
        return mx.array(array, dtype=like.dtype if array.dtype.kind == "f" else None)

    def log_softmax(self, logits: mx.array) -> mx.array:
        """A long row's total is spread by `xp.broadcast_to`, which keeps its gradient accurate."""
        if logits.shape[-1] <= mlx_xp.MOST_PLAIN_COPIES:
            normalized: mx.array = super().log_softmax(logits)
            return normalized
        shifted = logits - mx.max(mx.stop_gradient(logits), axis=-1, keepdims=True)
        log_total = mx.log(mlx_xp.sum(mx.exp(shifted), axis=-1, keepdims=True))
        return shifted - mlx_xp.broadcast_to(log_total, logits.shape)

    def linear(self, x: mx.array, weight: mx.array, bias: mx.array) -> mx.array:
        return mx.addmm(bias, x, weight.T)

    def linear_scores(
        self, head: vocabulary_slices.Head, counted: mx.array | None, entropy: bool, frozen: bool
    ) -> tuple[mx.array, mx.array]:
        known = counted if counted is not None and self.is_concrete(counted) else None
        budget = vocabulary_slices.CPU_TILE if _on_cpu() else vocabulary_slices.ACCELERATOR_TILE
        return linear_scores(head, known, entropy, budget, frozen)

    def scores_with_gradient(
        self,
        head: vocabulary_slices.Head,
        counted: mx.array | None,
        objective: vocabulary_slices.Objective,
        entropy: bool,
        frozen: bool,
    ) -> Sequence[mx.array] | None:
        if not vocabulary_slices.may_widen_whole(head):
            return None
        known = counted if counted is not None and self.is_concrete(counted) else None
        return scores_with_gradient(head, known, objective, entropy, frozen)

    def conv2d(self, images: mx.array, weight: mx.array, bias: mx.array, stride: int) -> mx.array:
        return mx.conv2d(images, weight, stride) + bias


def _on_cpu() -> bool:
    return mx.default_device().type == mx.cpu


def _evaluates(arrays: Sequence[mx.array]) -> bool:
    """MLX has no test for a traced array, except that evaluating one raises."""
    try:
        mx.eval(*arrays)
    except ValueError as error:
        if "function transformations" not in str(error):
            raise
        return False
    return True


ENGINE = register_backend(MlxEngine())
