"""The modules that a learner trains: rlnn's own, made to fit the spaces, or else the user's."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np
from gymnasium.spaces import Box, Space

from rlnn_core.arrays import Array
from rlnn_core.config.control import EnvLearnerConfig
from rlnn_core.control.envs.spaces import ObservationEncoder
from rlnn_core.errors import ArgumentValueError, EnvError, RlnnError, ShapeError
from rlnn_core.memory_limit import require_room_to_train
from rlnn_core.nn.cnn import CNN, SMALLEST_SIDE, Stem
from rlnn_core.nn.mlp import MLP
from rlnn_core.nn.policies import CategoricalPolicy, GaussianPolicy
from rlnn_core.runtime.contract import Module, Runtime

_PROBE_ROWS = 3


def wants_images(network: str, space: Space[object]) -> bool:
    shape = space.shape if isinstance(space, Box) else ()
    fits = len(shape) == 3 and min(shape[1], max(shape[0], shape[2])) >= SMALLEST_SIDE
    if network == "cnn" and not fits:
        raise EnvError(
            f"network='cnn' needs images of three axes, at least {SMALLEST_SIDE} pixels a side, "
            f"got {space}; use network='mlp'"
        )
    return fits and network != "mlp"


class Modules:
    def __init__(
        self,
        runtime: Runtime,
        config: EnvLearnerConfig,
        encode: ObservationEncoder,
        rng: np.random.Generator,
    ) -> None:
        self._runtime, self._config, self._shape = runtime, config, encode.encoded_shape
        self._rng = rng

    def make(
        self,
        given: Module | None,
        outputs: int,
        *,
        extra_inputs: int = 0,
        gain: float = 1.0,
        head: type[CategoricalPolicy | GaussianPolicy] | None = None,
    ) -> Module:
        if given is not None:
            return given
        stem = Stem.fitting(self._shape) if len(self._shape) == 3 else None
        inputs = (self._shape[0] if stem is None else stem.features) + extra_inputs
        sizes = (inputs, *self._config.hidden, outputs)
        require_room_to_train(sum(map(math.prod, pairwise(sizes))), f"hidden={self._config.hidden}")
        layers = MLP(sizes, self._config.activation, gain)
        body = layers if stem is None else CNN(stem, layers)
        definition = body if head is None else head(body)
        return self._runtime.module(definition, definition.init(self._rng))

    def probe(self, name: str, read: Callable[..., Array], *row: int, actions: int = 0) -> None:
        """Require that a user's module takes these spaces, and gives `row` for each observation."""
        shapes = [(_PROBE_ROWS, *self._shape), *([(_PROBE_ROWS, actions)] if actions else [])]
        try:
            shape = tuple(read(*(self._runtime.asarray(np.zeros(x, "f")) for x in shapes)).shape)
        except RlnnError:
            raise
        except Exception as error:
            raise ArgumentValueError(
                f"{name} failed on inputs of shape {' and '.join(map(str, shapes))}: {error}"
            ) from error
        if shape != (_PROBE_ROWS, *row):
            raise ShapeError(f"{name} is for {shape[-1]} actions, but the environment has {row[0]}")
