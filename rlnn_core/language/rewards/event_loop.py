"""The one event loop that async rewards share.

A client or a semaphore belongs to the loop that first used it, so the loop lasts as long as the
process. It has its own thread, since the caller's may be running a loop already, as in a notebook.
"""

import asyncio
import os
import threading
from collections.abc import Awaitable
from concurrent.futures import Future
from contextlib import suppress
from typing import TypeVar

T = TypeVar("T")

_loops: dict[int, asyncio.AbstractEventLoop] = {}
"""By process, as a fork has none of its parent's threads."""
_lock = threading.Lock()


def start(awaitable: Awaitable[T]) -> Future[T]:
    async def result() -> T:
        return await awaitable

    with _lock:
        if (loop := _loops.get(os.getpid())) is None:
            loop = _loops[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=_run, args=[loop], name="rlnn-rewards", daemon=True).start()
    return asyncio.run_coroutine_threadsafe(result(), loop)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    asyncio.set_event_loop(loop)
    while True:
        # A reward that raises one of these stops the loop before its caller has been told.
        with suppress(SystemExit, KeyboardInterrupt):
            loop.run_forever()
