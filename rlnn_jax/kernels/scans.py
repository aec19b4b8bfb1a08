"""The reverse scan in JAX's own control flow, for traced arrays and accelerators."""

import jax
import jax.numpy as jnp

_Span = tuple[jax.Array, jax.Array]


@jax.jit
def native_reverse_scan(x: jax.Array, decay: jax.Array) -> jax.Array:
    if x.size == 0:
        return x
    # A CPU runs a compiled loop well. On an accelerator each of its steps would be a launch.
    scanned: jax.Array = jax.lax.platform_dependent(x, decay, cpu=sequential, default=parallel)
    return scanned


def sequential(x: jax.Array, decay: jax.Array) -> jax.Array:
    def step(later: jax.Array, now: _Span) -> _Span:
        y = now[0] + _decayed(now[1], later)
        return y, y

    steps = (jnp.moveaxis(x, -1, 0), jnp.moveaxis(decay, -1, 0))
    _, scanned = jax.lax.scan(step, jnp.zeros_like(x[..., 0]), steps, reverse=True)
    return jnp.moveaxis(scanned, 0, -1)


def parallel(x: jax.Array, decay: jax.Array) -> jax.Array:
    def join(later: _Span, earlier: _Span) -> _Span:
        return earlier[0] + _decayed(earlier[1], later[0]), _decayed(earlier[1], later[1])

    scanned: _Span = jax.lax.associative_scan(join, (x, decay), reverse=True, axis=x.ndim - 1)
    return scanned[0]


def _decayed(decay: jax.Array, later: jax.Array) -> jax.Array:
    return jnp.where(decay == 0, 0.0, decay * later)
