"""Running a user's tools and environments, so that one that hangs cannot hang the run.

As in TRL, plain functions run one at a time and in order, and async ones all at once.
"""

import inspect
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import Any, TypeAlias

from rlnn_core.language.rewards import event_loop

Pending: TypeAlias = Callable[[], Any]
"""Waits for a call, and returns or raises as that did."""
_Work: TypeAlias = tuple[Callable[[], object], Future[Any]]


class TooSlowError(Exception):
    pass


class Runner:
    """Plain functions share one thread, since an object such as a database connection may belong
    to the thread that made it. Python cannot stop a thread, so one that hangs is left behind."""

    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._queue: SimpleQueue[_Work | None] | None = None

    def __reduce__(self) -> tuple[type, tuple[float]]:
        return Runner, (self._timeout,)

    def start(self, call: Callable[[], object], *, limited: bool = True) -> Pending:
        """A plain function does not run until it is waited for."""
        if inspect.iscoroutinefunction(call):

            async def started() -> object:
                return await call()

            return self._awaiting(started(), limited)
        return lambda: self._plainly(call, limited)

    def close(self) -> None:
        if self._queue is not None:
            self._queue.put(None)
        self._queue = None

    def _awaiting(self, awaitable: Any, limited: bool) -> Pending:
        future, since = event_loop.start(awaitable), time.monotonic()
        return lambda: self._result(future, since, limited)

    def _plainly(self, call: Callable[[], object], limited: bool) -> object:
        if self._queue is None:
            self._queue = SimpleQueue()
            threading.Thread(
                target=_serve, args=[self._queue], name="rlnn-tools", daemon=True
            ).start()
        future: Future[Any] = Future()
        self._queue.put((call, future))
        try:
            result = self._result(future, time.monotonic(), limited)
        except TooSlowError:
            self.close()
            raise
        return self._awaiting(result, limited)() if inspect.isawaitable(result) else result

    def _result(self, future: Future[Any], since: float, limited: bool) -> object:
        left = max(0.0, since + self._timeout - time.monotonic()) if limited else None
        if not wait([future], left).done:
            future.cancel()
            raise TooSlowError(f"there was no answer within {self._timeout:g} seconds")
        if isinstance(error := future.exception(), SystemExit):
            raise RuntimeError(f"it exited with {error.code!r}")
        return future.result()


def _serve(queue: SimpleQueue[_Work | None]) -> None:
    while (work := queue.get()) is not None:
        call, future = work
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(call())
            except BaseException as error:
                future.set_exception(error)
