"""The pieces of a transformer layer. Weights are [inputs, outputs], under a common prefix."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.engine.namespace import Namespace
from rlnn_core.engine.vocabulary_slices import EXCLUDED

_ROTARY_BASE = 10_000.0
LAYER_EPS = 1e-5
_NORM_EPS = 1e-6


def dense_weight(rng: np.random.Generator, inputs: int, outputs: int) -> HostArray:
    return (rng.standard_normal((inputs, outputs)) / math.sqrt(inputs)).astype("f")


def attention_weights(rng: np.random.Generator, prefix: str, dim: int) -> dict[str, HostArray]:
    return {f"{prefix}_{x}": dense_weight(rng, dim, dim) for x in ("query", "key", "value", "out")}


def dense(xp: Namespace, x: Array, weight: Array) -> Array:
    """As one matrix product, which MLX would otherwise run once for each row of the batch."""
    flat = xp.reshape(x, (math.prod(x.shape[:-1]), x.shape[-1]))
    return xp.reshape(flat @ weight, (*x.shape[:-1], weight.shape[1]))


def mean_square(xp: Namespace, x: Array) -> Array:
    return xp.sum(x * x, axis=-1, keepdims=True) / x.shape[-1]


def rms_norm(xp: Namespace, x: Array, weight: Array, eps: float | Array = _NORM_EPS) -> Array:
    return x / xp.sqrt(mean_square(xp, x) + eps) * weight


def less_mean(xp: Namespace, x: Array) -> Array:
    return x - xp.sum(x, axis=-1, keepdims=True) / x.shape[-1]


def layer_norm(xp: Namespace, x: Array, weight: Array, bias: Array) -> Array:
    return rms_norm(xp, less_mean(xp, x), weight, LAYER_EPS) + bias


def sigmoid(xp: Namespace, x: Array) -> Array:
    """Through tanh, which neither overflows nor has a kink."""
    return 0.5 + 0.5 * xp.tanh(0.5 * x)


def attend(
    engine: BaseEngine,
    weights: Mapping[str, Array],
    prefix: str,
    queries: Array,
    keys: Array,
    allowed: Array,
    *,
    heads: int,
    rotate_queries: bool,
    rotate_keys: bool,
) -> Array:
    """From [batch, Q, D] onto [batch, K, D]. `allowed` broadcasts to [batch, Q, K], or is None."""
    by_head = partial(project, engine, weights, prefix, heads=heads)
    asking = by_head("query", queries, positions(engine, queries) if rotate_queries else None)
    offered = by_head("key", keys, positions(engine, keys) if rotate_keys else None)
    return mix(engine, weights, prefix, asking, offered, by_head("value", keys, None), allowed)


def positions(engine: BaseEngine, x: Array) -> Array:
    """0, 1, 2 and so on along the time of [batch, time, D], as [1, time]."""
    return engine.arange(x.shape[1], x)[None, :]


def project(
    engine: BaseEngine,
    weights: Mapping[str, Array],
    prefix: str,
    name: str,
    x: Array,
    places: Array,
    *,
    heads: int,
) -> Array:
    """From [batch, time, D] to [batch, heads, time, D / heads], rotated to any `places`."""
    xp: Namespace = engine.xp
    x = dense(xp, x, weights[f"{prefix}_{name}"])
    x = xp.moveaxis(xp.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), 1, 2)
    return x if places is None else _rotated(engine, x, places)


def mix(
    engine: BaseEngine,
    weights: Mapping[str, Array],
    prefix: str,
    queries: Array,
    keys: Array,
    values: Array,
    allowed: Array,
) -> Array:
    """Attention over what `project` gave, back to [batch, Q, D]."""
    xp: Namespace = engine.xp
    scores = queries @ xp.moveaxis(keys, 2, 3) / math.sqrt(queries.shape[-1])
    if allowed is not None:
        scores = xp.where(allowed[:, None, :, :], scores, EXCLUDED)
    mixed = xp.moveaxis(engine.softmax(scores) @ values, 1, 2)
    joined = xp.reshape(mixed, (*mixed.shape[:2], mixed.shape[2] * mixed.shape[3]))
    return dense(xp, joined, weights[f"{prefix}_out"])


def _rotated(engine: BaseEngine, x: Array, places: Array) -> Array:
    """Rotary positions (Su et al. 2021), pairing each head's two halves."""
    xp, half = engine.xp, x.shape[-1] // 2
    places, pairs = xp.astype(places, x.dtype), xp.astype(engine.arange(half, x), x.dtype)
    angles = places[:, None, :, None] * xp.exp(pairs * (-math.log(_ROTARY_BASE) / half))
    cos, sin, first, second = xp.cos(angles), xp.sin(angles), x[..., :half], x[..., half:]
    return xp.concat([first * cos - second * sin, first * sin + second * cos], axis=-1)
