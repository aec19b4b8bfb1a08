"""What every controller shares: a pure `init` and `step`, inside an eager shell."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Generic, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import Bound, is_host_data, to_native
from rlnn_core.arguments.value_checks import checking_values
from rlnn_core.arrays import Array, HostArray
from rlnn_core.errors import ArgumentTypeError, DivergedError, TracingError
from rlnn_core.runtime.contract import Runtime
from rlnn_core.tensor_data import TensorData

State = TypeVar("State", bound=tuple[Array, ...])


class Controller(Bound, ABC, Generic[State]):
    """An object that assigns to itself is silently wrong under a compiler, so its state is a value.

    Eager code leaves it in `self.state`, which can be saved and put back, also as `TensorData`.
    """

    def __init__(self, device: object) -> None:
        self.device: Any = device
        self.state = self.init()
        self._state_type = type(self.state)

    def __repr__(self) -> str:
        settings = {k: v for k, v in vars(self).items() if k != "state" and not k.startswith("_")}
        return f"{type(self).__name__}({', '.join(f'{k}={v!r}' for k, v in settings.items())})"

    @abstractmethod
    def init(self) -> State:
        """The state before any step."""

    def _scalar(self, value: float, dtype: str = "float32") -> Array:
        scalar = self.engine.xp.full((), value, dtype=getattr(self.engine.xp, dtype))
        return scalar if self.device is None else self.engine.to_device(scalar, self.device)

    def _advance(
        self,
        rule: Callable[[State, Array], tuple[State, Array]],
        state: State,
        name: str,
        given: object,
    ) -> tuple[State, Array]:
        """`rule(state, measurement)`, for a native array, `TensorData` or a number."""
        if not isinstance(state, self._state_type):
            raise ArgumentTypeError(f"state must come from init() or step(), got {state!r}")
        state = to_native(self.engine, state)
        if checks.is_number(given):
            return rule(state, self._scalar(checks.number(name, given, checks.FINITE)))
        if not is_host_data(self.engine, {name: given}):
            return rule(state, given)
        with checking_values(from_host=True):
            state, output = rule(state, self.engine.beside(to_native(self.engine, given), state[0]))
        return state, TensorData.from_native(output)

    def _commit(self, step: Callable[..., tuple[State, Array]], *measurements: object) -> float:
        """Take a step, keep its state only if all went well, and return its output."""
        with checking_values():
            state, output = step(self.state, *measurements)
        values = [self._read("update", x) for x in (output, *state)]
        if not all(math.isfinite(value) for value in values):
            raise DivergedError(
                f"this step overflows the {type(self).__name__}, whose state is left unchanged"
            )
        self.state = state
        return values[0]

    def _read(self, method: str, scalar: Array) -> float:
        scalar = to_native(self.engine, scalar)
        # The product makes a tracer of a constant under jax.jit, which would freeze it silently.
        if not self.engine.is_concrete(scalar * 1):
            raise TracingError(
                f"{type(self).__name__}.{method}() is for eager code, and would be frozen by a "
                "compiler; use the pure init() and step() there"
            )
        return float(self.engine.to_numpy(scalar))


class ControllerState:
    """A controller's state as one part of a checkpoint."""

    def __init__(self, controller: Controller[Any], runtime: Runtime) -> None:
        self._controller, self._runtime = controller, runtime

    def state(self) -> dict[str, HostArray]:
        engine = self._runtime.engine
        fields = to_native(engine, self._controller.state)._asdict()
        return {name: np.array(engine.to_numpy(x)) for name, x in fields.items()}

    def restore(self, state: dict[str, HostArray]) -> None:
        arrays = {name: self._runtime.asarray(x) for name, x in state.items()}
        self._controller.state = type(self._controller.state)(**arrays)
