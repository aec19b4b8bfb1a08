"""Checking someone's own function, and explaining what is found."""

import sys
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from rlnn_conformance.foreign import subject as foreign
from rlnn_conformance.foreign.convention_search import ConventionSearch
from rlnn_conformance.foreign.conventions import Declared
from rlnn_conformance.foreign.dialect import NONEMPTY_MASK
from rlnn_conformance.inputs.degenerate import EMPTY_MASK
from rlnn_conformance.running import runner
from rlnn_conformance.running.backend import Backend, BackendLike, find
from rlnn_conformance.running.causes import extended
from rlnn_conformance.running.replay import snippet
from rlnn_conformance.running.report import Report, Result
from rlnn_conformance.running.verdicts import not_finite_on
from rlnn_core.arguments import checks

# One function can afford more than each of a backend's.
_EXAMPLES = 40


def check_function(
    fn: Any,
    spec: str,
    *,
    engine: BackendLike,
    seed: int = 0,
    examples: int = _EXAMPLES,
    convention: Declared = None,
    names: Mapping[str, str] | None = None,
    strict: bool = False,
    select: str | Iterable[str] | None = None,
    expected_failures: Mapping[str, str] | None = None,
    watch: Callable[[Report], None] | None = None,
) -> Report:
    """Test `fn`, which is called like the rlnn function named by `spec`, on `engine`'s arrays.

    It is tested without the options that it lacks. `spec` may also name one of rlnn's classes, for
    a class or instance with the same formula, or one of the four protocols, for an instance with
    any. `convention` declares where it differs from rlnn on purpose: the names of conventions or
    of a preset, a bound such as `"clamp(rewards, -10, 10)"`, or a dict of rlnn's options. `names`
    maps rlnn's names for arguments to its own, where they are not matched unaided.

    A wrong value, or a wrong gradient for a trained input, fails. Hardening that it does without,
    such as detaching a constant, is a warning unless `strict`, and so is refusing a degenerate
    batch. A warning satisfies `expected_failures`. The other options are those of `check_backend`.
    """
    checks.whole_number("examples", examples, least=1)
    checks.whole_number("seed", seed)
    runner.require_callbacks(watch=watch)
    backend, excuses = find(engine), expected_failures or {}
    subject = foreign.subject_of(fn, spec, backend, convention, names)
    everything = foreign.checks_of(subject)
    runner.require_reasons(everything, excuses)
    with_snippet = partial(
        _with_snippet, fn=fn, backend=backend, options={"convention": convention, "names": names}
    )
    title = f"{_name_of(fn)} as {spec} on {backend.engine.name}"
    report = Report(
        title, (), examples, seed, subject.notes, complete=False, available=len(everything)
    )
    done = []
    for check in runner.selected(everything, select):
        reason = runner.excuse(check, excuses)
        done.append(runner.judge(check, examples, seed, reason=reason, strict=strict))
        report = extended(report, with_snippet(done[-1]))
        if watch is not None:
            watch(report)
    if any(result.cause == not_finite_on(EMPTY_MASK) for result in report.failures):
        note = (
            "An empty mask must give 0: divide by at least 1. If no caller can pass one, declare "
            f"convention={NONEMPTY_MASK!r}."
        )
        report = replace(report, notes=(*report.notes, note))
    if wrong := [r for r in report.failures if r.check.endswith("_match_oracle") and r.cause]:
        make = partial(foreign.subject_of, fn, spec, backend, names=names)
        found, note = ConventionSearch(subject, make, convention, examples, seed).explain(wrong)
        report = replace(report, notes=(*report.notes, note), conventions=found)
    report = runner.concluded(replace(report, results=tuple(done)), everything)
    return replace(report, results=tuple(map(with_snippet, report.results)))


def _name_of(fn: Any) -> str:
    while isinstance(fn, partial):
        fn = fn.func
    return str(getattr(fn, "__qualname__", type(fn).__qualname__))


def _with_snippet(result: Result, fn: Any, backend: Backend, options: Mapping[str, Any]) -> Result:
    if result.status not in ("failed", "warning") or result.message.startswith("It passed"):
        return result
    module, name = getattr(fn, "__module__", None), getattr(fn, "__name__", "")
    importable = getattr(sys.modules.get(module or ""), name, None) is fn
    arguments = {
        "engine": repr(backend.address) if backend.address else "engine",
        "fn": name if importable else "fn",
    }
    arguments |= {option: repr(value) for option, value in options.items() if value is not None}
    imports = [f"from {module} import {name}"] if importable and module != "__main__" else []
    return replace(result, snippet=snippet(result, arguments, imports))
