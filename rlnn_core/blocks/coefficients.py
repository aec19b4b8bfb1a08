"""Controllers that move a loss term's coefficient by a fixed rule, from one measured number."""

from __future__ import annotations

import math
from abc import abstractmethod
from typing import ClassVar, Generic, NamedTuple

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.blocks.controller import Controller
from rlnn_core.errors import ArgumentValueError, ShapeError
from rlnn_core.maths import kinks

# A multiplied coefficient could never come back from 0 or inf.
_SMALLEST, _LARGEST = 1e-20, 1e20


class CoefficientState(NamedTuple, Generic[A]):
    """All that `SteppedEntropy`, `ProportionalKL` or `DoublingKL` remembers, as scalar arrays.

    - `level`: the number that the rule moves.
    - `coefficient`: what to multiply the loss term by on the next step.
    """

    level: A
    coefficient: A


class _Rule(Controller[CoefficientState[Array]]):
    _measures: ClassVar[str]

    def __init__(self, initial: float, target: float, device: object) -> None:
        self.initial, self.target = initial, target
        super().__init__(device)

    def init(self) -> CoefficientState[Array]:
        return CoefficientState(self._scalar(self.initial), self._scalar(self.initial))

    def coefficient(self) -> float:
        """The current value. Compiled code would freeze it: use state.coefficient there."""
        return self._read("coefficient", self.state.coefficient)

    def _step(
        self, state: CoefficientState[Array], measured: object, *rest: object
    ) -> tuple[CoefficientState[Array], Array]:
        def rule(
            state: CoefficientState[Array], given: Array
        ) -> tuple[CoefficientState[Array], Array]:
            call = Call(**{self._measures: given}, level=state.level)
            if len(call.shape) != 0:
                raise ShapeError(
                    f"{self._measures} must be a scalar, got {tuple(call.shape)}; aggregate it"
                )
            xp, value = call.xp, call.xp.astype(call.constant(self._measures), state.level.dtype)
            moved = self._move(call, state.level, value, *rest)
            state = CoefficientState(*(xp.where(xp.isnan(value), math.nan, x) for x in moved))
            return state, state.coefficient

        return self._advance(rule, state, self._measures, measured)

    @abstractmethod
    def _move(
        self, call: Call[object], level: Array, value: Array, *rest: object
    ) -> tuple[Array, Array]:
        """The next level and coefficient."""


class SteppedEntropy(_Rule):
    """An entropy bonus that steps up while entropy is at or below `target`, and otherwise down.

    It applies only after a step whose entropy was at or below the target (He et al. 2025). Step it
    once for each optimiser step.

    - `step_size`: how far the coefficient moves each time.
    - `initial`, `maximum`: where the coefficient starts, and its ceiling. Its floor is 0.
    - `device`: where the state is kept, if not on the backend's default device.
    """

    _measures = "entropy"

    def __init__(
        self,
        *,
        target: float = 0.2,
        step_size: float = 0.005,
        initial: float = 0.0,
        maximum: float = 1.0,
        device: object = None,
    ) -> None:
        self.step_size = checks.number("step_size", step_size, checks.POSITIVE)
        self.maximum = checks.number("maximum", maximum, checks.POSITIVE)
        initial = checks.number("initial", initial, checks.Range(0, maximum, "in [0, maximum]"))
        super().__init__(initial, checks.number("target", target, checks.FINITE), device)

    def init(self) -> CoefficientState[Array]:
        return CoefficientState(self._scalar(self.initial), self._scalar(0))

    def step(
        self, state: CoefficientState[Array], entropy: float | Array
    ) -> tuple[CoefficientState[Array], Array]:
        """The next state and its coefficient."""
        return self._step(state, entropy)

    def update(self, entropy: float | Array) -> float:
        """Take one step, and return the new coefficient. An error leaves the state alone."""
        return self._commit(self.step, entropy)

    def _move(
        self, call: Call[object], level: Array, value: Array, *rest: object
    ) -> tuple[Array, Array]:
        xp, low = call.xp, value <= self.target
        stepped = xp.where(low, level + self.step_size, level - self.step_size)
        level = kinks.clip(xp, stepped, 0.0, self.maximum)
        return level, xp.where(low, level, 0.0)


class ProportionalKL(_Rule):
    """A KL coefficient β that moves in proportion to the KL's error (Ziegler et al. 2019).

        β ← β · (1 + clip(KL / target − 1, ±0.2) · samples / horizon)

    - `target`: the KL divergence to aim for.
    - `initial`: the first β.
    - `horizon`: a number of samples. The larger it is, the more slowly β moves.
    - `device`: where the state is kept, if not on the backend's default device.
    """

    _measures = "kl"

    def __init__(
        self,
        *,
        target: float = 0.1,
        initial: float = 0.001,
        horizon: int = 10_000,
        device: object = None,
    ) -> None:
        self.horizon = checks.whole_number("horizon", horizon, least=1)
        initial = checks.number("initial", initial, checks.POSITIVE)
        super().__init__(initial, checks.number("target", target, checks.POSITIVE), device)

    def step(
        self, state: CoefficientState[Array], kl: float | Array, samples: int | Array
    ) -> tuple[CoefficientState[Array], Array]:
        """The next state and its coefficient, after a batch of this many `samples`."""
        return self._step(state, kl, samples)

    def update(self, kl: float | Array, samples: int) -> float:
        """Take one step, and return the new coefficient. An error leaves the state alone."""
        return self._commit(self.step, kl, samples)

    def _move(
        self, call: Call[object], level: Array, value: Array, *rest: object
    ) -> tuple[Array, Array]:
        share = call.setting("samples", rest[0], checks.NON_NEGATIVE) / self.horizon
        if isinstance(share, float) and share >= 5:
            raise ArgumentValueError(
                f"samples is {rest[0]}, which would turn the coefficient negative; raise horizon"
            )
        error = kinks.clip(call.xp, value / self.target - 1.0, -0.2, 0.2)
        factor = 1.0 + error * share
        level = level * call.xp.where(factor > 0, factor, math.nan)
        level = kinks.clip(call.xp, level, _SMALLEST, _LARGEST)
        return level, level


class DoublingKL(_Rule):
    """A KL coefficient β that doubles or halves to meet a target (Schulman et al. 2017).

    - `target`: β doubles if KL > 1.5 · target, and halves if KL < target / 1.5.
    - `initial`: the first β.
    - `device`: where the state is kept, if not on the backend's default device.
    """

    _measures = "kl"

    def __init__(
        self, *, target: float = 0.01, initial: float = 1.0, device: object = None
    ) -> None:
        initial = checks.number("initial", initial, checks.POSITIVE)
        super().__init__(initial, checks.number("target", target, checks.POSITIVE), device)

    def step(
        self, state: CoefficientState[Array], kl: float | Array
    ) -> tuple[CoefficientState[Array], Array]:
        """The next state and its coefficient."""
        return self._step(state, kl)

    def update(self, kl: float | Array) -> float:
        """Take one step, and return the new coefficient. An error leaves the state alone."""
        return self._commit(self.step, kl)

    def _move(
        self, call: Call[object], level: Array, value: Array, *rest: object
    ) -> tuple[Array, Array]:
        xp = call.xp
        lowered = xp.where(value < self.target / 1.5, level / 2, level)
        level = kinks.clip(
            xp, xp.where(value > 1.5 * self.target, level * 2, lowered), _SMALLEST, _LARGEST
        )
        return level, level
