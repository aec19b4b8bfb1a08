"""The modules that a learner trains: rlnn's own, made to fit the spaces, or else the user's."""

import logging
import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from rlnn_core.arrays import Array
from rlnn_core.config.control import EnvLearnerConfig
from rlnn_core.control.envs.observations import Field, ObservationEncoder, is_image
from rlnn_core.control.networks.layout import Slot
from rlnn_core.errors import ArgumentValueError, ConfigError, EnvError, RlnnError, ShapeError
from rlnn_core.memory_limit import require_room_to_train
from rlnn_core.nn.cnn import CNN, SMALLEST_SIDE, Convolution
from rlnn_core.nn.mlp import HIDDEN_GAIN, MLP
from rlnn_core.nn.multi_input import Input, MultiInput
from rlnn_core.nn.policies import Body, CategoricalPolicy, GaussianPolicy
from rlnn_core.nn.recurrent import Cell
from rlnn_core.runtime.contract import Module, Runtime

_PROBE_ROWS = 3
_SIDE_OF_A_PICTURE = 16
_log = logging.getLogger("rlnn")


class Modules:
    def __init__(
        self,
        runtime: Runtime,
        config: EnvLearnerConfig,
        encode: ObservationEncoder,
        rng: np.random.Generator,
    ) -> None:
        self._runtime, self._config, self._encode, self._rng = runtime, config, encode, rng
        images = [field for field in encode.fields if is_image(field.space, config.network)]
        self.may_flatten = any(len(field.slot.shape) == 1 for field in images)
        """Whether the observation is an image that release 0.1.0 flattened."""
        self.made_any = False
        self.flattens = False
        """Set to do as that release did, for its checkpoints."""
        if (config.network == "cnn" or config.convolutions) and not images:
            asked = "network='cnn'" if config.network == "cnn" else "convolutions"
            raise EnvError(
                f"{asked} needs images of two to four axes, at least {SMALLEST_SIDE} pixels a "
                f"side, and a network other than 'mlp', got {encode.space}; drop that setting"
            )
        for field in encode.fields:
            large = len(field.shape) == 2 and min(field.shape) >= _SIDE_OF_A_PICTURE
            if large and field not in images and config.network == "auto":
                _log.warning(
                    "%s is flattened, since its bounds are not those of pixels; set network=cnn "
                    "if it is an image, or network=mlp if it is not",
                    field.space,
                )

    def make(
        self,
        given: Module | None,
        outputs: int,
        *,
        extra_inputs: int = 0,
        gain: float = 1.0,
        head: Callable[[Body], CategoricalPolicy | GaussianPolicy] | None = None,
        features: int | None = None,
        hidden: Sequence[int] | None = None,
    ) -> Module:
        """A module that reads observations, or else a trunk's `features`."""
        if given is not None:
            return given
        sizes = (*(self._config.hidden if hidden is None else hidden), outputs)
        body = (
            self._body(sizes, extra_inputs, gain)
            if features is None
            else self._layers((features, *sizes), gain)
        )
        return self.module(body if head is None else head(body))

    def trunk(self, sizes: Sequence[int]) -> Module:
        """From observations to features, with an activation after every layer."""
        if not sizes:
            raise ConfigError("shared_trunk needs a layer to share, but hidden is empty")
        return self.module(self._body(tuple(sizes), 0, HIDDEN_GAIN, activated=True))

    def module(self, definition: Body | Cell | CategoricalPolicy | GaussianPolicy) -> Module:
        self.made_any = True
        return self._runtime.module(definition, definition.init(self._rng))  # type: ignore[arg-type]

    def probe(
        self, name: str, read: Callable[..., Array], *row: int, actions: int = 0, memory: int = 0
    ) -> None:
        """Require that a user's module takes these spaces, and gives `row` for each observation."""
        layout = self._encode.layout
        width = (layout.features + layout.choices + memory,) if memory else layout.shape
        shapes = [(_PROBE_ROWS, *width), *([(_PROBE_ROWS, actions)] if actions else [])]
        try:
            shape = tuple(read(*(self._runtime.asarray(np.ones(x, "f")) for x in shapes)).shape)
        except RlnnError:
            raise
        except Exception as error:
            fields = ", ".join(f"{x.name} {x.slot.shape}" for x in self._encode.fields if x.path)
            given = f"the fields {fields}" if fields else " and ".join(map(str, shapes))
            kind = "" if fields else "inputs of shape "
            raise ArgumentValueError(f"{name} failed on {kind}{given}: {error}") from error
        if shape != (_PROBE_ROWS, *row):
            raise ShapeError(f"{name} is for {shape[-1]} actions, but the environment has {row[0]}")

    def _body(
        self, sizes: tuple[int, ...], extra: int, gain: float, activated: bool = False
    ) -> Body:
        inputs = tuple(map(self._input, self._encode.fields))
        layers = self._layers((sum(x.features for x in inputs) + extra, *sizes), gain, activated)
        stem = inputs[0].stem
        if isinstance(self._encode.layout.slots, Slot) and (
            stem is None or len(inputs[0].shape) == 3
        ):
            return layers if stem is None else CNN(stem, layers)
        return MultiInput(inputs, layers)

    def _input(self, field: Field) -> Input:
        if self.flattens or not is_image(field.space, self._config.network):
            return Input(field.path, field.slot.shape)
        layers = tuple(Convolution(*x) for x in self._config.convolutions)
        return Input.image(field.path, field.shape, layers or None)

    def _layers(self, sizes: tuple[int, ...], gain: float, activated: bool = False) -> MLP:
        config = self._config
        require_room_to_train(sum(map(math.prod, pairwise(sizes))), f"hidden={config.hidden}")
        last = config.activation if activated else None
        return MLP(sizes, config.activation, gain, last, config.layer_norm)
