"""`jax.numpy`, but for two functions that take a third of a compiled loss's time on a CPU."""

import math
from typing import Any

import jax
import jax.numpy as jnp

_FOLD, _FEWEST_FOLDED = 16, 2**14
_NEAR_ZERO, _TERMS = 0.25, 6


def __getattr__(name: str) -> Any:
    return getattr(jnp, name)


def is_whole(array: jax.Array) -> bool:
    """False inside `shard_map` and under explicit sharding."""
    return bool(jax.typeof(array).sharding.mesh.empty)


def count_nonzero(x: jax.Array, /, **options: Any) -> jax.Array:
    """Adds a large mask's flags as bytes first. XLA would write out an int32 for each."""
    if options or not _folds(x):
        return jnp.count_nonzero(x, **options)
    first, *rest = (part.astype(jnp.uint8) for part in jnp.split(x, _FOLD, axis=-1))
    return jnp.sum(sum(rest, first), dtype=int)


def expm1(x: jax.Array, /) -> jax.Array:
    """XLA's own takes a tanh as well as an exp."""
    quick = isinstance(x, jax.core.Tracer) and x.dtype == jnp.float32
    return _by_series(x) if quick else jnp.expm1(x)


def _folds(x: jax.Array) -> bool:
    if not (isinstance(x, jax.core.Tracer) and x.dtype == bool and isinstance(x.size, int)):
        return False
    return x.size >= _FEWEST_FOLDED and x.shape[-1] % _FOLD == 0 and is_whole(x)


@jax.custom_jvp
@jax.jit
def _by_series(x: jax.Array) -> jax.Array:
    series = jnp.zeros_like(x)
    for power in range(_TERMS, 0, -1):
        series = (series + 1 / math.factorial(power)) * x
    return jnp.where(jnp.abs(x) < _NEAR_ZERO, series, jnp.exp(x) - 1)


_by_series.defjvps(lambda tangent, result, _: tangent * (result + 1))
