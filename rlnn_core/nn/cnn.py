"""A small convolutional network for images."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ShapeError
from rlnn_core.nn.mlp import HIDDEN_GAIN, MLP, orthogonal


class Convolution(NamedTuple):
    channels: int
    kernel: int
    stride: int


SMALLEST_SIDE = 5
_LARGE_SIDE = 36
_FOR_SMALL = (Convolution(16, 3, 1), Convolution(32, 3, 2))
_FOR_LARGE = (Convolution(16, 8, 4), Convolution(32, 4, 2), Convolution(32, 3, 1))


@dataclass(frozen=True)
class Stem:
    """Convolutions, each followed by a ReLU."""

    shape: tuple[int, ...]
    channels_first: bool
    layers: tuple[Convolution, ...]

    @classmethod
    def fitting(
        cls,
        shape: tuple[int, ...],
        channels_first: bool | None = None,
        layers: tuple[Convolution, ...] | None = None,
    ) -> Stem:
        """By default the channels are whichever end of `shape` is smaller, the last if equal."""
        first = shape[0] < shape[-1] if channels_first is None else channels_first
        side = min(shape[1:] if first else shape[:2])
        return cls(shape, first, layers or (_FOR_LARGE if side >= _LARGE_SIDE else _FOR_SMALL))

    @property
    def features(self) -> int:
        sides = self.shape[1:] if self.channels_first else self.shape[:2]
        for layer in self.layers:
            if min(sides) < layer.kernel:
                raise ShapeError(f"images of shape {self.shape} are too small for {self.layers}")
            sides = tuple(math.ceil((side - layer.kernel) / layer.stride) + 1 for side in sides)
        return math.prod(sides) * self.layers[-1].channels

    def init(self, rng: np.random.Generator, prefix: str = "") -> dict[str, HostArray]:
        """Kernels are [outputs, height, width, inputs]."""
        weights: dict[str, HostArray] = {}
        inputs = self.shape[0 if self.channels_first else -1]
        for index, (channels, kernel, _) in enumerate(self.layers):
            flat = orthogonal(rng, channels, kernel * kernel * inputs, HIDDEN_GAIN)
            weights[f"{prefix}kernel{index}"] = flat.reshape(channels, kernel, kernel, inputs)
            weights[f"{prefix}kernel_bias{index}"] = np.zeros(channels, np.float32)
            inputs = channels
        return weights

    def __call__(
        self, engine: BaseEngine, weights: Mapping[str, Array], images: Array, prefix: str = ""
    ) -> Array:
        """[..., *shape] to [..., features]."""
        xp, batch = engine.xp, images.shape[:-3]
        if tuple(images.shape[-3:]) != self.shape:
            raise ShapeError(
                f"this network takes images of {self.shape}, got {tuple(images.shape)}"
            )
        x = xp.reshape(images, (math.prod(batch), *self.shape))
        x = xp.permute_dims(x, (0, 2, 3, 1)) if self.channels_first else x
        for index, layer in enumerate(self.layers):
            kernel, bias = (weights[f"{prefix}{name}{index}"] for name in ("kernel", "kernel_bias"))
            x = engine.relu(engine.conv2d(_covered(xp, x, layer), kernel, bias, layer.stride))
        return xp.reshape(x, (*batch, self.features))


@dataclass(frozen=True)
class CNN:
    """`stem`, then `head` on its flattened output and on any further inputs."""

    stem: Stem
    head: MLP

    @property
    def outputs(self) -> int:
        return self.head.outputs

    def init(self, rng: np.random.Generator) -> dict[str, HostArray]:
        return {**self.stem.init(rng), **self.head.init(rng)}

    def __call__(
        self, engine: BaseEngine, weights: Mapping[str, Array], images: Array, *rest: Array
    ) -> Array:
        return self.head(engine, weights, self.stem(engine, weights, images), *rest)


def _covered(xp: Namespace, images: Array, layer: Convolution) -> Array:
    """With zeros below and to the right, where the stride would otherwise miss the last pixels."""
    for axis, edge in ((1, np.s_[:, :1, ...]), (2, np.s_[:, :, :1, ...])):
        if short := -(images.shape[axis] - layer.kernel) % layer.stride:
            images = xp.concat([images, *[xp.zeros_like(images[edge])] * short], axis=axis)
    return images
