"""Running checks, and finding the smallest input that breaks one."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import partial
from tempfile import gettempdir
from typing import Any
from unittest import mock

import hypothesis
import numpy as np
from hypothesis import HealthCheck, Phase, Verbosity
from hypothesis import strategies as st
from hypothesis.errors import HypothesisException

from rlnn_conformance.check import Check
from rlnn_conformance.real_inputs import real_draws, replayed
from rlnn_conformance.report import Result, Status
from rlnn_conformance.strategies import (
    SHAPES,
    Draw,
    HypothesisDraw,
    Shape,
    UniformDraw,
)
from rlnn_conformance.violation import Violation
from rlnn_core import ArgumentValueError
from rlnn_core.errors import suggestion
from rlnn_core.registry import preferring

DEFAULT_EXAMPLES = 12
_SEARCH_FOR_SMALLER = 60


def matches(check: Check, pattern: str) -> bool:
    """A pattern is a check's id, subject, promise, family or level, with `*` for anything."""
    spec = check.subject.spec
    names = (check.id, spec.name, spec.family, check.prop.name, check.prop.level)
    return any(fnmatchcase(name, pattern) for name in names)


def selected(checks: Sequence[Check], select: str | Iterable[str] | None) -> list[Check]:
    patterns = [select] if isinstance(select, str) else list(select or ["*"])
    require_matches("select", checks, patterns)
    return [check for check in checks if any(matches(check, pattern) for pattern in patterns)]


def require_matches(argument: str, checks: Sequence[Check], patterns: Iterable[str]) -> None:
    for pattern in patterns:
        if not any(matches(check, pattern) for check in checks):
            names = dict.fromkeys(check.subject.spec.name for check in checks)
            hint = suggestion(pattern, names if len(names) > 1 else (c.prop.name for c in checks))
            raise ArgumentValueError(f"{argument} {pattern!r} matches no check; {hint}")


def require_reasons(checks: Sequence[Check], expected_failures: Mapping[str, str]) -> None:
    if not isinstance(expected_failures, Mapping) or not all(
        isinstance(reason, str) and reason.strip() for reason in expected_failures.values()
    ):
        raise ArgumentValueError(
            "expected_failures must give a reason for each, as {check: reason}"
        )
    require_matches("expected_failures", checks, expected_failures)


def excuse(check: Check, expected_failures: Mapping[str, str]) -> str | None:
    return next(
        (why for pattern, why in expected_failures.items() if matches(check, pattern)), None
    )


def judge(
    check: Check, examples: int, seed: int, *, reason: str | None = None, advisory: bool = False
) -> Result:
    """Run `check`. With a `reason` it must fail, and an `advisory` one can at worst warn."""

    def result(status: Status, message: str = "", draws: Sequence[int | str] = ()) -> Result:
        prop, family = check.prop, check.subject.spec.family
        return Result(check.id, family, prop.level, prop.promise, status, message, tuple(draws))

    if lack := check.unavailable():
        return result("skipped", lack)
    violation = find_violation(check, examples, seed, shrink=reason is None)
    if violation is None:
        if reason is not None:
            return result("failed", f"It passed, but was expected to fail: {reason}")
        return result("passed")
    if reason is not None:
        return result("expected failure", reason)
    return result("warning" if advisory else "failed", str(violation), violation.draws)


def find_violation(
    check: Check, examples: int, seed: int, *, shrink: bool = True
) -> Violation | None:
    prop = check.prop
    seed = zlib.crc32(f"{seed} {check.id}".encode())
    budget = max(
        1, math.ceil(examples * prop.share * (check.subject.spec.effort if prop.shrinks else 1))
    )
    searchable = prop.shrinks and prop.share > 0
    searched = budget // 4 if searchable else 0
    rng = np.random.default_rng(seed)
    try:
        for _ in range(budget - searched):
            attempt(check, UniformDraw(rng))
        found = _search(check, searched, seed, shrink=False) if searched else None
        for draw in real_draws(check, examples, seed) if found is None else ():
            attempt(check, draw)
    except Violation as violation:
        found = violation
    if found is None or not (shrink and searchable):
        return found
    # Hypothesis seldom shrinks a shape, since that shifts every later draw.
    smaller = (
        _search(check, _SEARCH_FOR_SMALLER, seed + at, shrink=True, shape=shape)
        for at, shape in enumerate(SHAPES)
    )
    return next(filter(None, smaller), found)


def _noting(fused: Callable[..., Any], served: list[str], name: str, *rest: Any) -> Any:
    if (outputs := fused(name, *rest)) is not None:
        served.append(name)
    return outputs


def attempt(check: Check, draw: Draw) -> None:
    """One example. Any error is a `Violation`, which remembers the draws that led to it."""
    try:
        engine = check.subject.engine
        with preferring(engine), engine.on_device(None), np.errstate(all="ignore"):
            served: list[str] = []
            with mock.patch.object(engine, "fused", partial(_noting, engine.fused, served)):
                check.prop.body(check.subject, draw)
            if served:  # The shared maths, which a kernel has hidden, serves other devices.
                with mock.patch.object(engine, "fused", lambda *_: None):  # noqa: PT008
                    check.prop.body(check.subject, replayed(draw.history))
    except HypothesisException:
        raise
    except Violation as violation:
        violation.draws = draw.history
        raise
    except Exception as error:
        wrapped = Violation(f"it raised {type(error).__name__}: {error}")
        wrapped.draws = draw.history
        raise wrapped from error


def _search(
    check: Check, examples: int, seed: int, *, shrink: bool, shape: Shape | None = None
) -> Violation | None:
    # Hypothesis would otherwise leave a folder of caches wherever the user stands.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", os.path.join(gettempdir(), "hypothesis"))
    found: list[Violation] = []

    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=examples,
        database=None,
        deadline=None,
        phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
        report_multiple_bugs=False,
        suppress_health_check=list(HealthCheck),
        verbosity=Verbosity.quiet,
    )
    @hypothesis.given(st.data())
    def holds(data: st.DataObject) -> None:
        try:
            attempt(check, HypothesisDraw(data, shape))
        except Violation as violation:
            found.append(violation)
            raise

    try:
        holds()
    except (Violation, HypothesisException):  # Also a subject that fails only at times.
        return found[-1] if found else None
    return None
