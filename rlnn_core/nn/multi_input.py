"""A network for observations of several fields, or for an image that is not of three axes."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.nn.cnn import Convolution, Stem
from rlnn_core.nn.mlp import MLP
from rlnn_core.trees import Path, branch_at


@dataclass(frozen=True)
class Input:
    """One field. Without a `stem` it is a vector."""

    path: Path
    shape: tuple[int, ...]
    stem: Stem | None = None

    @classmethod
    def image(
        cls, path: Path, shape: tuple[int, ...], layers: tuple[Convolution, ...] | None
    ) -> Input:
        """A grey image has one channel. A stack of colour frames has all of its frames'."""
        if len(shape) == 3:
            return cls(path, shape, Stem.fitting(shape, None, layers))
        if len(shape) == 2:
            return cls(path, shape, Stem.fitting((*shape, 1), False, layers))
        frames, *frame = shape
        first = frame[0] < frame[-1]
        frame[0 if first else -1] *= frames
        return cls(path, shape, Stem.fitting(tuple(frame), first, layers))

    @property
    def features(self) -> int:
        return math.prod(self.shape) if self.stem is None else self.stem.features


@dataclass(frozen=True)
class MultiInput:
    """Each image has convolutions of its own. `head` takes all the features, side by side."""

    inputs: tuple[Input, ...]
    head: MLP

    @property
    def outputs(self) -> int:
        return self.head.outputs

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        weights: dict[str, HostArray] = {}
        for index, each in enumerate(self.inputs):
            weights |= {} if each.stem is None else each.stem.init(rng, f"field{index}_")
        return {**weights, **self.head.init(rng)}

    def __call__(
        self, engine: BaseEngine, weights: Mapping[str, Array], fields: object, *rest: Array
    ) -> Array:
        xp, features = engine.xp, []
        for index, each in enumerate(self.inputs):
            x = branch_at(fields, each.path)
            if (stem := each.stem) is not None:
                if len(each.shape) == 4 and not stem.channels_first:
                    x = xp.permute_dims(xp.reshape(x, (-1, *each.shape)), (0, 2, 3, 1, 4))
                x = stem(engine, weights, xp.reshape(x, (-1, *stem.shape)), f"field{index}_")
            features.append(x)
        return self.head(engine, weights, *features, *rest)
