"""Turning Ctrl-C, SIGTERM or a closed terminal into a request to stop at the next safe point."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_STDERR = 2
_HANG_UP: signal.Signals | None = getattr(signal, "SIGHUP", None)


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
        if _HANG_UP in usual:  # A closing terminal and its shell each send one.
            signal.signal(_HANG_UP, signal.SIG_IGN)
        # Unbuffered, since this may have cut into a print.
        with suppress(OSError):
            os.write(_STDERR, b"\nrlnn: saving after this step; interrupt again to quit at once\n")
        stop()

    if threading.current_thread() is threading.main_thread():
        numbers = {signal.SIGINT, signal.SIGTERM}
        if _HANG_UP is not None and signal.getsignal(_HANG_UP) != signal.SIG_IGN:  # As by nohup.
            numbers.add(_HANG_UP)
        usual = {number: signal.signal(number, on_signal) for number in numbers}
    try:
        yield caught
    finally:
        restore()
