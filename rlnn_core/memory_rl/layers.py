"""The memory's norm and its write, as native modules."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array
from rlnn_core.errors import ArgumentValueError, ShapeError
from rlnn_core.memory_rl.norms import STATISTIC, Norm
from rlnn_core.nn.attention import attend, attention_weights, sigmoid
from rlnn_core.nn.layer import Layer
from rlnn_core.runtime.contract import Runtime


class _Normed(Layer):
    def _declare_norm(
        self, runtime: Runtime, norm: Norm, prefix: str, rng: np.random.Generator
    ) -> None:
        weights, statistics = norm.init(rng), norm.statistics()
        for name, array in (weights | statistics).items():
            self.declare(prefix + name, runtime.asarray(array), trains=name in weights)
        self._norm_names = " ".join(weights | statistics)  # MLX would take a tuple for state.

    def _normed(self, norm: Norm, prefix: str, x: Array, training: bool | None) -> Array:
        held = {name: self._widened(prefix + name) for name in self._norm_names.split()}
        y, moved = norm(self.engine, held, x, self.is_training() if training is None else training)
        if moved is not None:
            self._overwrite(prefix + STATISTIC, moved)
        return y


class MemoryNorm(_Normed):
    """[batch, slots, features] to the same. In training mode it first moves its running RMS."""

    def __init__(self, runtime: Runtime, norm: Norm, rng: np.random.Generator) -> None:
        super().__init__()
        self.settings = norm
        self._declare_norm(runtime, norm, "", rng)

    def forward(self, memory: Array, *, training: bool | None = None) -> Array:
        normed = self._normed(self.settings, "", Call(memory=memory).variable("memory"), training)
        return self.engine.xp.astype(normed, memory.dtype, copy=False)


@dataclass(frozen=True, kw_only=True)
class Writing:
    num_layers: int
    norm: Norm
    num_heads: int
    use_gated_residual: bool
    per_slot_gate: bool
    use_dynamic_gate: bool
    init_gate: float

    def __post_init__(self) -> None:
        checks.whole_number("num_layers", self.num_layers, least=1)
        checks.number("init_gate", self.init_gate, checks.FINITE)
        require_heads(self.norm.dim, checks.whole_number("num_heads", self.num_heads, least=1))
        gated = checks.switch("use_gated_residual", self.use_gated_residual)
        for name in ("per_slot_gate", "use_dynamic_gate"):
            if checks.switch(name, getattr(self, name)) and not gated:
                raise ArgumentValueError(f"{name} needs use_gated_residual")
        if self.per_slot_gate and self.norm.num_slots is None:
            raise ArgumentValueError("per_slot_gate needs num_slots")


def require_heads(dim: int, num_heads: int) -> None:
    if dim % (2 * num_heads):
        raise ArgumentValueError(
            f"dim={dim} must be a multiple of twice num_heads={num_heads}, for rotary positions"
        )


class MemoryAttention(_Normed):
    """Writes an encoder's layer outputs into a memory, and returns the new memory."""

    def __init__(self, runtime: Runtime, settings: Writing, rng: np.random.Generator) -> None:
        super().__init__()
        self.settings = settings
        for layer in range(settings.num_layers):
            self._declare_norm(runtime, settings.norm, f"layer{layer}_norm_", rng)
            weights = attention_weights(rng, f"layer{layer}", settings.norm.dim)
            if settings.use_gated_residual:
                slots = settings.norm.num_slots if settings.per_slot_gate else None
                weights[f"layer{layer}_gate"] = np.full((slots or 1, 1), settings.init_gate, "f")
            for name, array in weights.items():
                self.declare(name, runtime.asarray(array), trains=True)

    def forward(
        self, memory: Array, encoded: Array, mask: Array = None, *, training: bool | None = None
    ) -> Array:
        """From [layers, batch or 1, slots, D], [layers, batch, time, D] and a [batch, time] mask.

        Masked tokens are not written, and a row with none that counts keeps its memory.
        """
        call = Call(encoded=encoded, memory=memory, mask=mask)
        xp, shape, dtype = call.xp, self._checked_shape(call), memory.dtype
        counted = call.mask()
        encoded = call.variable("encoded", None if mask is None else counted[None, :, :, None])
        memory = xp.broadcast_to(call.variable("memory"), shape)
        written = xp.stack(
            [
                self._written(f"layer{i}", memory[i, ...], encoded[i, ...], counted, training)
                for i in range(shape[0])
            ]
        )
        if mask is not None:
            written = xp.where(xp.any(counted, axis=-1)[None, :, None, None], written, memory)
        return xp.astype(written, dtype, copy=False)

    def _checked_shape(self, call: Call[Any]) -> tuple[int, ...]:
        layers, norm = self.settings.num_layers, self.settings.norm
        given, held = tuple(call.shape), call.shape_of("memory")
        if len(given) != 4 or (given[0], given[3]) != (layers, norm.dim) or given[2] == 0:
            raise ShapeError(f"encoded must be [{layers}, batch, time, {norm.dim}], got {given}")
        slots = norm.num_slots or (held[2] if len(held) == 4 else 1)
        if held != (layers, 1, slots, norm.dim):
            call.has_shape("memory", (layers, given[1], slots, norm.dim))
        call.has_shape("mask", given[1:3])
        return layers, given[1], slots, norm.dim

    def _written(
        self, name: str, memory: Array, encoded: Array, counted: Array, training: bool | None
    ) -> Array:
        xp, settings = self.engine.xp, self.settings
        names = [f"{name}_{x}" for x in ("query", "key", "value", "out")]
        update = attend(
            self.engine,
            {each: self._widened(each) for each in names},
            name,
            self._normed(settings.norm, f"{name}_norm_", memory, training),
            encoded,
            None if counted is None else counted[:, None, :],
            heads=settings.num_heads,
            rotate_queries=False,
            rotate_keys=True,
        )
        if not settings.use_gated_residual:
            return memory + update
        gate = self._widened(f"{name}_gate")
        if settings.use_dynamic_gate:
            axes = (2,) if settings.per_slot_gate else (1, 2)
            gate = gate * xp.mean(update + memory, axis=axes, keepdims=True)
        share = sigmoid(xp, gate)
        return share * update + (1 - share) * memory
