"""Reaching an nnx module's variables by name."""

import jax
import numpy as np
from flax import nnx

from rlnn_core.arrays import Array, HostArray


def named(module: object, kind: nnx.filterlib.Filter) -> dict[str, nnx.Variable[jax.Array]]:
    """The module's own variables of one kind, by dotted path."""
    return {".".join(map(str, path)): x for path, x in nnx.to_flat_state(nnx.state(module, kind))}


def placed_like(array: HostArray, like: jax.Array) -> Array:
    return jax.device_put(np.array(array, like.dtype), like.sharding)
