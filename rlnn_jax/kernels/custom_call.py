"""GAE's CPU kernel inside a compiled program. XLA's own loop takes several times as long."""

from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from rlnn_core.engine.cpu_kernels.host_engine import catalogue
from rlnn_core.maths.advantages import gae
from rlnn_jax.kernels.xla_layout import is_as_expected
from rlnn_jax.xp import is_whole

_TARGET = "rlnn_gae"


def traced_gae(arrays: Sequence[jax.Array], gamma: float, lam: float) -> Sequence[jax.Array] | None:
    """Along the last axis, for float32 with bool flags."""
    shape, dtypes = arrays[0].shape, (jnp.float32,) * 3 + (jnp.bool_,) * 2
    pairs = zip(arrays, dtypes, strict=True)
    if not all(isinstance(x, jax.Array) and (x.shape, x.dtype) == (shape, y) for x, y in pairs):
        return None
    if not shape or 0 in shape:
        return None
    if not all(map(is_whole, arrays)):  # This primitive has no rule for their types.
        return None
    outputs: Sequence[jax.Array] = _staged(tuple(map(jax.lax.stop_gradient, arrays)), gamma, lam)
    return outputs


@partial(jax.jit, static_argnums=(1, 2))
def _staged(arrays: Sequence[jax.Array], gamma: float, lam: float) -> Sequence[jax.Array]:
    return list(_PRIMITIVE.bind(*arrays, gamma=gamma, lam=lam))


def _in_xla(*arrays: jax.Array, gamma: float, lam: float) -> Sequence[jax.Array]:
    """An array for γ keeps the shared maths from offering this call to a kernel again."""
    held: Any = jnp.float32(gamma)
    return tuple(gae(*arrays[:3], terminated=arrays[3], truncated=arrays[4], gamma=held, lam=lam))


def _in_kernel(*arrays: jax.Array, gamma: float, lam: float) -> Sequence[jax.Array]:
    result = jax.ShapeDtypeStruct(arrays[0].shape, jnp.float32)
    settings = np.array([gamma, gamma * lam], np.float32)
    return jax.ffi.ffi_call(_TARGET, (result, result))(*arrays, settings)


def _lower(context: mlir.LoweringRuleContext, *arrays: object, **settings: float) -> Any:
    """An exported program cannot call into this process, and a split one would be gathered."""
    module = context.module_context
    alone = getattr(module.axis_context, "num_devices", None) == 1
    here = tuple(module.platforms) == ("cpu",) and not module.lowering_parameters.for_export
    chosen = _in_kernel if alone and here and _registered() else _in_xla
    return mlir.lower_fun(chosen, multiple_results=True)(context, *arrays, **settings)


def _batched(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], **settings: float
) -> tuple[Sequence[jax.Array], Sequence[int]]:
    pairs = list(zip(arrays, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    stacked = (
        jnp.broadcast_to(x, (size, *x.shape)) if axis is None else jnp.moveaxis(x, axis, 0)
        for x, axis in pairs
    )
    return _PRIMITIVE.bind(*stacked, **settings), (0, 0)


@cache
def _registered() -> bool:
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h")
    if not (header.exists() and is_as_expected(header.read_text())) or catalogue() is None:
        return False
    handler = import_module("rlnn_jax.kernels.handler")
    jax.ffi.register_ffi_target(_TARGET, jax.ffi.pycapsule(handler.GAE.ctypes), platform="cpu")
    return True


_PRIMITIVE = Primitive(_TARGET)
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_in_xla)
_PRIMITIVE.def_abstract_eval(lambda rewards, *_, **__: [rewards.update(weak_type=False)] * 2)
batching.primitive_batchers[_PRIMITIVE] = _batched
mlir.register_lowering(_PRIMITIVE, _lower)
