"""A short-term memory, [layers, batch, slots, features], as a native module."""

from __future__ import annotations

from typing import Literal, TypeAlias, get_args

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array, HostArray
from rlnn_core.errors import ArgumentValueError, ShapeError, TracingError
from rlnn_core.nn.layer import Layer
from rlnn_core.runtime.contract import Runtime

InitType: TypeAlias = Literal["normal", "standard", "uniform", "ones", "zeros"]

_SMALL = 0.02


def fresh_memory(rng: np.random.Generator, kind: InitType, shape: tuple[int, ...]) -> HostArray:
    checks.choice("init_type", kind, get_args(InitType))
    if kind in ("ones", "zeros"):
        return np.full(shape, kind == "ones", "f")
    draw = rng.random(shape, "f") if kind == "uniform" else rng.standard_normal(shape, "f")
    return draw if kind == "standard" else draw * np.float32(_SMALL)


class ShortTermMemory(Layer):
    """Reads and updates work under a compiler. What draws or reshapes is for eager code.

    A trainable memory learns where it starts: its parameter `initial` replaces the draw.
    """

    def __init__(
        self, runtime: Runtime, shape: tuple[int, ...], kind: InitType, rng: np.random.Generator
    ) -> None:
        super().__init__()
        self.init_type, self._rng = kind, rng
        self._learnt = self._learning = False
        self.declare("memory", runtime.asarray(fresh_memory(rng, kind, shape)), trains=False)

    def forward(self, layer: int | None = None) -> Array:
        """One layer's [batch, slots, features], or the whole memory."""
        memory = self.read_array("memory")
        return memory if layer is None else memory[self._index(layer), ...]

    def update_layer(self, layer: int, values: Array) -> None:
        """What was read before keeps its values. A batch of 1 grows to that of `values`."""
        index, call = self._index(layer), Call(values=values, memory=self.forward())
        xp, memory = call.xp, self.forward()
        self._require_fit((memory.shape[0], *call.shape), "one layer of")
        layers = [xp.broadcast_to(memory[i, ...], call.shape) for i in range(memory.shape[0])]
        layers[index] = xp.astype(call.variable("values"), memory.dtype, copy=False)
        self._overwrite("memory", xp.stack(layers))

    def update_all(self, values: Array) -> None:
        call = Call(values=values, memory=self.forward())
        self._require_fit(tuple(call.shape), "all of")
        self._overwrite("memory", call.variable("values"))

    def detach(self) -> None:
        """Keep the values, and cut their gradient's history."""
        self._overwrite("memory", self.engine.stop_gradient(self.forward()))

    def reset(self, init_type: InitType | None = None) -> None:
        """Start afresh, with another kind of draw for this once if one is given."""
        self._start(tuple(self.forward().shape), init_type)

    def resize(self, num_slots: int, init_type: InitType | None = None) -> None:
        if self._learnt:
            raise ArgumentValueError("a learnt start has a fixed size; make a new memory")
        layers, batch, _, dim = self.forward().shape
        slots = checks.whole_number("num_slots", num_slots, least=1)
        self._start((layers, batch, slots, dim), init_type)

    def batched(self, batch_size: int, init_type: InitType | None = None) -> None:
        """Start afresh with so many rows. An `init_type` becomes the default."""
        layers, _, *rest = self.forward().shape
        batch = checks.whole_number("batch_size", batch_size, least=1)
        self._start((layers, batch, *rest), init_type)
        self.init_type = init_type or self.init_type

    def single(self, init_type: InitType | None = None, *, keep_mean: bool = False) -> None:
        """`batched(1)`, or with `keep_mean` the mean of the present rows."""
        mean = self._mean()
        self.batched(1, init_type)
        if keep_mean:
            self._overwrite("memory", mean)

    def make_trainable(self) -> None:
        """Learn the start, beginning from the mean of the present rows."""
        if not self._learning:  # A new parameter would be unknown to the optimiser.
            self._hold_start(trains=True)
        self.reset()

    def freeze_start(self) -> None:
        """Stop learning the start. One that has been learnt stays in use."""
        if self._learnt:
            self._hold_start(trains=False)
            self.detach()

    def _hold_start(self, *, trains: bool) -> None:
        start = self.read_array("initial") if self._learnt else self._mean()
        self.declare("initial", self.engine.stop_gradient(start), trains=trains)
        self._learnt, self._learning = True, trains

    def _mean(self) -> Array:
        return self.engine.xp.mean(self.forward(), axis=1, keepdims=True)

    def _start(self, shape: tuple[int, ...], kind: InitType | None) -> None:
        engine, like = self.engine, self.forward()
        if self._learnt and kind is None:
            self._overwrite("memory", engine.xp.broadcast_to(self.read_array("initial"), shape) * 1)
            return
        # The product makes a tracer of a constant under jax.jit.
        if not engine.is_concrete(like * 1):
            raise TracingError("a compiler would freeze this draw; reset the memory outside it")
        fresh = engine.from_numpy(fresh_memory(self._rng, kind or self.init_type, shape))
        self._overwrite("memory", engine.beside(fresh, like))

    def _index(self, layer: int) -> int:
        return checks.whole_number("layer", layer, most=self.forward().shape[0] - 1)

    def _require_fit(self, shape: tuple[int, ...], part: str) -> None:
        held = tuple(self.forward().shape)
        if len(shape) != 4 or (shape[0], *shape[2:]) != (held[0], *held[2:]):
            raise ShapeError(f"values does not fit {part} a memory of shape {held}")
        if held[1] not in (1, shape[1]):
            raise ShapeError(f"values has {shape[1]} rows, and the memory {held[1]}; use batched()")
