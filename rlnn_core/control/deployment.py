"""A trained policy as one pure function, from an environment's observations to its actions."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.control.experience.normalizers import standardized
from rlnn_core.runtime.contract import Module, Runtime

if TYPE_CHECKING:
    from rlnn_core.control.experience.collector import Collector

_EXAMPLE_ROWS = 2


class Deployment:
    """The greedy policy, with the encoding, the normaliser and the action scaling inside.

    `inputs` names its arguments in order, each with an example batch.
    """

    def __init__(
        self,
        collector: Collector,
        runtime: Runtime,
        modules: dict[str, Module],
        decide: Callable[[Array], tuple[Array, Array]],
    ) -> None:
        self.modules, self._decide = modules, decide
        self._engine, self._encode, self._layout = (
            runtime.engine,
            collector.encode,
            collector.layout,
        )
        self._decode = collector.decode.native(self._engine.xp, runtime.asarray)
        self._normalize = None
        if collector.normalizer is not None:
            statistics = map(runtime.asarray, collector.normalizer.as_floats())
            self._normalize = partial(standardized, self._engine.xp, *statistics)
        self.inputs: dict[str, HostArray] = {}
        for field in self._encode.fields:
            name = ".".join(["observation", *map(str, field.path)])
            self.inputs[name] = np.zeros((_EXAMPLE_ROWS, *field.shape), field.space.dtype)
        if self._layout.choices:
            self.inputs["action_mask"] = np.ones((_EXAMPLE_ROWS, self._layout.choices), bool)
        if self._layout.memory:
            self.inputs["state"] = np.zeros((_EXAMPLE_ROWS, self._layout.memory), np.float32)
        self.outputs = ["action", "next_state"] if self._layout.memory else ["action"]

    def __call__(self, *inputs: Array) -> Array:
        engine, layout, fields = self._engine, self._layout, self._encode.fields
        xp, parts = engine.xp, [x.encode(engine, y) for x, y in zip(fields, inputs, strict=False)]
        encoded = self._encode.joined(engine, parts)
        if layout.choices:
            encoded = xp.concat([encoded, xp.astype(inputs[len(fields)], xp.float32)], axis=1)
        state = inputs[-1] if layout.memory else None
        actions, state = self._decide(layout.rows(xp, encoded, self._normalize, state))
        return self._decode(actions) if state is None else (self._decode(actions), state)
