"""Output that cannot end a run, nor command the terminal.

Ctrl-C also kills the `tee` that a run is piped into.
"""

import os
import re
import sys
from contextlib import suppress
from typing import Any

from rlnn_core.ranks import is_follower

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With each control character spelt out, but for tabs and newlines."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


class _Forgiving:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> object:
        return getattr(getattr(sys, self._name), attribute)

    def write(self, text: str) -> None:
        if is_follower():
            return
        stream = getattr(sys, self._name)
        try:
            # A progress bar starts each line with a carriage return.
            stream.write("\r" + printable(text[1:]) if text[:1] == "\r" else printable(text))
            stream.flush()
        except OSError:
            with suppress(OSError), open(os.devnull, "w") as nowhere:
                os.dup2(nowhere.fileno(), stream.fileno())

    def flush(self) -> None:
        self.write("")


class _Terminal:
    out: Any = _Forgiving("stdout")
    err: Any = _Forgiving("stderr")


TERMINAL = _Terminal()
