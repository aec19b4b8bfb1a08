"""An actor and a critic that read one trunk, which may end in a recurrent cell."""

from __future__ import annotations

from typing import Any, Self

from rlnn_core.arrays import Array
from rlnn_core.control.networks.actor_critic import ActorCritic
from rlnn_core.control.networks.layout import Layout
from rlnn_core.errors import ShapeError
from rlnn_core.runtime.contract import Module


class TrunkActorCritic(ActorCritic):
    """Each row holds the state from before its step, so rows can be read in any order.

    Only training needs them in sequence, for the gradient to reach back through time.
    """

    trunk: Module
    cell: Module = None
    _layout: Layout
    _carries: Array = None
    """[sequences, time]: whether a step's state comes from the step before."""

    def __init__(self, trunk: Module, cell: Module | None, *heads: Module, **options: Any) -> None:
        self._beneath = {"trunk": trunk} if cell is None else {"trunk": trunk, "cell": cell}
        super().__init__(*heads, **options)

    def in_sequences(self, carries: Array) -> Self:
        """This network, for rows that are [sequences, time] flattened."""
        return self._with({}, _carries=carries)

    def _features(self, observations: Array) -> tuple[Array, Array]:
        xp, features = self.engine.xp, self.trunk(self._fed(observations))
        if self.cell is None:
            return features, None
        states = self._layout.state(observations)
        if self._carries is None:
            return self._recur(features, states)
        sequences, length = self._carries.shape

        def by_time(x: Array) -> Array:
            return xp.permute_dims(xp.reshape(x, (sequences, length, -1)), (1, 0, 2))

        def step(state: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
            output, state = self._recur(inputs[0], xp.where(inputs[1], state, 0.0))
            return state, output

        steps = by_time(features), by_time(self._carries)
        _, outputs = self.engine.scan(step, by_time(states)[0, ...], steps)
        return xp.reshape(xp.permute_dims(outputs, (1, 0, 2)), (sequences * length, -1)), None

    def _recur(self, features: Array, state: Array) -> tuple[Array, Array]:
        result = self.cell(features, state)
        parts = result if isinstance(result, (tuple, list)) else (result,)
        shapes = [tuple(getattr(x, "shape", ())) for x in parts]
        if shapes != [tuple(features.shape), tuple(state.shape)]:
            raise ShapeError(
                f"cell must return (outputs, state), of shapes {tuple(features.shape)} and "
                f"{tuple(state.shape)}, got {' and '.join(map(str, shapes))}; the outputs are "
                "memory_size wide, and so is the state unless the cell has a state_size"
            )
        return result[0], result[1]
