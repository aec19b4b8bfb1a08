"""Checking a whole backend."""

import math
import multiprocessing
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache
from typing import Any

from rlnn_conformance import runner
from rlnn_conformance.backend import Backend, BackendLike, checks_of, find
from rlnn_conformance.check import Check
from rlnn_conformance.replay import snippet
from rlnn_conformance.report import Report, Result
from rlnn_core import ArgumentValueError, checks

# Neighbouring checks run the same operations, which each worker must compile for itself.
_CHECKS_PER_TASK = 80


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
) -> Report:
    """Run the suite on a backend: its name, its module, `module:engine`, or an `Engine`.

    `select` and the keys of `expected_failures` are patterns over a check's id, subject, promise,
    family or level. An expected failure needs a reason, and fails if it passes. `generate_code`
    runs the framework's full compiler, where otherwise it only traces. `device` is by default
    the best. More `workers` are fresh processes. `progress` is told how many checks are done, and
    of how many.
    """
    checks.whole_number("examples", examples, least=1)
    checks.whole_number("seed", seed)
    found, excuses = find(backend), expected_failures or {}
    device = found.engine.device_name(device)
    everything = checks_of(found, generate_code=generate_code)
    runner.require_reasons(everything, excuses)
    chosen = runner.selected(everything, select)
    jobs = [(check, device, examples, seed, runner.excuse(check, excuses)) for check in chosen]
    if checks.whole_number("workers", workers, least=1) == 1:
        outcomes: Iterator[Result] = (_judge(*job) for job in jobs)
    else:
        outcomes = _in_workers(found, jobs, generate_code, workers)
    results = []
    for result in outcomes:
        results.append(with_snippet(result, found, generate_code))
        if progress is not None:
            progress(len(results), len(chosen))
    place = "" if device.startswith("cpu") else f" on {device}"
    return Report(
        f"{found.engine.name} {found.engine.version()}{place}", tuple(results), examples, seed
    )


def with_snippet(result: Result, backend: Backend, generate_code: bool) -> Result:
    if result.status != "failed" or result.message.startswith("It passed"):
        return result
    arguments = {"engine": repr(backend.address) if backend.address else "engine"}
    if generate_code:
        arguments["generate_code"] = "True"
    return replace(result, snippet=snippet(result, arguments))


def _in_workers(
    backend: Backend,
    jobs: list[tuple[Check, str, int, int, str | None]],
    generate_code: bool,
    workers: int,
) -> Iterator[Result]:
    if backend.address is None:
        raise ArgumentValueError(
            "workers cannot share an engine object; name it as 'module:engine'"
        )
    tasks = [(backend.address, generate_code, check.id, *rest) for check, *rest in jobs]
    chunk = min(_CHECKS_PER_TASK, math.ceil(len(tasks) / workers))
    # Spawned, since a fork of a process with a framework's threads can hang.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
    try:
        yield from pool.map(_judge_by_id, *zip(*tasks, strict=True), chunksize=chunk)
    finally:
        pool.shutdown(cancel_futures=True)


def _judge(check: Check, device: str, examples: int, seed: int, reason: str | None) -> Result:
    with check.subject.engine.on_device(device):
        return runner.judge(check, examples, seed, reason=reason)


def _judge_by_id(address: str, generate_code: bool, check: str, *job: Any) -> Result:
    return _judge(_worker_checks(address, generate_code)[check], *job)


@cache
def _worker_checks(address: str, generate_code: bool) -> dict[str, Check]:
    backend = find(address)
    if not generate_code:
        backend.engine.tune_for_tiny_arrays()
    return {check.id: check for check in checks_of(backend, generate_code=generate_code)}
