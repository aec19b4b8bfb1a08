"""Running checks, and finding the smallest input that breaks one."""

import math
import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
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

from rlnn_conformance.inputs.strategies import SHAPES, Draw, HypothesisDraw, Shape, UniformDraw
from rlnn_conformance.running.causes import traced
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.real_inputs import only_shape, real_draws, replayed, subject_for
from rlnn_conformance.running.report import SHOWN, Report, Result, Status
from rlnn_conformance.running.tested_range import Range, merged, range_of
from rlnn_conformance.running.verdicts import Gravity, gravest, weigh
from rlnn_conformance.running.violation import Violation
from rlnn_core import ArgumentTypeError, ArgumentValueError
from rlnn_core.engine.registry import preferring
from rlnn_core.errors import suggestion

DEFAULT_EXAMPLES = 12
_SEARCH_FOR_SMALLER = 60
# Counts and not seconds, so that one seed always gives the same report.
_MOST_SHRINKS = 300
_MOST_REDRAWS = 2
"""Budgets of examples that may replace those lost to a refusal or an edge."""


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


def require_callbacks(**callbacks: object) -> None:
    for name, callback in callbacks.items():
        if callback is not None and not callable(callback):
            raise ArgumentTypeError(f"{name} must be a function, got {callback!r}")


def excuse(check: Check, expected_failures: Mapping[str, str]) -> str | None:
    return next(
        (why for pattern, why in expected_failures.items() if matches(check, pattern)), None
    )


def judge(
    check: Check, examples: int, seed: int, *, reason: str | None = None, strict: bool = False
) -> Result:
    """Run `check`. With a `reason` it must fail or warn, and if `strict` a warning fails."""
    prop, family = check.prop, check.subject.spec.family
    skipped = Result(check.id, family, prop.level, prop.promise, "skipped")
    if lack := check.unavailable():
        return replace(skipped, message=lack)
    search = Search(check, enough=Gravity.WARNING if reason else gravest(check))
    violation = search.run(examples, seed)
    passed = replace(skipped, status="passed", tested=merged(search.ranges))
    if violation is None:
        if reason is None:
            return passed
        message = f"It passed, but was expected to fail: {reason}"
        return replace(passed, status="failed", message=message)
    if reason is not None:
        return replace(passed, status="expected failure", message=reason)
    gravity, cause = weigh(check, violation)
    status: Status = "failed" if strict or gravity > Gravity.WARNING else "warning"
    draws = tuple(violation.draws)
    return replace(passed, status=status, message=str(violation), draws=draws, cause=cause)


def concluded(report: Report, checks: Iterable[Check]) -> Report:
    """`report` with each failure traced to its cause, and those that it shows made small."""
    by_id = {check.id: check for check in checks}
    report = replace(report, results=traced(report.results), complete=True)
    small = {
        result.check: shrunk(by_id[result.check], result, report.seed)
        for result, _ in report.findings[:SHOWN]
    }
    return replace(report, results=tuple(small.get(each.check, each) for each in report.results))


def shrunk(check: Check, result: Result, seed: int) -> Result:
    """A failure on the smallest input found that fails from the same cause."""
    if result.status != "failed" or not result.cause:
        return result
    smaller = _smallest(check, result.draws, result.cause, seed)
    if smaller is None:
        return result
    return replace(result, message=str(smaller), draws=tuple(smaller.draws))


def find_violation(
    check: Check, examples: int, seed: int, *, shrink: bool = True
) -> Violation | None:
    found = Search(check, enough=gravest(check)).run(examples, seed)
    if found is None or not shrink:
        return found
    return _smallest(check, found.draws, weigh(check, found).cause, seed) or found


class Search:
    """Tries examples until one is grave `enough`, and keeps the first of the gravest it meets."""

    def __init__(
        self,
        check: Check,
        *,
        enough: Gravity,
        overlooks: Callable[[Violation], bool] = lambda violation: False,
    ) -> None:
        self._check, self._enough, self._overlooks = check, enough, overlooks
        self._found: dict[Gravity, Violation] = {}
        self._lost = 0
        self.ranges: list[Range] = []

    def run(self, examples: int, seed: int) -> Violation | None:
        check, prop = self._check, self._check.prop
        seed = _seed_of(check, seed)
        effort = check.subject.spec.effort if prop.shrinks else 1
        budget = max(1, math.ceil(examples * prop.share * effort))
        searched = budget // 4 if _is_searchable(check) else 0
        shape = only_shape(check.subject, examples)
        _ = (
            any(map(self._ends_on, self._uniform_draws(budget - searched, seed, shape)))
            or (searched and _with_hypothesis(self._ends_on, searched, seed, shape))
            or any(map(self._ends_on, real_draws(check, examples, seed)))
        )
        return self._found[max(self._found)] if self._found else None

    def _uniform_draws(self, count: int, seed: int, shape: Shape | None) -> Iterator[Draw]:
        rng, made = np.random.default_rng(seed), 0
        spare = _MOST_REDRAWS * count if self._check.prop.share > 0 else 0
        while made < count + min(self._lost, spare):
            made += 1
            yield UniformDraw(rng, shape)

    def _ends_on(self, draw: Draw) -> bool:
        try:
            attempt(self._check, draw)
        except Violation as violation:
            gravity = weigh(self._check, violation).gravity
            if not (overlooked := self._overlooks(violation)):
                self._found.setdefault(gravity, violation)
            if overlooked or gravity < self._enough:
                # A hardening is met only after the example has passed all that is required.
                self._lost += violation.hardening is None
                return False
            self.ranges.append(range_of(draw.cases))
            return True
        self.ranges.append(range_of(draw.cases))
        return False


def is_real(draws: Sequence[int | str]) -> bool:
    """Whether a history is that of an input of real size."""
    return list(draws[:1]) == ["real"]


def _noting(fused: Callable[..., Any], served: list[str], name: str, *rest: Any) -> Any:
    if (outputs := fused(name, *rest)) is not None:
        served.append(name)
    return outputs


def attempt(check: Check, draw: Draw) -> None:
    """One example. Any error is a `Violation`, which remembers the draws that led to it."""
    try:
        engine, subject = check.subject.engine, subject_for(check.subject, draw)
        with preferring(engine), engine.on_device(None), np.errstate(all="ignore"):
            served: list[str] = []
            with mock.patch.object(engine, "fused", partial(_noting, engine.fused, served)):
                check.prop.body(subject, draw)
            if served:  # The shared maths, which a kernel has hidden, serves other devices.
                with mock.patch.object(engine, "fused", lambda *_: None):  # noqa: PT008
                    check.prop.body(subject, replayed(draw.history))
    except HypothesisException:
        raise
    except Violation as violation:
        violation.draws = draw.history
        raise
    except Exception as error:
        wrapped = Violation(f"it raised {type(error).__name__}: {error}")
        wrapped.draws = draw.history
        raise wrapped from error


def _seed_of(check: Check, seed: int) -> int:
    return zlib.crc32(f"{seed} {check.id}".encode())


def _is_searchable(check: Check) -> bool:
    return check.prop.shrinks and check.prop.share > 0


class _EnoughShrinkingError(BaseException):
    """Not an `Exception`, which Hypothesis would take for one more failure to shrink."""


def _smallest(check: Check, draws: Sequence[int | str], cause: str, seed: int) -> Violation | None:
    if not _is_searchable(check) or is_real(draws):
        return None
    found: list[Violation] = []
    shrinks = 0

    def fails_alike(draw: Draw) -> bool:
        nonlocal shrinks
        shrinks += bool(found)
        if shrinks > _MOST_SHRINKS:
            raise _EnoughShrinkingError
        try:
            attempt(check, draw)
        except Violation as violation:
            if weigh(check, violation).cause == cause:
                found.append(violation)
                return True
        return False

    # Hypothesis seldom shrinks a shape, since that shifts every later draw.
    with suppress(_EnoughShrinkingError):
        for at, shape in enumerate(SHAPES):
            _with_hypothesis(
                fails_alike, _SEARCH_FOR_SMALLER, _seed_of(check, seed) + at, shape, shrink=True
            )
            if found:
                break
    return found[-1] if found else None


class _ExampleFailedError(Exception):
    pass


def _with_hypothesis(
    fails: Callable[[Draw], bool],
    examples: int,
    seed: int,
    shape: Shape | None,
    *,
    shrink: bool = False,
) -> bool:
    """Whether any of Hypothesis's examples fails. With `shrink`, it then tries smaller ones."""
    # Hypothesis would otherwise leave a folder of caches wherever the user stands.
    os.environ.setdefault("HYPOTHESIS_STORAGE_DIRECTORY", os.path.join(gettempdir(), "hypothesis"))
    failed = False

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
        nonlocal failed
        if fails(HypothesisDraw(data, shape)):
            failed = True
            raise _ExampleFailedError

    with suppress(_ExampleFailedError, HypothesisException):  # Also one that fails only at times.
        holds()
    return failed
