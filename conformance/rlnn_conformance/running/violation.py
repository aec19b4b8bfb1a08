"""How a check ends when it does not pass."""

from typing import Any

import numpy as np

from rlnn_conformance.inputs.strategies import Case
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.origins import origin_of

_MOST_PRINTED = 200


class Violation(AssertionError):
    """A promise was broken. `case` is the input, and `got` and `expected` the two values."""

    def __init__(
        self, what: str, case: Case | None = None, got: Any = None, expected: Any = None
    ) -> None:
        super().__init__(what)
        self.what, self.case, self.got, self.expected = what, case, got, expected
        self.draws: list[int | str] = []
        self.wrong: Table | None = None
        """Which elements of `got` are out of tolerance, where that is known."""
        self.hardening: str | None = None
        """Set where someone's own function may do without this: the guard that it lacks."""

    def __str__(self) -> str:
        lines = [self.what]
        if origin := origin_of(self.__cause__):
            lines += [f"  at {origin.place}", *([f"    {origin.source}"] if origin.source else [])]
        lines += ["Input:"] if self.case else []
        lines += [f"  {name} = {_shown(value, repr)}" for name, value in (self.case or {}).items()]
        if self.got is not None:
            lines.append(f"Got:      {_shown(self.got, str)}")
        if self.expected is not None:
            lines.append(f"Expected: {_shown(self.expected, str)}")
        return "\n".join([*lines, *self._worst_element()])

    def _worst_element(self) -> list[str]:
        """For arrays too large to print: how many elements are wrong, and the worst of them."""
        got, expected = self.got, self.expected
        if not (_is_large(got) and _is_large(expected) and got.shape == expected.shape):
            return []
        with np.errstate(all="ignore"):
            error = np.nan_to_num(np.abs(got.astype(float) - expected), nan=np.inf)
        error[(got == expected) | (np.isnan(got) & np.isnan(expected))] = 0.0
        lines = []
        if self.wrong is not None and self.wrong.shape == got.shape:
            error[~self.wrong] = 0.0
            first = _index(int(np.argmax(self.wrong)), got.shape)
            lines.append(f"Wrong:    {self.wrong.sum():,} of {got.size:,}, the first at {first}")
        at = _index(int(np.argmax(error)), got.shape)
        lines.append(
            f"Worst:    at {at}, got {got[tuple(at)]:.9g} and expected {expected[tuple(at)]:.9g}"
        )
        there = [
            f"{name} = {float(x[tuple(at)]):.9g}"
            for name, x in (self.case or {}).items()
            if isinstance(x, np.ndarray) and x.shape == got.shape
        ]
        return lines + [f"          where {', '.join(there)}"] * bool(there)


def _index(flat: int, shape: tuple[int, ...]) -> list[int]:
    return [int(i) for i in np.unravel_index(flat, shape)]


def _is_large(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.size > _MOST_PRINTED


def _shown(value: Any, form: Any) -> str:
    if not _is_large(value):
        return str(form(value.tolist() if hasattr(value, "tolist") else value))
    facts = [f"an array of shape {value.shape}"]
    if value.dtype == bool:
        return f"{facts[0]}, with {value.sum():,} true"
    finite = value[np.isfinite(value)]
    if finite.size:
        facts.append(f"from {finite.min():.6g} to {finite.max():.6g}")
    if finite.size < value.size:
        facts.append(f"with {value.size - finite.size:,} not finite")
    return ", ".join(facts)
