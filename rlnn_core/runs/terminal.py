"""Output that cannot end a run. Ctrl-C also kills the `tee` that a run is piped into."""

import os
import sys
from contextlib import suppress
from typing import Any

from rlnn_core.ranks import is_follower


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
            stream.write(text)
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
