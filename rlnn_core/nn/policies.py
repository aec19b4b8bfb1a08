"""Networks that turn observations into an action distribution."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.maths.distributions import Categorical, Gaussian
from rlnn_core.nn.cnn import CNN
from rlnn_core.nn.mlp import MLP
from rlnn_core.nn.multi_input import MultiInput

Body: TypeAlias = MLP | CNN | MultiInput


@dataclass(frozen=True)
class CategoricalPolicy:
    body: Body

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        return self.body.init(rng)

    def __call__(
        self, engine: BaseEngine, weights: Mapping[str, Array], observations: Array
    ) -> Categorical[Array]:
        return Categorical(self.body(engine, weights, observations))


@dataclass(frozen=True)
class GaussianPolicy:
    """The body gives the mean. The spread is learnt, and ignores the observation."""

    body: Body
    initial_log_std: float = 0.0

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        log_std = np.full(self.body.outputs, self.initial_log_std, np.float32)
        return {**self.body.init(rng), "log_std": log_std}

    def __call__(
        self, engine: BaseEngine, weights: Mapping[str, Array], observations: Array
    ) -> Gaussian[Array]:
        return Gaussian(self.body(engine, weights, observations), weights["log_std"])
