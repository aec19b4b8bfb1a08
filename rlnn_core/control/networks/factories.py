"""rlnn's own networks, as native modules of one backend."""

from collections.abc import Sequence
from typing import get_args

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentValueError
from rlnn_core.nn.cnn import CNN, Convolution, Stem
from rlnn_core.nn.mlp import MLP, Activation
from rlnn_core.runtime.contract import Module
from rlnn_core.runtime.default import start_runtime


class Factories:
    def __init__(self, engine: BaseEngine) -> None:
        self.engine = engine

    def mlp(
        self,
        input_dim: int,
        output_dim: int,
        *,
        hidden: Sequence[int] = (64, 64),
        activation: Activation = "tanh",
        output_activation: Activation | None = None,
        output_gain: float = 1.0,
        layer_norm: bool = False,
        seed: int = 0,
        device: str | None = None,
    ) -> Module:
        """A multilayer perceptron, [..., input_dim] to [..., output_dim].

        Called with several arrays, as a critic is, it joins them along their last axis. Weights are
        orthogonal, those of the last layer scaled by `output_gain`, and the same for one `seed` on
        every backend. With `layer_norm`, a LayerNorm comes before each activation.
        """
        inputs = checks.whole_number("input_dim", input_dim, least=1)
        layers = _layers(
            inputs, hidden, output_dim, activation, output_activation, output_gain, layer_norm
        )
        return self._module(layers, seed, device)

    def cnn(
        self,
        image_shape: Sequence[int],
        output_dim: int,
        *,
        convolutions: Sequence[Sequence[int]] | None = None,
        channels_first: bool | None = None,
        extra_dim: int = 0,
        hidden: Sequence[int] = (256,),
        activation: Activation = "relu",
        output_activation: Activation | None = None,
        output_gain: float = 1.0,
        layer_norm: bool = False,
        seed: int = 0,
        device: str | None = None,
    ) -> Module:
        """Convolutions with ReLUs and then an `mlp`, [..., *image_shape] to [..., output_dim].

        Each of `convolutions` is (channels, kernel, stride), and by default they suit the image's
        size. The channels are by default the smaller end of `image_shape`. A critic's actions, of
        `extra_dim` features, are a second input that joins after the convolutions.
        """
        own = tuple(Convolution(*_three("convolutions", x)) for x in convolutions or ())
        stem = Stem.fitting(_three("image_shape", image_shape), channels_first, own or None)
        inputs = stem.features + checks.whole_number("extra_dim", extra_dim)
        head = _layers(
            inputs, hidden, output_dim, activation, output_activation, output_gain, layer_norm
        )
        return self._module(CNN(stem, head), seed, device)

    def _module(self, definition: MLP | CNN, seed: int, device: str | None) -> Module:
        rng = np.random.default_rng(checks.whole_number("seed", seed))
        return start_runtime(self.engine, device).module(definition, definition.init(rng))


def _layers(
    inputs: int,
    hidden: Sequence[int],
    outputs: int,
    activation: Activation,
    last: Activation | None,
    gain: float,
    layer_norm: bool,
) -> MLP:
    checks.choice("activation", activation, get_args(Activation))
    if last is not None:
        checks.choice("output_activation", last, get_args(Activation))
    sizes = (inputs, *_sizes("hidden", hidden), checks.whole_number("output_dim", outputs, least=1))
    gain = checks.number("output_gain", gain, checks.NON_NEGATIVE)
    return MLP(sizes, activation, gain, last, checks.switch("layer_norm", layer_norm))


def _sizes(name: str, given: Sequence[int]) -> tuple[int, ...]:
    return tuple(checks.whole_number(name, x, least=1) for x in checks.sequence(name, given))


def _three(name: str, given: Sequence[int]) -> tuple[int, ...]:
    if len(sizes := _sizes(name, given)) != 3:
        raise ArgumentValueError(f"{name} needs three numbers, got {given!r}")
    return sizes
