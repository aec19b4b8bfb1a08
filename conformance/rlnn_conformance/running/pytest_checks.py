"""The suite as parameters of another project's test."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from rlnn_conformance.properties import namespace
from rlnn_conformance.running import runner
from rlnn_conformance.running.backend import Backend, BackendLike, checks_of, find
from rlnn_conformance.running.backend_checks import waits_for_a_name, with_snippet
from rlnn_conformance.running.check import Check


def parametrize_with_checks(
    *backends: BackendLike,
    examples: int = runner.DEFAULT_EXAMPLES,
    seed: int = 0,
    select: str | Iterable[str] | None = None,
    expected_failures: Mapping[str, str] | None = None,
    generate_code: bool = False,
) -> Any:
    """A pytest mark that gives a test's `check` argument each check in turn, to call.

    The options are those of `check_backend`. A check that the engine cannot take is skipped.
    """
    import pytest

    def run(check: Check, backend: Backend, names_checked: bool) -> None:
        result = runner.judge(check, examples, seed)
        if result.status == "passed":
            return
        if not runner.excuse(check, excuses):
            if names_checked and waits_for_a_name(result):
                pytest.skip(namespace.CAUSE)
            result = runner.shrunk(check, result, seed)
        pytest.fail(str(with_snippet(result, backend, generate_code)), pytrace=False)

    parameters, excuses = [], expected_failures or {}
    for backend in map(find, backends):
        everything = checks_of(backend, generate_code=generate_code)
        runner.require_reasons(everything, excuses)

        chosen = runner.selected(everything, select)
        names_checked = any(check.prop is namespace.has_every_name for check in chosen)
        for check in chosen:
            marks = []
            if lack := check.unavailable():
                marks.append(pytest.mark.skip(reason=lack))
            if reason := runner.excuse(check, excuses):
                marks.append(pytest.mark.xfail(reason=reason, strict=True))
            name = f"{backend.engine.name}-{check.id}"
            parameters.append(
                pytest.param(partial(run, check, backend, names_checked), id=name, marks=marks)
            )
    return pytest.mark.parametrize("check", parameters)
