"""The memory layers, as native modules of one backend."""

from __future__ import annotations

from typing import Any

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentValueError, suggestion
from rlnn_core.memory_rl.layers import MemoryAttention, MemoryNorm, Writing
from rlnn_core.memory_rl.norms import Norm, NormType
from rlnn_core.memory_rl.short_term import InitType, ShortTermMemory
from rlnn_core.nn.layer import native
from rlnn_core.runtime.default import start_runtime

_NORM_OPTIONS = ("decay", "use_scale", "use_gate", "init_gate", "init_scale", "per_dim_scale")


class MemoryFactories:
    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine

    def memory_norm(
        self,
        norm_type: NormType,
        dim: int,
        *,
        num_slots: int | None = None,
        decay: float = 0.9,
        use_scale: bool = True,
        use_gate: bool = True,
        init_gate: float = -2.0,
        init_scale: float = 1.0,
        per_dim_scale: bool = False,
        seed: int = 0,
        device: str | None = None,
    ) -> MemoryNorm:
        """A norm of [batch, slots, dim], blended with its input by a learnt gate.

        `adaptive` and `positional` track a running RMS, `ema_rms`, in the module's training mode.
        """
        options = (decay, use_scale, use_gate, init_gate, init_scale, per_dim_scale)
        norm, runtime = (
            Norm(norm_type, dim, num_slots, *options),
            start_runtime(self.engine, device),
        )
        return native(MemoryNorm, runtime)(runtime, norm, _rng(seed))

    def memory_attention(
        self,
        num_layers: int,
        dim: int,
        *,
        num_heads: int = 1,
        num_slots: int | None = None,
        norm_type: NormType = "rms",
        norm_options: dict[str, Any] | None = None,
        use_gated_residual: bool = False,
        per_slot_gate: bool = False,
        use_dynamic_gate: bool = False,
        init_gate: float = 0.0,
        seed: int = 0,
        device: str | None = None,
    ) -> MemoryAttention:
        """`module(memory, encoded, mask)`: each slot attends to the tokens, and takes that in.

        `norm_options` are those of `memory_norm`.
        """
        for name in norm_options or ():
            if name not in _NORM_OPTIONS:
                raise ArgumentValueError(
                    f"norm_options has no {name!r}; {suggestion(name, _NORM_OPTIONS)}"
                )
        settings = Writing(
            num_layers=num_layers,
            norm=Norm(norm_type, dim, num_slots, **(norm_options or {})),
            num_heads=num_heads,
            use_gated_residual=use_gated_residual,
            per_slot_gate=per_slot_gate,
            use_dynamic_gate=use_dynamic_gate,
            init_gate=init_gate,
        )
        runtime = start_runtime(self.engine, device)
        return native(MemoryAttention, runtime)(runtime, settings, _rng(seed))

    def short_term_memory(
        self,
        num_layers: int,
        dim: int,
        num_slots: int,
        *,
        init_type: InitType = "normal",
        is_trainable: bool = False,
        seed: int = 0,
        device: str | None = None,
    ) -> ShortTermMemory:
        """A memory of [num_layers, 1, num_slots, dim]. Call `batched` for more rows."""
        sizes = {"num_layers": num_layers, "batch": 1, "num_slots": num_slots, "dim": dim}
        shape = tuple(checks.whole_number(name, x, least=1) for name, x in sizes.items())
        runtime = start_runtime(self.engine, device)
        memory = native(ShortTermMemory, runtime)(runtime, shape, init_type, _rng(seed))
        if checks.switch("is_trainable", is_trainable):
            memory.make_trainable()
        return memory


def _rng(seed: int) -> np.random.Generator:
    return np.random.default_rng(checks.whole_number("seed", seed))
