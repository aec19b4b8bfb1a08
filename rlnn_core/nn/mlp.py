"""A multilayer perceptron."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal, TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ShapeError
from rlnn_core.nn.attention import layer_norm

Activation: TypeAlias = Literal["tanh", "relu"]
HIDDEN_GAIN = math.sqrt(2)


@dataclass(frozen=True)
class MLP:
    """Linear layers of the given `sizes`, inputs first. Several inputs are joined end to end."""

    sizes: tuple[int, ...]
    activation: Activation = "tanh"
    output_gain: float = 1.0
    output_activation: Activation | None = None
    layer_norm: bool = False
    """Whether a LayerNorm comes before each activation."""

    @property
    def outputs(self) -> int:
        return self.sizes[-1]

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        """Orthogonal weights, [outputs, inputs], and zero biases."""
        weights = {}
        for layer, (inputs, outputs) in enumerate(pairwise(self.sizes)):
            gain = self.output_gain if layer == len(self.sizes) - 2 else HIDDEN_GAIN
            weights[f"weight{layer}"] = orthogonal(rng, outputs, inputs, gain)
            weights[f"bias{layer}"] = np.zeros(outputs, np.float32)
            if self.layer_norm and self._activation(layer):
                weights[f"norm_weight{layer}"] = np.ones(outputs, np.float32)
                weights[f"norm_bias{layer}"] = np.zeros(outputs, np.float32)
        return weights

    def __call__(self, engine: BaseEngine, weights: Mapping[str, Array], *inputs: Array) -> Array:
        if sum(x.shape[-1] for x in inputs) != self.sizes[0]:
            shapes = " and ".join(str(tuple(x.shape)) for x in inputs)
            raise ShapeError(f"this network takes {self.sizes[0]} features in all, got {shapes}")
        x = inputs[0] if len(inputs) == 1 else engine.xp.concat(list(inputs), axis=-1)
        for layer in range(len(self.sizes) - 1):
            activation = self._activation(layer)
            weight, bias = weights[f"weight{layer}"], weights[f"bias{layer}"]
            if self.layer_norm and activation:
                norm = weights[f"norm_weight{layer}"], weights[f"norm_bias{layer}"]
                x = layer_norm(engine.xp, engine.linear(x, weight, bias), *norm)
                x = engine.relu(x) if activation == "relu" else x
            else:
                x = (engine.linear_relu if activation == "relu" else engine.linear)(x, weight, bias)
            x = engine.tanh(x) if activation == "tanh" else x
        return x

    def _activation(self, layer: int) -> Activation | None:
        return self.output_activation if layer == len(self.sizes) - 2 else self.activation


def orthogonal(rng: np.random.Generator, rows: int, columns: int, gain: float) -> HostArray:
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q = q * np.sign(np.diag(r))  # QR's signs vary between LAPACK builds.
    return np.asarray(gain * (q if rows >= columns else q.T), np.float32, "C")
