"""The five norms of a memory, [batch, slots, features]."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentValueError, ShapeError
from rlnn_core.maths.magnitudes import row_gains
from rlnn_core.maths.reductions import never_zero
from rlnn_core.nn.attention import LAYER_EPS, less_mean, mean_square, rms_norm, sigmoid

NormType: TypeAlias = Literal["layer", "rms", "adaptive", "positional", "classic-rms"]

STATISTIC = "ema_rms"
_EPS, _FLOAT32_EPS, _SCALE_SPREAD = 1e-6, 2.0**-23, 0.1


@dataclass(frozen=True)
class Norm:
    """`rms`, `adaptive` and `positional` divide by the square root of an RMS, as rxnn's do."""

    norm_type: NormType
    dim: int
    num_slots: int | None = None
    decay: float = 0.9
    use_scale: bool = True
    use_gate: bool = True
    init_gate: float = -2.0
    init_scale: float = 1.0
    per_dim_scale: bool = False

    def __post_init__(self) -> None:
        checks.choice("norm_type", self.norm_type, get_args(NormType))
        checks.whole_number("dim", self.dim, least=1)
        checks.settings(self, decay=checks.UNIT, init_gate=checks.FINITE, init_scale=checks.FINITE)
        for name in ("use_scale", "use_gate", "per_dim_scale"):
            checks.switch(name, getattr(self, name))
        if self.num_slots is not None:
            checks.whole_number("num_slots", self.num_slots, least=1)
        elif self.norm_type == "positional":
            raise ArgumentValueError("the positional norm needs num_slots")

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        ones = np.ones(self.dim, "f")
        if self.norm_type == "classic-rms":
            return {"weight": ones}
        weights = {"gate": np.full(self._per_slot(), self.init_gate, "f")} if self.use_gate else {}
        if self.norm_type == "layer":
            weights |= {"weight": ones, "bias": np.zeros_like(ones)}
        if self.norm_type != "positional":
            weights["scale"] = ones * np.float32(self.init_scale)
        elif self.use_scale:
            shape = (self.dim,) if self.per_dim_scale else self._per_slot()
            weights["scale"] = rng.normal(1.0, _SCALE_SPREAD, shape).astype("f")
        return weights

    def statistics(self) -> dict[str, HostArray]:
        tracks = self.norm_type in ("adaptive", "positional")
        return {STATISTIC: np.ones(self._per_slot(), "f")} if tracks else {}

    def __call__(
        self, engine: BaseEngine, held: Mapping[str, Array], x: Array, training: bool
    ) -> tuple[Array, Array]:
        """The output, and the new running RMS if it has moved."""
        xp, moved = engine.xp, None
        slots = self.num_slots if self.norm_type == "positional" else None
        if x.ndim != 3 or x.shape[2] != self.dim or slots not in (None, x.shape[1]):
            wanted = f"[batch, {slots or 'slots'}, {self.dim}]"
            raise ShapeError(f"the memory must be {wanted}, got shape {tuple(x.shape)}")
        if self.norm_type == "classic-rms":
            return _normed(engine, x, held["weight"], _FLOAT32_EPS), None
        if self.norm_type == "layer":
            y = _normed(engine, less_mean(xp, x), held["weight"], LAYER_EPS) + held["bias"]
        else:
            if training and STATISTIC in held and x.shape[0] * x.shape[1] > 0:
                seen = self._measure(engine, engine.stop_gradient(x))
                rms = moved = self.decay * held[STATISTIC] + (1 - self.decay) * seen
            else:
                rms = held[STATISTIC] if slots else _rms(engine, x)
            y = x / xp.sqrt(rms + _EPS)
        y = y * held["scale"] if "scale" in held else y
        if not self.use_gate:
            return y, moved
        gate = sigmoid(xp, held["gate"])
        return gate * y + (1 - gate) * x, moved

    def _per_slot(self) -> tuple[int, ...]:
        return (self.num_slots or 1, 1) if self.norm_type == "positional" else (1,)

    def _measure(self, engine: BaseEngine, x: Array) -> Array:
        xp = engine.xp
        if self.norm_type == "adaptive":
            return _rms(engine, xp.reshape(x, (-1,)))
        return xp.sum(_rms(engine, x) / x.shape[0], axis=0)


def _normed(engine: BaseEngine, x: Array, weight: Array, eps: float) -> Array:
    gain = row_gains(engine.xp, engine.stop_gradient(x), least=1.0)
    return rms_norm(engine.xp, x * gain, weight, eps * gain * gain)


def _rms(engine: BaseEngine, x: Array) -> Array:
    """Its gradient at 0 is 0, where the true one would make an empty slot's NaN."""
    xp, gain = engine.xp, row_gains(engine.xp, engine.stop_gradient(x), least=1.0)
    squares = mean_square(xp, x * gain)
    return xp.where(squares == 0, 0.0, xp.sqrt(never_zero(xp, squares))) / gain
