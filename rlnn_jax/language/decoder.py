"""The decoder of Llama and its kin. Layers are stacked and scanned, so it compiles as one does."""

from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from flax import nnx

from rlnn_core.arrays import Array
from rlnn_core.language.model.rotary import Rotation
from rlnn_jax.language.architecture import Architecture

EMBEDDING, NORM, HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"
_NO_WINDOW, _FEW_ROWS = 2**30, 32

Weights: TypeAlias = dict[str, nnx.Variable[jax.Array]]
_Pair: TypeAlias = tuple[jax.Array, jax.Array]
"""Keys and values, or the cosines and sines of a rotation."""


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
    _padding: int | None = None
    _recomputes = False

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

    def extend(self, token_ids: Array, cache: Cache, sampling: bool = False) -> tuple[Array, Cache]:
        width, put = token_ids.shape[1], jax.lax.dynamic_update_slice_in_dim
        positions = cache.visible.sum(axis=1, keepdims=True) + jnp.arange(width)
        hidden, new = self._run(token_ids, positions, cache[:2], cache.visible, sampling)
        keys, values = (put(old, x, cache.filled, 3) for old, x in zip(cache[:2], new, strict=True))
        visible = put(cache.visible, jnp.ones(token_ids.shape, bool), cache.filled, 1)
        return hidden, Cache(keys, values, visible, cache.filled + width)

    def extend_in_place(self, token_ids: Array, cache: Cache) -> tuple[Array, Cache]:
        return self.extend(token_ids, cache, sampling=True)

    def logits(self, hidden: Array) -> Array:
        weight, _ = self.head()
        return _product(hidden.astype(weight.dtype), weight, sampling=True)

    def select(self, cache: Cache, rows: Array) -> Cache:
        return Cache(cache.keys[:, rows], cache.values[:, rows], cache.visible[rows], cache.filled)

    def can_retract(self, slots: int) -> bool:
        return True

    def retract(self, cache: Cache, counts: Array) -> Cache:
        kept = jnp.arange(cache.visible.shape[1]) < cache.filled - counts[:, None]
        return cache._replace(visible=cache.visible & kept)

    def freeze_padding(self, token: int) -> None:
        self._padding = token

    def checkpoint_activations(self) -> None:
        self._recomputes = True

    def narrow(self) -> None:
        if all(isinstance(x, nnx.Param) for x in self.layers.values()):
            for weight in (x for name, x in self.layers.items() if "_proj." in name):
                weight.set_value(weight.get_value().astype(self.shape.dtype))

    def head(self) -> tuple[Array, None]:
        return self.outer[HEAD if HEAD in self.outer else EMBEDDING].get_value(), None

    def logit_transform(self) -> tuple[float, float | None]:
        return self.shape.logits.scale, self.shape.logits.cap

    def _run(
        self,
        token_ids: Array,
        positions: Array,
        past: _Pair | None,
        visible: Array,
        sampling: bool = False,
    ) -> tuple[Array, _Pair]:
        shape = self.shape
        distinct = list(dict.fromkeys(shape.rotations))
        cos, sin = zip(*(_turn(rotation, positions) for rotation in distinct), strict=True)
        turns = jnp.stack(cos), jnp.stack(sin)
        kinds = jnp.array([distinct.index(rotation) for rotation in shape.rotations])
        windows = (
            jnp.array([x or _NO_WINDOW for x in shape.windows]) if any(shape.windows) else None
        )
        x = self.outer[EMBEDDING].get_value()[token_ids].astype(jnp.float32) * shape.embedding_scale
        if self._padding is not None:
            x = jnp.where((token_ids == self._padding)[..., None], jax.lax.stop_gradient(x), x)
        stacked = {name: weight.get_value() for name, weight in self.layers.items()}

        def layer(
            x: Array, own: tuple[dict[str, Array], _Pair | None, Array, Array]
        ) -> tuple[Array, _Pair]:
            weights, held, kind, window = own
            index = kind if len(distinct) > 1 else 0
            turn = turns[0][index], turns[1][index]
            return _Layer(shape, weights, sampling)(
                x, turn, held, _seen(positions, visible, window)
            )

        step = jax.checkpoint(layer, prevent_cse=False) if self._recomputes else layer
        x, new = jax.lax.scan(step, x, (stacked, past, kinds, windows))
        return _rms_norm(x, self.outer[NORM].get_value(), shape), new


class _Layer(NamedTuple):
    shape: Architecture
    weights: dict[str, Array]
    sampling: bool

    def __call__(
        self, x: Array, turn: _Pair, past: _Pair | None, seen: _Pair
    ) -> tuple[Array, _Pair]:
        shape = self.shape
        queries, keys, values = self._heads(self._norm("input_layernorm", x))
        queries, keys = _rotated(queries, *turn), _rotated(keys, *turn)
        attended = _attention(shape, queries, (keys, values), past, seen).swapaxes(1, 2)
        attended = self._linear("self_attn.o_proj", attended.reshape(*x.shape[:2], -1))
        if shape.gemma:
            x = x + self._norm("post_attention_layernorm", attended)
            fed = self._mlp(self._norm("pre_feedforward_layernorm", x))
            return x + self._norm("post_feedforward_layernorm", fed), (keys, values)
        x = x + shape.residual_scale * attended
        fed = self._mlp(self._norm("post_attention_layernorm", x))
        return x + shape.residual_scale * fed, (keys, values)

    def _mlp(self, x: Array) -> Array:
        if "mlp.gate_up_proj.weight" in self.weights:
            gate, up = jnp.split(self._linear("mlp.gate_up_proj", x), 2, axis=-1)
        else:
            gate, up = (self._linear(f"mlp.{name}_proj", x) for name in ("gate", "up"))
        opened = jax.nn.gelu(gate, approximate=True) if self.shape.gemma else jax.nn.silu(gate)
        return self._linear("mlp.down_proj", opened * up)

    def _heads(self, x: Array) -> list[Array]:
        """Queries, keys and values, each [rows, heads, width, head_dim]."""
        size = self.shape.head_dim
        if "self_attn.qkv_proj.weight" in self.weights:
            queries, rest = jnp.split(
                self._linear("self_attn.qkv_proj", x), [self.shape.heads * size], axis=-1
            )
            flat = [queries, *jnp.split(rest, 2, axis=-1)]
        else:
            flat = [self._linear(f"self_attn.{name}_proj", x) for name in "qkv"]
        heads = [part.reshape(*x.shape[:2], -1, size).swapaxes(1, 2) for part in flat]
        if "self_attn.q_norm.weight" in self.weights:
            for index, name in enumerate("qk"):
                normed = self._norm(f"self_attn.{name}_norm", heads[index])
                heads[index] = normed.astype(self.shape.dtype)
        return heads

    def _norm(self, name: str, x: Array) -> Array:
        return _rms_norm(x, self.weights[f"{name}.weight"], self.shape)

    def _linear(self, name: str, x: Array) -> Array:
        dtype = self.shape.dtype
        parts = ("weight", "bias", "lora_A", "lora_B")
        own = {
            k: self.weights[f"{name}.{k}"].astype(dtype)
            for k in parts
            if f"{name}.{k}" in self.weights
        }
        x = x.astype(dtype)
        y = _product(x, own["weight"], self.sampling) + own.get("bias", 0)
        if "lora_A" in own:
            y = y + self.shape.lora_scale * (x @ own["lora_A"].T @ own["lora_B"].T)
        return y


def _product(x: Array, weight: Array, sampling: bool) -> Array:
    """x · weightᵀ. For a few rows, XLA on a CPU is a third quicker with the weight first."""
    rows = x.reshape(-1, x.shape[-1])
    if not sampling or len(rows) > _FEW_ROWS or jax.default_backend() != "cpu":
        return x @ weight.T
    # Without the barrier, the compiler would swap the two back.
    return jax.lax.optimization_barrier(weight @ rows.T).T.reshape(*x.shape[:-1], -1)


def _rms_norm(x: Array, weight: Array, shape: Architecture) -> Array:
    x = x.astype(jnp.float32)
    gain = 1 + weight.astype(jnp.float32) if shape.gemma else weight
    return x * jax.lax.rsqrt(jnp.mean(x * x, axis=-1, keepdims=True) + shape.eps) * gain


def _turn(rotation: Rotation, positions: Array) -> _Pair:
    angles = positions[:, None, :, None] * jnp.array(rotation.frequencies, jnp.float32)
    return rotation.magnitude * jnp.cos(angles), rotation.magnitude * jnp.sin(angles)


def _rotated(x: Array, cos: Array, sin: Array) -> Array:
    first, second, still = jnp.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    turned = [first * cos - second * sin, second * cos + first * sin, still]
    return jnp.concat(turned, axis=-1).astype(x.dtype)


def _seen(positions: Array, visible: Array, window: Array) -> tuple[Array, Array]:
    """Which new tokens, and which slots of the cache, each new token attends to."""
    steps = jnp.arange(positions.shape[1])
    new, old = steps <= steps[:, None], None if visible is None else visible[:, None]
    if window is not None:
        new &= steps > steps[:, None] - window
        if old is not None:  # By position and not by slot, which padding would move.
            old &= visible.cumsum(axis=1)[:, None] - 1 > positions[:, :, None] - window
    return new, None if old is None else old[:, None, None]


def _attention(
    shape: Architecture, queries: Array, new: _Pair, past: _Pair | None, seen: _Pair
) -> Array:
    """Over the new tokens and the cache, whose scores are joined so that it is never copied."""
    rows, _, width, size = queries.shape
    grouped = queries.reshape(rows, new[0].shape[1], -1, width, size) / shape.query_divisor
    sources = [(*new, seen[0])] if past is None else [(*new, seen[0]), (*past, seen[1])]

    def scored(keys: Array) -> Array:
        scores = jnp.einsum("bhgtd,bhsd->bhgts", grouped, keys).astype(jnp.float32)
        cap = shape.attention_cap
        return scores if cap is None else cap * jnp.tanh(scores / cap)

    scores = [jnp.where(allowed, scored(keys), -jnp.inf) for keys, _, allowed in sources]
    shares = jnp.split(
        jax.nn.softmax(jnp.concat(scores, axis=-1)).astype(queries.dtype), [width], -1
    )
    mixed = [
        jnp.einsum("bhgts,bhsd->bhgtd", p, values)
        for p, (_, values, _) in zip(shares, sources, strict=False)
    ]
    return sum(mixed[1:], mixed[0]).reshape(queries.shape)
