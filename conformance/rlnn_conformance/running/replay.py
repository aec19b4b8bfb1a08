"""Running one failing example again."""

from collections.abc import Mapping, Sequence
from typing import Any

from rlnn_conformance.foreign import subject as foreign
from rlnn_conformance.foreign.conventions import Declared
from rlnn_conformance.running import runner
from rlnn_conformance.running.backend import BackendLike, checks_of, find
from rlnn_conformance.running.real_inputs import replayed
from rlnn_conformance.running.report import Result


def reproduce(
    check: str,
    draws: Sequence[int | str],
    *,
    engine: BackendLike,
    fn: Any = None,
    convention: Declared = None,
    names: Mapping[str, str] | None = None,
    generate_code: bool = False,
) -> None:
    """Run the one example that a report's snippet names. Raises `AssertionError` while it fails."""
    backend = find(engine)
    if fn is None:
        checks = checks_of(backend, generate_code=generate_code)
    else:
        checks = foreign.checks_of(
            foreign.subject_of(fn, check.partition(".")[0], backend, convention, names)
        )
    runner.attempt(runner.selected(checks, check)[0], replayed(draws))


def snippet(result: Result, arguments: Mapping[str, str], imports: Sequence[str] = ()) -> str:
    keywords = ", ".join(f"{name}={source}" for name, source in arguments.items())
    call = f"reproduce({result.check!r}, {list(result.draws)!r}, {keywords})"
    return "\n".join([*imports, "from rlnn_conformance import reproduce", call])
