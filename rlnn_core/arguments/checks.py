"""Checks on settings: Python numbers and named choices."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard

import numpy as np

from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, suggestion


class Shaped(Protocol):
    """An array of any framework."""

    @property
    def shape(self) -> Sequence[int]: ...


class Range(NamedTuple):
    """The values that a setting may take."""

    low: float
    high: float
    wording: str
    open_low: bool = False
    open_high: bool = False

    def holds(self, value: float) -> bool:
        """Whether `value` is inside. NaN never is."""
        above = value > self.low if self.open_low else value >= self.low
        return above and (value < self.high if self.open_high else value <= self.high)


UNIT = Range(0.0, 1.0, "in [0, 1]")
BELOW_ONE = Range(0.0, 1.0, "in [0, 1)", open_high=True)
FINITE = Range(-math.inf, math.inf, "finite", open_low=True, open_high=True)
NON_NEGATIVE = Range(0.0, math.inf, "finite and at least 0", open_high=True)
POSITIVE = Range(0.0, math.inf, "finite and above 0", open_low=True, open_high=True)
POSITIVE_LIMIT = Range(0.0, math.inf, "above 0 (inf for no limit)", open_low=True)
LIMIT = Range(0.0, math.inf, "at least 0 (inf for no limit)")


def has_shape(value: object) -> TypeGuard[Shaped]:
    """Not `isinstance`, which is slow for a protocol and misses what a tracer forwards."""
    return hasattr(value, "shape")


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, (float, int, np.floating, np.integer)) and not isinstance(value, bool)


def is_exactly(value: object, number: float) -> bool:
    """Whether a checked setting is this number. An array never is, as reading it would wait."""
    return isinstance(value, float) and value == number


def number(name: str, value: object, allowed: Range) -> float:
    """`value` as a Python float, which unlike a NumPy one never widens an array."""
    if type(value) is not float and not is_number(value):
        raise ArgumentTypeError(f"{name} must be a number, got {value!r}")
    if not allowed.holds(value):
        raise ArgumentValueError(f"{name} must be {allowed.wording}, got {value}")
    return float(value)


def setting(name: str, value: object, allowed: Range) -> None:
    """Check a stored setting now. An array, as a schedule gives, is checked when it is used."""
    if isinstance(value, np.ndarray):
        value = value[()]
    if is_number(value) or not has_shape(value):
        number(name, value, allowed)


def settings(holder: object, **ranges: Range) -> None:
    for name, allowed in ranges.items():
        setting(name, getattr(holder, name), allowed)


def whole_number(
    name: str, value: object, *, least: int | None = 0, most: int | None = None
) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, np.integer)):
        raise ArgumentTypeError(
            f"{name} must be a whole number, got {value!r}; under jax.jit, make it static"
        )
    if least is not None and value < least:
        raise ArgumentValueError(f"{name} must be at least {least}, got {value}")
    if most is not None and value > most:
        raise ArgumentValueError(f"{name} must be at most {most}, got {value}")
    return value if isinstance(value, int) else int(value)


def sequence(name: str, value: object) -> list[Any]:
    if not isinstance(value, (list, tuple)):
        raise ArgumentTypeError(f"{name} must be a list or tuple of numbers, got {value!r}")
    return list(value)


def switch(name: str, value: object) -> bool:
    if not isinstance(value, (bool, np.bool_)):
        raise ArgumentTypeError(
            f"{name} must be True or False, got {value!r}; under jax.jit, make it static"
        )
    return bool(value)


def choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ArgumentValueError(f"{name} cannot be {value!r}; {suggestion(str(value), choices)}")
