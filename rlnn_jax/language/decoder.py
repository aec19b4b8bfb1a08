"""The Llama family's decoder. Layers are stacked and scanned, so it compiles as one layer does."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from rlnn_core.arrays import Array, HostArray
from rlnn_core.errors import ModelError

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"

Weights: TypeAlias = dict[str, nnx.Variable[jax.Array]]
_Pair: TypeAlias = tuple[jax.Array, jax.Array]
"""Keys and values, or the cosines and sines of a rotation."""


@dataclass(frozen=True)
class Architecture:
    head_dim: int
    eps: float
    frequencies: tuple[float, ...]
    lora_scale: float
    dtype: DTypeLike

    @classmethod
    def read(cls, config: Mapping[str, Any], lora_scale: float, dtype: DTypeLike) -> "Architecture":
        family, activation = config.get("model_type"), config.get("hidden_act", "silu")
        if family not in _FAMILIES or activation != "silu" or config.get("rope_interleaved"):
            raise ModelError(
                f"on JAX rlnn loads plain {', '.join(_FAMILIES)} models, and not this {family}; "
                "use Torch or MLX, or pass a LanguageModel of your own"
            )
        head_dim = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        turns = config.get("rope_theta", 10_000.0) ** -(np.arange(0, head_dim, 2) / head_dim)
        turns = _stretched(turns, config.get("rope_scaling") or {})
        return cls(
            head_dim, config.get("rms_norm_eps", 1e-6), tuple(turns.tolist()), lora_scale, dtype
        )


def _stretched(frequencies: HostArray, scaling: Mapping[str, float]) -> HostArray:
    kind = scaling.get("rope_type", scaling.get("type", "default"))
    if kind in ("default", "linear"):
        return frequencies / scaling.get("factor", 1)
    if kind != "llama3":
        raise ModelError(f"on JAX rlnn has no rotary scaling of type {kind}; use Torch or MLX")
    low, high = scaling["low_freq_factor"], scaling["high_freq_factor"]
    cycles = scaling["original_max_position_embeddings"] * frequencies / (2 * math.pi)
    kept = np.clip((cycles - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / scaling["factor"])


class Frozen(nnx.Variable[jax.Array]):
    """A weight that does not train."""


class Cache(NamedTuple):
    keys: Array
    """[layers, rows, heads, slots, head_dim], with room for all that will follow."""
    values: Array
    visible: Array
    filled: Array


class Decoder(nnx.Module):
    """`outer` holds weights by Hugging Face's names, and `layers` by their names within a layer."""

    static_cache = True

    def __init__(self, shape: Architecture, outer: Weights, layers: Weights) -> None:
        self.shape = shape
        self.outer, self.layers = nnx.data(outer), nnx.data(layers)

    def prefill(self, token_ids: Array, lengths: Array, room: int) -> tuple[Array, Cache]:
        width = token_ids.shape[1]
        positions = jnp.broadcast_to(jnp.arange(width), token_ids.shape)
        hidden, held = self._run(token_ids, positions, None, None)
        keys, values = (jnp.pad(x, [(0, 0)] * 3 + [(0, room), (0, 0)]) for x in held)
        return hidden, Cache(
            keys, values, jnp.arange(width + room) < lengths[:, None], jnp.int32(width)
        )

    def extend(self, token_ids: Array, cache: Cache) -> tuple[Array, Cache]:
        width, put = token_ids.shape[1], jax.lax.dynamic_update_slice_in_dim
        positions = cache.visible.sum(axis=1, keepdims=True) + jnp.arange(width)
        hidden, new = self._run(token_ids, positions, cache[:2], cache.visible)
        keys, values = (put(old, x, cache.filled, 3) for old, x in zip(cache[:2], new, strict=True))
        visible = put(cache.visible, jnp.ones(token_ids.shape, bool), cache.filled, 1)
        return hidden, Cache(keys, values, visible, cache.filled + width)

    def select(self, cache: Cache, rows: Array) -> Cache:
        return Cache(cache.keys[:, rows], cache.values[:, rows], cache.visible[rows], cache.filled)

    def head(self) -> tuple[Array, None]:
        return self.outer[HEAD if HEAD in self.outer else EMBEDDING].get_value(), None

    def _run(
        self, token_ids: Array, positions: Array, past: _Pair | None, visible: Array
    ) -> tuple[Array, _Pair]:
        shape = self.shape
        angles = positions[:, None, :, None] * jnp.array(shape.frequencies, jnp.float32)
        turn = jnp.cos(angles), jnp.sin(angles)
        x = self.outer[EMBEDDING].get_value()[token_ids].astype(jnp.float32)
        stacked = {name: weight.get_value() for name, weight in self.layers.items()}

        def layer(x: Array, own: tuple[dict[str, Array], _Pair | None]) -> tuple[Array, _Pair]:
            return _Layer(shape, own[0])(x, turn, own[1], visible)

        x, new = jax.lax.scan(layer, x, (stacked, past))
        return _rms_norm(x, self.outer["model.norm.weight"].get_value(), shape.eps), new


class _Layer(NamedTuple):
    shape: Architecture
    weights: dict[str, Array]

    def __call__(
        self, x: Array, turn: _Pair, past: _Pair | None, visible: Array
    ) -> tuple[Array, _Pair]:
        normed = self._norm("input_layernorm", x)
        queries, keys, values = (self._heads(name, normed) for name in "qkv")
        queries, keys = _rotated(queries, *turn), _rotated(keys, *turn)
        attended = _attention(queries, (keys, values), past, visible).swapaxes(1, 2)
        x = x + self._linear("self_attn.o_proj", attended.reshape(*x.shape[:2], -1))
        normed = self._norm("post_attention_layernorm", x)
        gate, up = (self._linear(f"mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self._linear("mlp.down_proj", jax.nn.silu(gate) * up), (keys, values)

    def _heads(self, name: str, x: Array) -> Array:
        flat = self._linear(f"self_attn.{name}_proj", x)
        heads = flat.reshape(*x.shape[:2], -1, self.shape.head_dim).swapaxes(1, 2)
        norm = f"self_attn.{name}_norm"
        return (
            self._norm(norm, heads).astype(flat.dtype)
            if f"{norm}.weight" in self.weights
            else heads
        )

    def _norm(self, name: str, x: Array) -> Array:
        return _rms_norm(x, self.weights[f"{name}.weight"], self.shape.eps)

    def _linear(self, name: str, x: Array) -> Array:
        dtype = self.shape.dtype
        parts = ("weight", "bias", "lora_A", "lora_B")
        own = {
            k: self.weights[f"{name}.{k}"].astype(dtype)
            for k in parts
            if f"{name}.{k}" in self.weights
        }
        x = x.astype(dtype)
        y = x @ own["weight"].T + own.get("bias", 0)
        if "lora_A" in own:
            y = y + self.shape.lora_scale * (x @ own["lora_A"].T @ own["lora_B"].T)
        return y


def _rms_norm(x: Array, weight: Array, eps: float) -> Array:
    x = x.astype(jnp.float32)
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + eps) * weight


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second = jnp.split(x, 2, axis=-1)
    return jnp.concat([first * cos - second * sin, second * cos + first * sin], axis=-1).astype(
        x.dtype
    )


def _attention(queries: Array, new: _Pair, past: _Pair | None, visible: Array) -> Array:
    """Over the new tokens and the cache, whose scores are joined so that it is never copied."""
    rows, _, width, size = queries.shape
    grouped = queries.reshape(rows, new[0].shape[1], -1, width, size) / math.sqrt(size)
    sources = [(*new, jnp.tri(width, dtype=bool))]
    if past is not None:
        sources.append((*past, visible[:, None, None, None]))
    scores = [
        jnp.where(
            seen, jnp.einsum("bhgtd,bhsd->bhgts", grouped, keys).astype(jnp.float32), -jnp.inf
        )
        for keys, _, seen in sources
    ]
    shares = jnp.split(
        jax.nn.softmax(jnp.concat(scores, axis=-1)).astype(queries.dtype), [width], -1
    )
    mixed = [
        jnp.einsum("bhgts,bhsd->bhgtd", p, values)
        for p, (_, values, _) in zip(shares, sources, strict=False)
    ]
    return sum(mixed[1:], mixed[0]).reshape(queries.shape)
