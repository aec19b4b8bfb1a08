"""Ball arithmetic: each exact value comes with a radius, within which a float program may land.

Every input and every operation adds its rounding to the radius, so a radius is wide just where the
formula is badly conditioned. A ball also remembers how it was made, which gives its gradient.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlnn_conformance.oracle.tables import Table


class Rounding(NamedTuple):
    """What one operation may add to an error."""

    relative: float
    absolute: float
    """Below this, a result may be flushed to 0."""


EXACT = Rounding(0.0, 0.0)
# Library functions are less exact than arithmetic. MLX's exp is the least.
_TRANSCENDENTAL = 4.0

Pull: TypeAlias = Callable[["Ball"], "Ball"]
"""From the gradient for a result, to the gradient for one of its operands."""


@dataclass(frozen=True)
class Truth:
    """A comparison, and where rounding could turn it the other way."""

    holds: Table
    unsure: Table

    def __invert__(self) -> Truth:
        return Truth(~self.holds, self.unsure)

    def __and__(self, other: Truth | Table) -> Truth:
        other = _as_truth(other)
        possible = (self.holds | self.unsure) & (other.holds | other.unsure)
        return Truth(self.holds & other.holds, possible & (self.unsure | other.unsure))

    def __or__(self, other: Truth | Table) -> Truth:
        return ~(~self & ~_as_truth(other))


def _as_truth(condition: Truth | Table) -> Truth:
    return condition if isinstance(condition, Truth) else Truth(condition, np.zeros((), bool))


class Ball:
    __array_ufunc__ = None  # So that `array * ball` comes here.

    def __init__(
        self, value: Any, radius: Any, rounding: Rounding, *sources: tuple[Ball, Pull]
    ) -> None:
        self.value: Table = np.asarray(value)
        self.radius: Table = np.asarray(radius)
        if self.radius.shape != self.value.shape:
            self.radius = np.broadcast_to(self.radius, self.value.shape)
        self.rounding = rounding
        self.sources = [(source, pull) for source, pull in sources if source.varies]
        self.varies: bool = bool(self.sources)

    @classmethod
    def around(cls, value: Any, rounding: Rounding, *, varies: bool = False) -> Ball:
        """An input. A sound program may give the exact answer for one that is a rounding away."""
        value = np.asarray(value, float)
        ball = cls(value, np.where(np.isinf(value), 0, np.abs(value)) * rounding.relative, rounding)
        ball.varies = varies
        return ball

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def held(self) -> Ball:
        """The same, as a constant."""
        return Ball(self.value, self.radius, self.rounding) if self.varies else self

    def made_from(self, *sources: tuple[Ball, Pull]) -> Ball:
        return Ball(self.value, self.radius, self.rounding, *sources)

    def beside(self, other: Number) -> Ball:
        return other if isinstance(other, Ball) else Ball.around(other, self.rounding)

    def widened(self, extra: Table | float) -> Ball:
        return Ball(self.value, self.radius + extra, self.rounding, (self, lambda g: g))

    def rounded(self, value: Table, carried: Table, *sources: Any, times: float = 1.0) -> Ball:
        """The result of an operation, whose operands' radii came to `carried`."""
        radius = np.abs(value)
        radius *= times * self.rounding.relative
        radius += carried
        radius += self.rounding.absolute
        # An unbounded radius times 0 is NaN, which a later comparison would take for no doubt.
        return Ball(value, np.fmin(radius, np.inf), self.rounding, *sources)

    def moved(self, move: Callable[[Table], Table], pull: Pull | None = None) -> Ball:
        """Rearranged, which rounds nothing. Without `pull`, the result is a constant."""
        sources = [] if pull is None else [(self, pull)]
        return Ball(move(self.value), move(self.radius), self.rounding, *sources)

    def reshape(self, shape: tuple[int, ...]) -> Ball:
        return self.moved(lambda x: x.reshape(shape), lambda g: g.reshape(self.shape))

    def unsqueezed(self, axis: int = -1) -> Ball:
        return self.reshape(np.expand_dims(self.value, axis).shape)

    def broadcast_to(self, shape: tuple[int, ...]) -> Ball:
        return self.moved(lambda x: np.broadcast_to(x, shape), lambda g: g)

    def __neg__(self) -> Ball:
        return Ball(-self.value, self.radius, self.rounding, (self, lambda g: -g))

    def __add__(self, other: Number) -> Ball:
        other = self.beside(other)
        sources = (self, lambda g: g), (other, lambda g: g)
        return self.rounded(self.value + other.value, self.radius + other.radius, *sources)

    def __sub__(self, other: Number) -> Ball:
        return self + -self.beside(other)

    def __mul__(self, other: Number) -> Ball:
        a, b = self, self.beside(other)
        carried = np.abs(a.value) * b.radius + a.radius * (np.abs(b.value) + b.radius)
        sources = (a, lambda g: g * b.held), (b, lambda g: g * a.held)
        return self.rounded(a.value * b.value, carried, *sources)

    def __truediv__(self, other: Number) -> Ball:
        a, b = self, self.beside(other)
        value, least = a.value / b.value, np.maximum(np.abs(b.value) - b.radius, 0)
        carried = (a.radius + np.abs(value) * b.radius) / least
        result = self.rounded(value, carried)
        return result.made_from((a, lambda g: g / b.held), (b, lambda g: -(g / b.held) * result))

    def __radd__(self, other: Number) -> Ball:
        return self + other

    def __rsub__(self, other: Number) -> Ball:
        return -self + other

    def __rmul__(self, other: Number) -> Ball:
        return self * other

    def __rtruediv__(self, other: Number) -> Ball:
        return self.beside(other) / self

    def __abs__(self) -> Ball:
        return maximum(self, -self)

    def __gt__(self, other: Number) -> Truth:  # type: ignore[misc]
        other = self.beside(other)
        gap = self.value - other.value
        return Truth(gap > 0, ~(np.abs(gap) > self.radius + other.radius) & np.isfinite(gap))

    def __lt__(self, other: Number) -> Truth:  # type: ignore[misc]
        return self.beside(other) > self


Number: TypeAlias = Ball | Table | float


def enclosed(x: Any, rounding: Rounding, *, varies: bool = False) -> Any:
    """A ball for an array of floats, and anything else as it is."""
    is_floats = isinstance(x, np.ndarray) and x.dtype.kind == "f"
    return Ball.around(x, rounding, varies=varies) if is_floats else x


def exactly(formula: Callable[..., Any]) -> Callable[..., Any]:
    """`formula` on plain arrays, for its values alone."""

    def plain(*args: Any, **kwargs: Any) -> Any:
        with np.errstate(all="ignore"):
            result = formula(
                *(enclosed(x, EXACT) for x in args),
                **{name: enclosed(x, EXACT) for name, x in kwargs.items()},
            )
        if isinstance(result, tuple):
            return tuple(getattr(x, "value", x) for x in result)
        return getattr(result, "value", result)

    return plain


def where(condition: Truth | Table, a: Number, b: Number) -> Ball:
    """One of `a` and `b` is a ball. Where the condition is unsure, either is right."""
    a = a if isinstance(a, Ball) else b.beside(a)  # type: ignore[union-attr]
    b, truth = a.beside(b), _as_truth(condition)
    radius = np.where(truth.holds, a.radius, b.radius)
    if truth.unsure.any():
        either = np.maximum(a.radius, b.radius) + np.abs(a.value - b.value)
        radius = np.where(truth.unsure, either, radius)
    sources = (a, lambda g: where(truth, g, 0.0)), (b, lambda g: where(truth, 0.0, g))
    return Ball(np.where(truth.holds, a.value, b.value), radius, a.rounding, *sources)


def indicator(truth: Truth, like: Ball) -> Ball:
    return Ball(truth.holds * 1.0, truth.unsure * 1.0, like.rounding)


def minimum(a: Ball, b: Number) -> Ball:
    return where(a > b, b, a)


def maximum(a: Ball, b: Number) -> Ball:
    return where(a < b, b, a)


def clip(x: Ball, low: Number, high: Number) -> Ball:
    return minimum(maximum(x, low), high)


def square(x: Ball) -> Ball:
    return x * x


def _rising(x: Ball, function: Callable[[Table], Table], slope: Callable[[Ball], Ball]) -> Ball:
    """An increasing function, whose `slope` is given in terms of its result."""
    value = function(x.value)
    carried = np.maximum(function(x.value + x.radius) - value, value - function(x.value - x.radius))
    result = x.rounded(value, carried, times=_TRANSCENDENTAL)
    return result.made_from((x, lambda g: g * slope(result)))


def exp(x: Ball) -> Ball:
    # From the top of the ball down, since its centre may underflow while its radius overflows.
    carried = np.exp(x.value + x.radius) * -np.expm1(-x.radius)
    result = x.rounded(np.exp(x.value), carried, times=_TRANSCENDENTAL)
    return result.made_from((x, lambda g: g * result))


def expm1(x: Ball) -> Ball:
    return _rising(x, np.expm1, lambda y: y + 1)


def log(x: Ball) -> Ball:
    return _rising(x, lambda v: np.log(np.maximum(v, 0)), lambda _: 1 / x.held)


def sqrt(x: Ball) -> Ball:
    return _rising(x, lambda v: np.sqrt(np.maximum(v, 0)), lambda y: 0.5 / y)


def tanh(x: Ball) -> Ball:
    return _rising(x, np.tanh, lambda y: 1 - y * y)


def sigmoid(x: Ball) -> Ball:
    return _rising(x, lambda v: 1 / (1 + np.exp(-v)), lambda y: y * (1 - y))
