"""The forms that a stage's `unfreeze_epoch` may take."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import TypeAlias

from rlnn_core.arguments import checks
from rlnn_core.errors import ConfigError, RlnnError

PHASES = ("update", "fetch", "joint", "all")
_Switch: TypeAlias = int | tuple[int, float]


def read_schedule(given: object) -> int | str | Callable[[int], object] | tuple[_Switch, ...]:
    """An epoch, a function or its name, or four switches: each an epoch, or (epoch, rate)."""
    if callable(given):
        return _of_an_epoch(given)
    if isinstance(given, str) and ":" in given:
        return given
    if checks.is_number(given):
        return _epoch(given)
    if not isinstance(given, list | tuple) or len(given) != len(PHASES):
        raise ConfigError(
            f"unfreeze_epoch cannot be {given!r}: give an epoch, a function as module:function, or "
            f"the four epochs at which {', '.join(PHASES)} begin"
        )
    switches = (*map(_switch, given[:-1]), _epoch(given[-1]))
    epochs = [switch[0] if isinstance(switch, tuple) else switch for switch in switches]
    if epochs != sorted(epochs):
        raise ConfigError(f"unfreeze_epoch's epochs must not fall, got {epochs}")
    return switches


def _of_an_epoch(function: Callable[[int], object]) -> Callable[[int], object]:
    """Only its signature is checked, as a call might change what it later returns."""
    try:
        with suppress(ValueError):  # It has no signature.
            inspect.signature(function).bind(0)
    except TypeError as error:
        raise ConfigError(f"unfreeze_epoch's function must take just the epoch: {error}") from None
    return function


def _switch(given: object) -> _Switch:
    if not isinstance(given, list | tuple):
        return _epoch(given)
    if len(given) != 2 or not checks.is_number(given[1]) or not checks.NON_NEGATIVE.holds(given[1]):
        raise ConfigError(f"unfreeze_epoch holds {given!r}, where [epoch, rate] was expected")
    return _epoch(given[0]), float(given[1])


def _epoch(given: object) -> int:
    try:
        return checks.whole_number("", given)
    except RlnnError:
        raise ConfigError(f"unfreeze_epoch holds {given!r}, which is no epoch") from None
