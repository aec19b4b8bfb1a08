"""Running a backend's checks in other processes, with each result sent back as it comes."""

import gc
import math
import multiprocessing
import os
import queue
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from typing import Any, NamedTuple

from rlnn_conformance.running import runner
from rlnn_conformance.running.backend import Backend, checks_of, find
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.report import Result
from rlnn_core import ArgumentValueError

# Neighbouring checks run the same operations, which each worker must compile for itself.
_CHECKS_PER_TASK = 80
_POLL_SECONDS = 0.2
# A compiler's caches hold millions of objects, which each full collection would walk.
_RARE_COLLECTIONS = (50_000, 20, 100)

_outbox: Any = None
"""In a worker, the queue that its results go to."""


class Job(NamedTuple):
    check: str
    device: str
    examples: int
    seed: int
    reason: str | None


def judged(check: Check, job: Job) -> Result:
    with check.subject.engine.on_device(job.device):
        return runner.judge(check, job.examples, job.seed, reason=job.reason)


def in_workers(
    backend: Backend, jobs: Sequence[Job], generate_code: bool, workers: int
) -> Iterator[Result]:
    """The results in the order in which they are done."""
    if backend.address is None:
        raise ArgumentValueError(
            "workers cannot share an engine object; name it as 'module:engine'"
        )
    size = min(_CHECKS_PER_TASK, math.ceil(len(jobs) / workers))
    # Spawned, since a fork of a process with a framework's threads can hang.
    context = multiprocessing.get_context("spawn")
    inbox = context.Queue()
    pool = ProcessPoolExecutor(workers, context, _start_worker, (inbox,))
    try:
        tasks = [
            pool.submit(_run_task, backend.address, generate_code, jobs[at : at + size])
            for at in range(0, len(jobs), size)
        ]
        left = len(jobs)
        while left:
            try:
                result = inbox.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                for task in tasks:
                    if task.done():
                        task.result()  # Raises if its worker failed or died.
            else:
                left -= 1
                yield result
    finally:
        pool.shutdown(cancel_futures=True)


def _start_worker(outbox: Any) -> None:
    global _outbox
    _outbox = outbox
    gc.set_threshold(*_RARE_COLLECTIONS)
    outbox.cancel_join_thread()  # Or it could not exit once the parent has stopped reading.
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    """A pool's workers would otherwise wait for ever after their parent is killed."""
    if (parent := multiprocessing.parent_process()) is not None:
        parent.join()
        os._exit(1)


def _run_task(address: str, generate_code: bool, jobs: Sequence[Job]) -> None:
    for job in jobs:
        _outbox.put(judged(_worker_checks(address, generate_code)[job.check], job))


@cache
def _worker_checks(address: str, generate_code: bool) -> dict[str, Check]:
    backend = find(address)
    if not generate_code:
        backend.engine.tune_for_tiny_arrays()
    return {check.id: check for check in checks_of(backend, generate_code=generate_code)}
