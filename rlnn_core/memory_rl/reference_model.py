"""A small transformer that keeps a conversation in its memory, and a critic for it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.mrl import MemoryModelConfig
from rlnn_core.engine import BaseEngine
from rlnn_core.engine.namespace import Namespace
from rlnn_core.memory_rl.factories import MemoryFactories
from rlnn_core.memory_rl.protocols import Parts
from rlnn_core.nn.attention import (
    attend,
    attention_weights,
    dense,
    dense_weight,
    layer_norm,
    mix,
    positions,
    project,
    rms_norm,
    sigmoid,
)
from rlnn_core.runtime.contract import Module, Runtime

_HEAD_GAIN = 0.1
"""A first policy near the uniform one, and first values near 0."""


def _named(engine: BaseEngine, weights: Mapping[str, Array], name: str) -> Array:
    """The forward of a module that only holds weights, as a layer spans two such modules."""
    return weights[name]


class _Held(dict[str, Array]):
    def __init__(self, module: Module) -> None:
        self._module = module

    def __missing__(self, name: str) -> Array:
        return self._module(name)


@dataclass(frozen=True)
class _Stack:
    """Layers of self-attention, cross-attention onto the memory, and a feed-forward."""

    engine: BaseEngine
    config: MemoryModelConfig
    causal: bool
    experts: int = 1

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        dim, wide = self.config.dim, self.config.feed_forward * self.experts
        weights = self.init_attention(rng)
        for i in range(self.config.num_layers):
            weights[f"layer{i}_feed_norm"] = np.ones(dim, "f")
            weights[f"layer{i}_up"] = dense_weight(rng, dim, wide)
            weights[f"layer{i}_down"] = dense_weight(rng, wide, dim)
            if self.experts > 1:
                weights[f"layer{i}_router"] = dense_weight(rng, dim, self.experts)
        return weights

    def init_attention(self, rng: np.random.Generator) -> dict[str, HostArray]:
        weights = {}
        for i in range(self.config.num_layers):
            weights[f"layer{i}_norm"] = np.ones(self.config.dim, "f")
            weights |= attention_weights(rng, f"layer{i}", self.config.dim)
        return weights

    def __call__(
        self,
        own: _Held,
        reader: _Held,
        memory: Array,
        x: Array,
        mask: Array,
        attention: Callable[..., Array] | None = None,
    ) -> tuple[list[Array], Array]:
        """Each layer's output, and the experts' balancing loss or None."""
        xp, places = self.engine.xp, self.engine.arange(x.shape[1], x)
        allowed = (
            (places[None, :] <= places[:, None])[None, ...] if self.causal else mask[:, None, :]
        )
        attention, outputs, balance = attention or self._attend, [], []
        for i in range(self.config.num_layers):
            name = f"layer{i}"
            normed = rms_norm(xp, x, own[f"{name}_norm"])
            x = x + attention(own, name, normed, normed, allowed)
            if memory is not None:
                normed = rms_norm(xp, x, reader[f"{name}_norm"])
                x = x + attention(reader, name, normed, memory[i, ...], None)
            normed = rms_norm(xp, x, own[f"{name}_feed_norm"])
            inner = self.engine.relu(dense(xp, normed, own[f"{name}_up"]))
            if self.experts > 1:
                inner, loss = self._routed(inner, dense(xp, normed, own[f"{name}_router"]), mask)
                balance.append(loss)
            outputs.append(x := x + dense(xp, inner, own[f"{name}_down"]))
        return outputs, sum(balance) / len(balance) if balance else None

    def _attend(self, held: _Held, name: str, x: Array, keys: Array, allowed: Array) -> Array:
        return attend(
            self.engine,
            *(held, name, x, keys, allowed),
            heads=self.config.num_heads,
            rotate_queries=allowed is not None,
            rotate_keys=allowed is not None,
        )

    def _routed(self, inner: Array, logits: Array, mask: Array) -> tuple[Array, Array]:
        """A soft mixture. Its loss, experts · Σ share², is least when all are used alike."""
        xp, shares = self.engine.xp, self.engine.softmax(logits)
        apart = xp.reshape(inner, (*inner.shape[:2], self.experts, self.config.feed_forward))
        used = _masked_mean(
            xp, xp.reshape(shares, (1, -1, self.experts)), xp.reshape(mask, (1, -1))
        )
        mixed = xp.reshape(apart * shares[..., None], tuple(inner.shape))
        return mixed, self.experts * xp.sum(used * used)


@dataclass
class _KeyValueCache:
    """Attention that keeps each layer's keys and values, for the tokens and for the memory."""

    engine: BaseEngine
    heads: int
    stored: dict[str, tuple[Array, Array]]

    def fill(
        self, room: int, held: _Held, name: str, x: Array, keys: Array, allowed: Array
    ) -> Array:
        xp, by_head = self.engine.xp, partial(project, self.engine, held, name, heads=self.heads)
        places = None if allowed is None else positions(self.engine, x)
        offered = by_head("key", keys, places), by_head("value", keys, None)
        if allowed is None:
            self.stored[f"{name}_memory"] = offered
        else:
            rows, heads, _, size = offered[0].shape
            spare = xp.broadcast_to(xp.zeros_like(offered[0][:, :, :1]), (rows, heads, room, size))
            first, second = (xp.concat([each, spare], axis=2) for each in offered)
            self.stored[name] = first, second
        return mix(self.engine, held, name, by_head("query", x, places), *offered, allowed)

    def extend(
        self, places: Array, held: _Held, name: str, x: Array, _: Array, allowed: Array
    ) -> Array:
        """For one token in each row, at `places`."""
        xp, by_head = self.engine.xp, partial(project, self.engine, held, name, heads=self.heads)
        if allowed is None:
            offered = self.stored[f"{name}_memory"]
            return mix(self.engine, held, name, by_head("query", x, None), *offered, None)
        keys, values = self.stored[name]
        slots = self.engine.arange(keys.shape[2], keys)[None, :]
        own = (slots == places)[:, None, :, None]
        keys = xp.where(own, by_head("key", x, places), keys)
        values = xp.where(own, by_head("value", x, None), values)
        self.stored[name], seen = (keys, values), (slots <= places)[:, None, :]
        return mix(self.engine, held, name, by_head("query", x, places), keys, values, seen)


def _looked_up(xp: Namespace, table: Array, ids: Array) -> Array:
    return xp.reshape(xp.take(table, xp.reshape(ids, (-1,)), axis=0), (*ids.shape, table.shape[1]))


def _masked_mean(xp: Namespace, x: Array, mask: Array) -> Array:
    total = xp.sum(xp.where(mask[..., None], x, 0.0), axis=1)
    return total / xp.sum(xp.astype(mask, x.dtype), axis=1, keepdims=True)


class ReferenceModel:
    """A `MemoryModel`. One seed gives the same weights on every backend."""

    def __init__(self, runtime: Runtime, config: MemoryModelConfig, vocab: int, seed: int) -> None:
        rng, engine, dim = np.random.default_rng([seed, 0]), runtime.engine, config.dim
        self._xp, self.memory_shape = engine.xp, (config.num_layers, config.num_slots, dim)
        self._encoder = _Stack(engine, config, causal=False)
        self._decoder = _Stack(engine, config, causal=True, experts=config.num_experts)
        output = {"norm": np.ones(dim, "f"), "head": _HEAD_GAIN * dense_weight(rng, dim, vocab).T}
        weights = {
            "embedding": {"table": rng.standard_normal((vocab, dim), "f")},
            "encoder": self._encoder.init(rng),
            "encoder_cross_attention": self._encoder.init_attention(rng),
            "decoder_cross_attention": self._decoder.init_attention(rng),
            "decoder": self._decoder.init(rng) | output,
        }
        self.parts = {name: runtime.module(_named, x) for name, x in weights.items()}
        gates = ("use_gated_residual", "per_slot_gate", "use_dynamic_gate", "init_gate")
        self.parts["memory_attention"] = MemoryFactories(engine).memory_attention(
            config.num_layers,
            dim,
            **{
                name: getattr(config, name)
                for name in ("num_heads", "num_slots", "norm_type", *gates)
            },
            seed=int(rng.integers(2**31)),
            device=runtime.device,
        )

    def embed(self, parts: Parts, ids: Array) -> Array:
        return _looked_up(self._xp, parts["embedding"]("table"), ids)

    def write(self, parts: Parts, memory: Array, ids: Array, mask: Array, training: bool) -> Array:
        held = _Held(parts["encoder"]), _Held(parts["encoder_cross_attention"])
        layers, _ = self._encoder(*held, memory, self.embed(parts, ids), mask)
        return parts["memory_attention"](memory, self._xp.stack(layers), mask, training=training)

    def decode(self, parts: Parts, memory: Array, ids: Array, mask: Array) -> tuple[Array, Array]:
        return self._decoded(parts, memory, ids, mask, None)

    def decode_prompt(
        self, parts: Parts, memory: Array, ids: Array, mask: Array, room: int
    ) -> tuple[Array, Array]:
        xp, cache = (
            self._xp,
            _KeyValueCache(self._decoder.engine, self._decoder.config.num_heads, {}),
        )
        hidden, _ = self._decoded(parts, memory, ids, mask, partial(cache.fill, room))
        lengths = xp.sum(xp.astype(mask, xp.int32), axis=1, keepdims=True)
        return hidden, (memory, cache.stored, lengths)

    def decode_next(self, parts: Parts, state: Array, ids: Array) -> tuple[Array, Array]:
        memory, stored, lengths = state
        cache = _KeyValueCache(self._decoder.engine, self._decoder.config.num_heads, dict(stored))
        hidden, _ = self._decoded(parts, memory, ids, ids >= 0, partial(cache.extend, lengths))
        return hidden, (memory, cache.stored, lengths + 1)

    def _decoded(
        self,
        parts: Parts,
        memory: Array,
        ids: Array,
        mask: Array,
        attention: Callable[..., Array] | None,
    ) -> tuple[Array, Array]:
        held = _Held(parts["decoder"]), _Held(parts["decoder_cross_attention"])
        layers, balance = self._decoder(*held, memory, self.embed(parts, ids), mask, attention)
        return rms_norm(self._xp, layers[-1], held[0]["norm"]), balance

    def head(self, parts: Parts) -> Array:
        return parts["decoder"]("head")


class ReferenceCritic:
    """A `MemoryCritic`: an encoder, its masked mean, a SwiGLU, a layer norm and one output."""

    def __init__(
        self, runtime: Runtime, config: MemoryModelConfig, vocab: int, seed: int, *, aware: bool
    ) -> None:
        rng, dim = np.random.default_rng([seed, 1]), config.dim
        self._stack = _Stack(runtime.engine, config, causal=False)
        encoder = {"table": rng.standard_normal((vocab, dim), "f"), **self._stack.init(rng)}
        if aware:
            encoder |= {f"reader_{k}": x for k, x in self._stack.init_attention(rng).items()}
        head = {name: dense_weight(rng, dim, dim) for name in ("gate", "up")}
        head |= {"norm": np.ones(dim, "f"), "norm_bias": np.zeros(dim, "f")}
        head |= {"out": _HEAD_GAIN * dense_weight(rng, dim, 1), "bias": np.zeros(1, "f")}
        self.parts = {
            "critic_encoder": runtime.module(_named, encoder),
            "critic_head": runtime.module(_named, head),
        }

    def values(self, parts: Parts, memory: Array, ids: Array, mask: Array) -> Array:
        xp, config = self._stack.engine.xp, self._stack.config
        encoder, head = parts["critic_encoder"], parts["critic_head"]
        held = _Held(encoder), _Held(lambda name: encoder(f"reader_{name}"))
        layers, _ = self._stack(*held, memory, _looked_up(xp, encoder("table"), ids), mask)
        x = _masked_mean(xp, layers[-1], mask)
        gate = x @ head("gate")
        x = layer_norm(
            xp, gate * sigmoid(xp, gate) * (x @ head("up")), head("norm"), head("norm_bias")
        )
        value = (x @ head("out") + head("bias"))[:, 0]
        if config.critic_activation != "linear":
            value = xp.tanh(value) if config.critic_activation == "tanh" else sigmoid(xp, value)
        return value * config.critic_output_scale
