"""How much a broken promise matters, and what caused it."""

from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from rlnn_conformance.foreign.dialect import FINITE_LOGITS, NO_SINGLETONS, NONEMPTY_MASK
from rlnn_conformance.inputs.degenerate import (
    EMPTY_MASK,
    GROUP_OF_ONE,
    LONE_VALUE,
    RULED_OUT,
    degeneracy,
    has_ruled_out_logit,
)
from rlnn_conformance.inputs.strategies import floats_of
from rlnn_conformance.properties import namespace
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.compare import differs
from rlnn_conformance.running.origins import is_deliberate, origin_of
from rlnn_conformance.running.violation import Violation
from rlnn_conformance.spec import Spec


class Gravity(IntEnum):
    """The search goes on past the lighter two, since they could hide a graver fault."""

    WARNING = 0
    AT_AN_EDGE = 1
    """A failure, but only as a NaN, an inf or an error on a degenerate batch."""
    FAULT = 2


class Verdict(NamedTuple):
    gravity: Gravity
    cause: str
    """Equal for violations that share a cause. It is the check's id where no more is known."""


_OVERFLOW = "it has no bound on log-ratios, so exp overflows"
_HARDENING = {
    "constants_get_no_gradient": "it does not detach an input that is constant in use",
    "huge_log_ratios": _OVERFLOW,
    "huge_log_ratios_in_gradients": _OVERFLOW,
}
_DECLARED_AWAY = {
    EMPTY_MASK: NONEMPTY_MASK,
    LONE_VALUE: NO_SINGLETONS,
    GROUP_OF_ONE: NO_SINGLETONS,
    RULED_OUT: FINITE_LOGITS,
}
_SQUARE_OVERFLOWS = float(np.finfo("float32").max) ** 0.5
_ROUNDING = "rounding shows where values are equal, or nearly so"
_OVERWRITES = "it writes to an input"
_TORCH_ON_OVERWRITING = ("in-place operation", "inplace operation")


def gravest(check: Check) -> Gravity:
    """The worst that a violation of `check` can be."""
    advised = check.prop.foreign == "advised" or check.prop.name in _HARDENING
    return Gravity.WARNING if check.subject.foreign and advised else Gravity.FAULT


def weigh(check: Check, violation: Violation) -> Verdict:
    """A backend is held to every promise. Someone's own function may do without some."""
    subject, error = check.subject, violation.__cause__
    if check.prop is namespace.has_every_name or namespace.is_to_blame(subject.engine, error):
        return Verdict(Gravity.FAULT, namespace.CAUSE)
    raised = None if error is None else _raised(error)
    if not subject.foreign:
        return Verdict(Gravity.FAULT, raised or check.id)
    case, worst = violation.case or {}, gravest(check)
    edge = degeneracy(subject.spec, case)
    if edge and is_deliberate(error):
        return Verdict(Gravity.WARNING, f"it refuses a degenerate batch: {raised}")
    if hardening := violation.hardening or (None if raised else _HARDENING.get(check.prop.name)):
        return Verdict(Gravity.WARNING, hardening)
    if raised and any(words in str(error) for words in _TORCH_ON_OVERWRITING):
        return Verdict(worst, _OVERWRITES)
    if check.prop.name == "inputs_are_left_unchanged" and not raised:
        return Verdict(worst, _OVERWRITES)
    if not raised and _is_spoilt_by_a_logit(check, violation, edge):
        edge = RULED_OUT
    dialect = getattr(subject, "dialect", None)
    if dialect is not None and _DECLARED_AWAY.get(edge or "") in dialect.manners:
        return Verdict(Gravity.WARNING, f"it is declared never to meet {edge}")
    if not (raised or edge == RULED_OUT or _is_not_finite(violation.got, violation.expected)):
        if check.prop.name == "stated_values" and _is_only_rounding(subject.spec, violation):
            return Verdict(Gravity.WARNING, _ROUNDING)
        return Verdict(worst, check.id)
    if not raised and _overflows_only_when_huge(violation):
        return Verdict(Gravity.WARNING, "it overflows where the right answer is beyond 1e19")
    if edge is None:
        return Verdict(worst, raised or check.id)
    return Verdict(min(worst, Gravity.AT_AN_EDGE), raised or not_finite_on(edge))


def not_finite_on(edge: str) -> str:
    return f"it gives NaN or inf for {edge}"


def _is_spoilt_by_a_logit(check: Check, violation: Violation, edge: str | None) -> bool:
    case, got, expected = violation.case or {}, violation.got, violation.expected
    if has_ruled_out_logit(case) and _is_not_finite(got, expected):
        return edge != EMPTY_MASK or bool(np.isfinite(got).any())  # 0/0 would spoil them all.
    # It was compared with its own NaN, from before the masked logits were replaced.
    replaced = "logits" in case and check.prop.name.startswith("masked_values_change")
    return replaced and _is_not_finite(expected, got)


def _overflows_only_when_huge(violation: Violation) -> bool:
    if violation.wrong is None:
        return False
    got, expected = violation.got[violation.wrong], violation.expected[violation.wrong]
    return bool(np.all(~np.isfinite(got) & (np.abs(expected) > _SQUARE_OVERFLOWS)))


def _is_only_rounding(spec: Spec, violation: Violation) -> bool:
    """Whether a stated deviation from a mean is missed by no more than any other may be."""
    case, got = violation.case, violation.got
    centres = spec.name == "whiten" or "groups" in spec.traits
    if not (centres and case and isinstance(got, np.ndarray)):
        return False
    ball = spec.bounds(case)[0]
    largest = max(np.abs(x).max(initial=0.0) for x in floats_of(case).values())
    # The oracle gives a constant group exactly 0, though the group's own mean is rounded.
    allowed = np.maximum(ball.radius, 2 * ball.rounding.relative * largest)
    return got.shape == ball.shape and not differs(got, ball.value, allowed)


def _raised(error: BaseException) -> str:
    origin = origin_of(error)
    where = f"at {origin.place}" if origin else f"({str(error).partition(chr(10))[0]})"
    return f"it raises {type(error).__name__} {where}"


def _is_not_finite(got: Any, expected: Any) -> bool:
    """Whether `got` has a NaN or an inf where a number was expected."""
    if not isinstance(got, (np.ndarray, np.generic)) or got.dtype.kind != "f":
        return False
    broken = ~np.isfinite(got)
    if isinstance(expected, np.ndarray) and expected.shape == got.shape:
        broken = broken & np.isfinite(expected)
    return bool(broken.any())
