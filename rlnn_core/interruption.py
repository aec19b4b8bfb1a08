"""Giving up an update, for a launcher that kills its ranks soon after it signals them.

An update's prompts follow from its number, so one that has changed no weight can be made again.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import current_thread, main_thread


class Abandoned(BaseException):
    """No `Exception`, so that a reward's or a tool's own handlers let it pass."""


@dataclass
class _Interruption:
    is_requested: bool = False
    is_too_late: bool = True
    """False only from an update's start to its first change of a weight."""
    _is_anywhere: bool = False

    def request(self) -> None:
        """From a signal's handler."""
        self.is_requested = True
        if self._is_anywhere:
            self.check()

    def check(self) -> None:
        if self.is_requested and not self.is_too_late and current_thread() is main_thread():
            raise Abandoned

    @contextmanager
    def update(self) -> Iterator[None]:
        self.is_too_late = False
        try:
            yield
        finally:
            self.is_too_late = True

    @contextmanager
    def anywhere(self) -> Iterator[None]:
        """For work that changes no weight, and that waits for no other rank."""
        self.check()
        before = self._is_anywhere
        try:
            self._is_anywhere = before or current_thread() is main_thread()
            yield
        finally:
            self._is_anywhere = before


INTERRUPTION = _Interruption()
