"""Running `check_function` on each of an adapter's entries."""

import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial, wraps
from typing import Any

from rlnn_conformance.foreign import protocols
from rlnn_conformance.foreign.function_checks import check_function
from rlnn_conformance.peers.adapter import Entry, NotAuditable
from rlnn_conformance.peers.catalogue import peer_called
from rlnn_conformance.peers.outcomes import Audit, Outcome
from rlnn_conformance.running.report import Result
from rlnn_core import ArgumentValueError, Loss
from rlnn_core.arguments import checks
from rlnn_core.errors import suggestion

_EXAMPLES = 12
_CHANCES = 6
"""A function whose first so many calls all raise is taken not to fit its adapter."""
_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # rlnn's own plugin is no part of verl, and flash-attn takes no CPU tensor.
    "VERL_USE_EXTERNAL_PLUGINS": "none",
    "VERL_DISABLE_FLASH_ATTN_CE": "1",
}


def audit(
    peer: str,
    *,
    select: str | Iterable[str] | None = None,
    seed: int = 0,
    examples: int = _EXAMPLES,
    strict: bool = False,
    progress: Callable[[Audit], object] | None = None,
) -> Audit:
    """Check the functions of the installed library `peer`, such as `"trl"`, on the CPU.

    `select` has patterns over its functions' names and their specs. `progress` is given the audit
    so far, at the start and after each function. The other options are `check_function`'s.
    """
    checks.whole_number("examples", examples, least=1)
    checks.whole_number("seed", seed)
    known = peer_called(peer)
    version, entries = known.version(), known.entries()
    chosen = selected(entries, select)
    so_far = Audit(known.name, version, known.pinned, (), len(chosen), len(entries))
    tell = progress or (lambda _: None)
    tell(so_far)
    for entry in chosen:
        with _offline_and_quiet():
            outcome = _examine(known.name, entry, seed=seed, examples=examples, strict=strict)
        tell(so_far := replace(so_far, outcomes=(*so_far.outcomes, outcome)))
    return so_far


def adapted(peer: str, function: str) -> Callable[..., Any]:
    """One of an audit's functions, as `check_function` and `reproduce` take it."""
    entries = {entry.name: entry for entry in peer_called(peer).entries()}
    if function not in entries:
        raise ArgumentValueError(f"{peer} has no {function!r}; {suggestion(function, entries)}")
    try:
        with _offline_and_quiet():
            return _bound(entries[function])
    except NotAuditable as error:
        raise ArgumentValueError(str(error)) from error


def selected(entries: Sequence[Entry], select: str | Iterable[str] | None) -> list[Entry]:
    def matches(entry: Entry, pattern: str) -> bool:
        names = (entry.name, entry.name.partition("/")[0], entry.spec)
        return any(fnmatchcase(name, pattern) for name in names)

    patterns = [select] if isinstance(select, str) else list(select or ["*"])
    for pattern in patterns:
        if not any(matches(entry, pattern) for entry in entries):
            hint = suggestion(pattern, (entry.name for entry in entries))
            raise ArgumentValueError(f"select {pattern!r} matches no function; {hint}")
    return [entry for entry in entries if any(matches(entry, pattern) for pattern in patterns)]


@contextmanager
def _offline_and_quiet() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in _ENVIRONMENT}
    os.environ.update(_ENVIRONMENT)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def _bound(entry: Entry) -> Callable[..., Any]:
    call = partial(entry.call, entry.load(entry.address))
    if entry.spec in protocols.NAMES:
        return wraps(call)(lambda *arrays: Loss(call(*arrays), {}))
    return call


def _is_misfit(error: Exception) -> bool:
    """Whether it says that a name or a signature has changed, whatever the numbers."""
    if isinstance(error, TypeError):
        return any(words in str(error) for words in ("keyword argument", "positional argument"))
    return isinstance(error, AttributeError | ImportError | KeyError)


def _watched(entry: Entry) -> Callable[..., Any]:
    """Its adapted function, which gives up once it is plain that the peer does not fit."""
    call = _bound(entry)
    chances: float = _CHANCES

    @wraps(call)
    def watched(*arguments: Any, **keywords: Any) -> Any:
        nonlocal chances
        try:
            outputs = call(*arguments, **keywords)
        except Exception as error:
            # Once it has worked, a missing key comes of the input, such as an empty buffer.
            if _is_misfit(error) and not (isinstance(error, KeyError) and chances == math.inf):
                raise NotAuditable(f"it does not fit the adapter ({error!r})") from error
            if (chances := chances - 1) <= 0:
                raise NotAuditable(f"it raises on every input ({error!r})") from error
            raise
        chances = math.inf
        return outputs

    watched.__name__ = watched.__qualname__ = entry.name
    return watched


def _examine(peer: str, entry: Entry, **options: Any) -> Outcome:
    outcome = partial(Outcome, entry.name, entry.spec, entry.address)
    try:
        report = check_function(
            _watched(entry), entry.spec, engine=entry.engine, convention=entry.convention, **options
        )
    except NotAuditable as error:
        return outcome(None, str(error))
    results = tuple(_replayable(result, peer, entry) for result in report.results)
    return outcome(replace(report, results=results), entry.note)


def _replayable(result: Result, peer: str, entry: Entry) -> Result:
    if not result.snippet:
        return result
    lines = (
        "from rlnn_conformance.peers import adapted",
        f"fn = adapted({peer!r}, {entry.name!r})",
    )
    return replace(result, snippet="\n".join([*lines, result.snippet]))
