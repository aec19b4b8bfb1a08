"""Reaching an nnx module's variables by name."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from flax import nnx

from rlnn_core.arrays import Array, HostArray


def named(module: object, kind: nnx.filterlib.Filter) -> dict[str, nnx.Variable[jax.Array]]:
    """The module's own variables of one kind, by dotted path."""
    return {".".join(map(str, path)): x for path, x in nnx.to_flat_state(nnx.state(module, kind))}


def placed_like(array: HostArray, like: jax.Array) -> Array:
    if like.is_fully_addressable:
        return jax.device_put(np.array(array, like.dtype), like.sharding)
    return filled(like, like.sharding, np.asarray(array).__getitem__)


def filled(
    like: jax.Array | HostArray,
    sharding: jax.sharding.Sharding,
    source: Callable[[Any], HostArray],
) -> jax.Array:
    """Each of this process's devices gets a copy of its own region."""
    return jax.make_array_from_callback(
        like.shape, sharding, lambda region: np.array(source(region), like.dtype)
    )
