"""Recurrent cells: `(inputs, state) -> (outputs, state)`, with a state that starts as zeros."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.nn.attention import sigmoid
from rlnn_core.nn.mlp import orthogonal


@dataclass(frozen=True)
class Cell:
    """Inputs and outputs are [batch, size]. Gates and weights are laid out as in `torch.nn`."""

    size: int
    gates: ClassVar[int]
    states: ClassVar[int]

    @property
    def state_size(self) -> int:
        return self.states * self.size

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        weights = {}
        for source in ("input", "state"):
            blocks = [orthogonal(rng, self.size, self.size, 1.0) for _ in range(self.gates)]
            weights[f"{source}_weight"] = np.concatenate(blocks)
            weights[f"{source}_bias"] = np.zeros(self.gates * self.size, np.float32)
        return weights

    def _sums(
        self, engine: BaseEngine, weights: Mapping[str, Array], inputs: Array, hidden: Array
    ) -> tuple[Array, Array]:
        return (
            engine.linear(inputs, weights["input_weight"], weights["input_bias"]),
            engine.linear(hidden, weights["state_weight"], weights["state_bias"]),
        )


@dataclass(frozen=True)
class GRU(Cell):
    """The gated recurrent unit (Cho et al. 2014), with the reset gate after the product."""

    gates = 3
    states = 1

    def __call__(
        self, engine: BaseEngine, weights: Mapping[str, Array], inputs: Array, state: Array
    ) -> tuple[Array, Array]:
        xp, size = engine.xp, self.size
        new, old = self._sums(engine, weights, inputs, state)
        gates = sigmoid(xp, new[:, : 2 * size] + old[:, : 2 * size])
        reset, keep = gates[:, :size], gates[:, size:]
        candidate = xp.tanh(new[:, 2 * size :] + reset * old[:, 2 * size :])
        state = candidate + keep * (state - candidate)
        return state, state


@dataclass(frozen=True)
class LSTM(Cell):
    """Long short-term memory (Hochreiter and Schmidhuber 1997). Its state is h beside c."""

    gates = 4
    states = 2

    def __call__(
        self, engine: BaseEngine, weights: Mapping[str, Array], inputs: Array, state: Array
    ) -> tuple[Array, Array]:
        xp, size = engine.xp, self.size
        new, old = self._sums(engine, weights, inputs, state[:, :size])
        sums = new + old
        gates = sigmoid(xp, sums)
        write, keep, show = gates[:, :size], gates[:, size : 2 * size], gates[:, 3 * size :]
        cell = keep * state[:, size:] + write * xp.tanh(sums[:, 2 * size : 3 * size])
        hidden = show * xp.tanh(cell)
        return hidden, xp.concat([hidden, cell], axis=-1)
