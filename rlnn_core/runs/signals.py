"""Turning Ctrl-C, or a scheduler's SIGTERM, into a request to stop at the next safe point."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_STDERR = 2


@contextmanager
def stopping_gently(stop: Callable[[], None]) -> Iterator[list[int]]:
    """Yields a list that gains the signal's number. A second signal acts as it usually does."""
    caught: list[int] = []
    usual: dict[signal.Signals, Callable[[int, FrameType | None], object] | int | None] = {}

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, handler)

    def on_signal(number: int, frame: object) -> None:
        caught.append(number)
        restore()
        stop()
        # Unbuffered, since this may have cut into a print.
        with suppress(OSError):
            os.write(_STDERR, b"\nrlnn: saving after this step; interrupt again to quit at once\n")

    if threading.current_thread() is threading.main_thread():
        usual = {n: signal.signal(n, on_signal) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield caught
    finally:
        restore()
