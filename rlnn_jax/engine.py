"""JAX's arrays, as the shared maths sees them."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from rlnn_core.arguments.value_checks import SWITCH
from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine.cpu_kernels.host_engine import HostKernelEngine
from rlnn_core.engine.registry import register_backend
from rlnn_core.engine.vocabulary_slices import Head
from rlnn_core.errors import ArgumentValueError, require_extra
from rlnn_core.language.protocols import LoadOptions, PretrainedModel
from rlnn_core.memory_limit import share_gpus
from rlnn_core.runtime.contract import Runtime
from rlnn_jax import xp as jax_xp
from rlnn_jax.kernels.custom_call import traced_gae
from rlnn_jax.kernels.scans import native_reverse_scan
from rlnn_jax.kernels.vocabulary import linear_scores
from rlnn_jax.ranks import join_processes

_QUICK_FLAGS = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"

R = TypeVar("R")


class JaxEngine(HostKernelEngine):
    name = "jax"
    xp = jax_xp
    compiles_each_operation = True

    def owns(self, value: object) -> bool:
        return isinstance(value, jax.Array)

    def from_numpy(self, array: HostArray) -> jax.Array:
        """Without JAX's x64 mode, float64 rounds to float32, and a wide integer is refused."""
        narrowed = np.array(array, jax.dtypes.canonicalize_dtype(array.dtype))
        if array.dtype.kind in "iu" and not np.array_equal(narrowed, array):
            raise ArgumentValueError(
                f"data holds {array[narrowed != array].flat[0]}, which JAX's {narrowed.dtype} "
                "cannot; renumber it, or turn on jax_enable_x64"
            )
        placed: jax.Array = jax.device_put(narrowed)
        return placed

    def to_numpy(self, array: jax.Array) -> HostArray:
        if not getattr(array, "is_fully_addressable", True) and not array.is_fully_replicated:
            array = multihost_utils.process_allgather(array, tiled=True)
        return np.asarray(array, np.float32 if array.dtype == jnp.bfloat16 else None)

    def stop_gradient(self, array: jax.Array) -> jax.Array:
        return jax.lax.stop_gradient(array) if isinstance(array, jax.core.Tracer) else array

    def value_and_grad(
        self, fn: Callable[[jax.Array], tuple[jax.Array, R]], x: jax.Array
    ) -> tuple[tuple[jax.Array, R], jax.Array]:
        outputs, gradient = jax.value_and_grad(fn, has_aux=True)(x)
        return outputs, gradient

    def compile(self, fn: Callable[..., R], *, generate_code: bool = True) -> Callable[..., R]:
        return jax.jit(fn)

    def vmap(self, fn: Callable[..., R]) -> Callable[..., R]:
        return jax.vmap(fn)

    def tune_for_tiny_arrays(self) -> None:
        """Eager JAX compiles each operation for each shape, and optimising is most of that time."""
        share_gpus()
        jax.config.update("jax_disable_most_optimizations", True)
        if jax.__version_info__[:2] == (0, 10):  # XLA aborts on a flag that it does not know.
            os.environ["XLA_FLAGS"] = f"{_QUICK_FLAGS} {os.environ.get('XLA_FLAGS', '')}"

    def runtime(self, device: str | None = None) -> Runtime:
        require_extra("jax", "flax", "optax")
        from rlnn_jax.runtime import JaxRuntime  # flax and optax are slow to import.

        name = self.device_name(device)
        return JaxRuntime(self, name, _devices()[name])

    def version(self) -> str:
        return jax.__version__

    def language_model(self, folder: Path, options: LoadOptions, device: str) -> PretrainedModel:
        require_extra("jax-llm", "flax", "safetensors")
        from rlnn_jax.language.model import load

        return load(folder, options, device)

    def devices(self) -> Sequence[str]:
        return list(_devices())

    def device_name(self, device: str | None) -> str:
        return super().device_name(device and str(device).replace("cuda", "gpu"))

    @contextmanager
    def on_device(self, device: str | None) -> Iterator[None]:
        with super().on_device(device), ExitStack() as stack:
            if len(self.devices()) > 1:  # Otherwise these would only split JAX's caches.
                stack.enter_context(jax.default_device(_devices()[self.device_name(None)]))
                stack.enter_context(jax.default_matmul_precision("highest"))
            yield

    def to_device(
        self, array: jax.Array, device: str | jax.Device | jax.sharding.Sharding
    ) -> Array:
        native = _devices()[self.device_name(device)] if isinstance(device, str) else device
        return jax.device_put(array, native)

    def is_concrete(self, array: jax.Array) -> bool:
        return not isinstance(self.stop_gradient(array), jax.core.Tracer)

    def arange(self, count: int, like: jax.Array) -> jax.Array:
        return jnp.arange(count)  # Uncommitted, so it follows whatever it meets.

    def as_index(self, array: jax.Array) -> jax.Array:
        return array.astype(int)

    def host_views(self, arrays: Sequence[jax.Array]) -> Sequence[HostArray] | None:
        if any(isinstance(array, jax.core.Tracer) or not self.owns(array) for array in arrays):
            return None
        if any(jnp.issubdtype(array.dtype, jax.dtypes.extended) for array in arrays):
            return None
        device, *others = set().union(*(array.devices() for array in arrays))
        if others or device.platform != "cpu":
            return None
        return [np.asarray(array) for array in arrays]

    def adopt(self, array: HostArray, like: jax.Array) -> Array:
        return jax.device_put(array, like.sharding if like.committed else None)

    def fused(
        self, name: str, arrays: Sequence[Array], settings: Sequence[Any]
    ) -> Sequence[Array] | None:
        traced = any(isinstance(x, jax.core.Tracer) for x in arrays)
        if name == "gae" and traced and settings[2] == -1 and not SWITCH.on:
            return traced_gae(arrays, settings[0], settings[1])
        return super().fused(name, arrays, settings)

    def scan_without_kernel(self, x: jax.Array, decay: jax.Array) -> Array:
        return native_reverse_scan(x, decay)

    def scan(
        self, step: Callable[[Any, Any], tuple[Any, Any]], carry: Any, inputs: Any
    ) -> tuple[Any, Any]:
        return jax.lax.scan(step, carry, inputs)

    def log_softmax(self, logits: jax.Array) -> Array:
        return jax.nn.log_softmax(logits)

    def softmax(self, logits: jax.Array) -> Array:
        return jax.nn.softmax(logits)

    def linear_scores(
        self, head: Head, counted: Array, entropy: bool, frozen: bool
    ) -> tuple[Array, Array]:
        counted = jnp.ones(len(head.hidden), bool) if counted is None else counted
        scores: tuple[Array, Array] = linear_scores(head, counted, entropy)
        return scores

    def in_blocks(self, fn: Callable[..., Array], arrays: Sequence[Array], rows: int) -> Array:
        return jax.lax.map(lambda row: fn(*(x[None] for x in row))[0], arrays, batch_size=rows)

    def conv2d(self, images: jax.Array, weight: jax.Array, bias: jax.Array, stride: int) -> Array:
        layouts = ("NHWC", "OHWI", "NHWC")
        return bias + jax.lax.conv_general_dilated(
            images, weight, (stride, stride), "VALID", dimension_numbers=layouts
        )


def _devices() -> dict[str, jax.Device]:
    """Numbered within this process, so that a setting means the same in each."""
    join_processes()
    kinds = [jax.local_devices()]
    with suppress(RuntimeError):  # JAX_PLATFORMS may leave the CPU out.
        kinds.append(jax.local_devices(backend="cpu"))
    return {f"{x.platform}:{index}": x for kind in kinds for index, x in enumerate(kind)}


ENGINE = register_backend(JaxEngine())
