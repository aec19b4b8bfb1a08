"""Checking a whole backend."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

from rlnn_conformance.properties import namespace
from rlnn_conformance.running import runner
from rlnn_conformance.running.backend import Backend, BackendLike, checks_of, find
from rlnn_conformance.running.causes import extended
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.replay import snippet
from rlnn_conformance.running.report import Report, Result
from rlnn_conformance.running.workers import Job, in_workers, judged
from rlnn_core.arguments import checks


def check_backend(
    backend: BackendLike,
    *,
    examples: int = runner.DEFAULT_EXAMPLES,
    seed: int = 0,
    select: str | Iterable[str] | None = None,
    expected_failures: Mapping[str, str] | None = None,
    generate_code: bool = False,
    device: str | None = None,
    workers: int = 1,
    progress: Callable[[int, int], None] | None = None,
    watch: Callable[[Report], None] | None = None,
) -> Report:
    """Run the suite on a backend: its name, its module, `module:engine`, or an `Engine`.

    `select` and the keys of `expected_failures` are patterns over a check's id, subject, promise,
    family or level. An expected failure needs a reason, and fails if it passes. `generate_code`
    runs the framework's full compiler, where otherwise it only traces. `device` is by default
    the best. More `workers` are fresh processes. `progress` is told how many checks are done, and
    of how many. `watch` is given the incomplete report after each check, with the newest last.
    """
    checks.whole_number("examples", examples, least=1)
    checks.whole_number("seed", seed)
    checks.whole_number("workers", workers, least=1)
    runner.require_callbacks(progress=progress, watch=watch)
    found, excuses = find(backend), expected_failures or {}
    device = found.engine.device_name(device)
    everything = checks_of(found, generate_code=generate_code)
    runner.require_reasons(everything, excuses)
    chosen = runner.selected(everything, select)
    place = "" if device.startswith("cpu") else f" on {device}"
    subject = f"{found.engine.name} {found.engine.version()}{place}"
    report = Report(subject, (), examples, seed, complete=False, available=len(everything))

    def job(check: Check) -> Job:
        return Job(check.id, device, examples, seed, runner.excuse(check, excuses))

    def outcomes() -> Iterator[Result]:
        names, rest = everything[0], [check for check in chosen if check is not everything[0]]
        # A selection is told of a missing name only if it needs that name.
        untold = [judged(names, job(names))]
        if len(rest) < len(chosen):
            yield untold.pop()
        if workers == 1 or not rest:
            results: Iterable[Result] = (judged(check, job(check)) for check in rest)
        else:
            results = in_workers(found, [job(check) for check in rest], generate_code, workers)
        for result in results:
            if waits_for_a_name(result):
                yield from untold
                untold.clear()
                result = replace(
                    result, status="skipped", message=namespace.CAUSE, draws=(), cause=""
                )
            yield result

    done = []
    for result in outcomes():
        done.append(newest := with_snippet(result, found, generate_code))
        report = extended(report, newest)
        if watch is not None:
            watch(report)
        if progress is not None:
            progress(min(len(done), len(chosen)), len(chosen))
    order = {check.id: at for at, check in enumerate(everything)}
    in_order = tuple(sorted(done, key=lambda result: order[result.check]))
    with found.engine.on_device(device):
        report = runner.concluded(replace(report, results=in_order), everything)
    return replace(
        report, results=tuple(with_snippet(each, found, generate_code) for each in report.results)
    )


def waits_for_a_name(result: Result) -> bool:
    """Whether a check could not run for want of a name, which the namespace's check reports."""
    return result.cause == namespace.CAUSE and not result.check.startswith("namespace.")


def with_snippet(result: Result, backend: Backend, generate_code: bool) -> Result:
    if result.status != "failed" or result.message.startswith("It passed"):
        return result
    arguments = {"engine": repr(backend.address) if backend.address else "engine"}
    if generate_code:
        arguments["generate_code"] = "True"
    return replace(result, snippet=snippet(result, arguments))
