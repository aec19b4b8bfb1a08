"""Judging outputs and gradients."""

from collections.abc import Mapping

import numpy as np

from rlnn_conformance import tolerances
from rlnn_conformance.inputs.strategies import Case, Draw, arrays_of
from rlnn_conformance.oracle.balls import Ball
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation


def length_of(case: Case) -> int:
    return max((array.size for array in arrays_of(case).values()), default=1)


def misses(got: Table, expected: Table, allowed: Table | float) -> Table:
    """Where `got` is too far off. No tolerance admits a NaN or an inf for a number."""
    got, expected = got.astype(float), expected.astype(float)
    with np.errstate(invalid="ignore"):
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        gap = np.abs(got - expected)
        return np.asarray(~same & (~np.isfinite(gap) | (gap > allowed)))


def differs(got: Table, expected: Table, allowed: Table | float) -> bool:
    return bool(misses(got, expected, allowed).any())


def _expect_within(
    what: str, how: str, case: Case, got: Table, expected: Table, allowed: Table | float
) -> None:
    if got.shape != expected.shape:
        raise Violation(f"{what} has the wrong shape{how}", case, got.shape, expected.shape)
    if (wrong := misses(got, expected, allowed)).any():
        violation = Violation(f"{what} is wrong{how}", case, got, expected)
        violation.wrong = wrong
        raise violation


def expect_close(
    what: str, case: Case, got: Table, expected: Table, slack: Table | float = 0.0
) -> None:
    allowed = tolerances.allowance(expected.astype(float), "float32", length_of(case)) + slack
    _expect_within(what, "", case, got, expected, allowed)


def expect_outputs(
    subject: Subject,
    case: Case,
    got: list[Table],
    expected: list[Table] | None = None,
    *,
    dtype: str = "float32",
    how: str = "",
    shown: Case | None = None,
) -> None:
    """Require `got` to match `expected`, by default the oracle's outputs for `case`."""
    names, shown = subject.spec.outputs, shown or case
    balls = subject.spec.bounds(case, dtype)
    if len(got) != len(expected or balls):
        raise Violation(f"it must return {', '.join(names)}", shown, len(got), len(names))
    for i, name in enumerate(names):
        target, allowed = balls[i].value, balls[i].radius
        if expected is not None and not np.array_equal(expected[i], target):
            # Another float result, which has its own error, and maybe its own formula.
            target, fits = expected[i], expected[i].shape == target.shape
            plain = tolerances.allowance(target.astype(float), dtype, length_of(case))
            allowed = np.asarray(plain + (2 * allowed if fits else 0))
        _expect_within(name, how, shown, got[i], target, allowed)


def _weights_for(outputs: list[Table], draw: Draw) -> list[Table]:
    return [
        np.asarray(1.0 + draw.moderate(output.shape) / 4) if output.dtype.kind == "f" else output
        for output in outputs
    ]


def draw_weights(subject: Subject, case: Case, draw: Draw) -> list[Table]:
    """A non-zero weight for each float output: a plain sum would let errors cancel."""
    return _weights_for(subject.spec.expected(case), draw)


def expect_gradient(
    subject: Subject,
    case: Case,
    name: str,
    weights: list[Table],
    got: Table,
    *,
    how: str = "",
    shown: Case | None = None,
) -> None:
    """Require the gradient of Σ weights · outputs. At a kink, either side's slope is right."""
    _, backward = subject.spec.traced(case, [name])
    _expect_gradients({name: got}, backward(weights), shown or case, how)


def expect_gradients(subject: Subject, case: Case, draw: Draw) -> None:
    """`expect_gradient` for each of the case's variables."""
    names = subject.variables(case)
    outputs, backward = subject.spec.traced(case, names)
    weights = _weights_for(outputs, draw)
    got = {name: subject.gradient(case, name, weights) for name in names}
    _expect_gradients(got, backward(weights), case, "")


def _expect_gradients(
    got: Mapping[str, Table], balls: Mapping[str, Ball], case: Case, how: str
) -> None:
    for name, ball in balls.items():
        _expect_within(f"the gradient for {name}", how, case, got[name], ball.value, ball.radius)
