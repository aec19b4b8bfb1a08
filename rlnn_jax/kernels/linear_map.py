"""A linear function with a transpose of its own, so that one derivative rule serves both modes.

`custom_vjp` refuses forward mode, and JAX cannot transpose a loop whose length is traced.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

C = TypeVar("C")
V = TypeVar("V")
_Flat: TypeAlias = list[jax.Array]


class _Pair(NamedTuple):
    """Each takes the constants and a vector, as flat lists, and returns a flat list."""

    apply: Callable[[_Flat, _Flat], _Flat]
    transpose: Callable[[_Flat, _Flat], _Flat]
    constants: int
    outputs: int
    """The first so many constants have the outputs' types."""


def linear_map(
    apply: Callable[[C, V], Sequence[jax.Array]],
    transpose: Callable[[C, _Flat], V],
    like: Sequence[jax.Array],
    constants: C,
    vector: V,
) -> list[jax.Array]:
    """`apply(constants, vector)`, which is shaped as `like`. `transpose` maps that to a vector."""
    fixed, layout = jax.tree.flatten((tuple(like), constants))
    varied, shape = jax.tree.flatten(vector)
    pair = _Pair(
        lambda held, x: list(
            apply(jax.tree.unflatten(layout, held)[1], jax.tree.unflatten(shape, x))
        ),
        lambda held, y: jax.tree.leaves(transpose(jax.tree.unflatten(layout, held)[1], y)),
        len(fixed),
        len(like),
    )
    return list(_PRIMITIVE.bind(*fixed, *varied, pair=pair))


def _apply(*arrays: jax.Array, pair: _Pair) -> _Flat:
    return pair.apply(list(arrays[: pair.constants]), list(arrays[pair.constants :]))


def _jvp(
    arrays: Sequence[jax.Array], tangents: Sequence[jax.Array | ad.Zero], *, pair: _Pair
) -> tuple[_Flat, _Flat]:
    outputs, pushed = jax.jvp(
        partial(_apply, pair=pair), list(arrays), [_filled(x) for x in tangents]
    )
    return outputs, pushed


def _transpose(
    pulls: Sequence[jax.Array | ad.Zero], *arrays: jax.Array, pair: _Pair
) -> list[jax.Array | None]:
    held, vector = list(arrays[: pair.constants]), arrays[pair.constants :]
    pulled = zip(vector, pair.transpose(held, [_filled(x) for x in pulls]), strict=True)
    return [None] * len(held) + [y if ad.is_undefined_primal(x) else None for x, y in pulled]


def _batched(
    arrays: Sequence[jax.Array], axes: Sequence[int | None], *, pair: _Pair
) -> tuple[_Flat, list[int]]:
    size = next(x.shape[axis] for x, axis in zip(arrays, axes, strict=True) if axis is not None)
    leading, mapped = [], []
    for at, (x, axis) in enumerate(zip(arrays, axes, strict=True)):
        if axis is not None:
            leading.append(jnp.moveaxis(x, axis, 0))
        else:
            leading.append(jnp.broadcast_to(x, (size, *x.shape)) if at < pair.outputs else x)
        mapped.append(None if axis is None and at >= pair.outputs else 0)
    held, varied = mapped[: pair.constants], mapped[pair.constants :]

    def transpose(constants: _Flat, pulls: _Flat) -> list[jax.Array]:
        each = jax.vmap(pair.transpose, (held, 0))(constants, pulls)
        return [x.sum(0) if axis is None else x for x, axis in zip(each, varied, strict=True)]

    wide = pair._replace(apply=jax.vmap(pair.apply, (held, varied)), transpose=transpose)
    return _PRIMITIVE.bind(*leading, pair=wide), [0] * pair.outputs


_filled: Callable[[jax.Array | ad.Zero], jax.Array] = ad.instantiate_zeros
_PRIMITIVE = Primitive("rlnn_linear_map")
_PRIMITIVE.multiple_results = True
_PRIMITIVE.def_impl(_apply)
_PRIMITIVE.def_abstract_eval(lambda *types, pair: list(types[: pair.outputs]))
ad.primitive_jvps[_PRIMITIVE] = _jvp
ad.primitive_transposes[_PRIMITIVE] = _transpose
batching.primitive_batchers[_PRIMITIVE] = _batched
mlir.register_lowering(_PRIMITIVE, mlir.lower_fun(_apply, multiple_results=True))
