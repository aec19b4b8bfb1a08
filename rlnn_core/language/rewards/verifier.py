"""Asking math-verify whether two formulas are equal, in a process of its own.

A formula such as 9^{9^{9^9}} never finishes. math-verify's own time limit is a signal, which works
only on the main thread and cannot end a long step in C. A process can always be ended.
"""

import atexit
import json
import logging
import os
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

from rlnn_core.errors import RewardError

CPU_SECONDS = 3.0
"""For one comparison. It is the processor's time, so that a busy machine changes no score."""
_WALL_SECONDS = 60.0
_START_SECONDS = 300.0
_log = logging.getLogger("rlnn")


@lru_cache(maxsize=2**14)
def verified(given: str, right: str) -> bool:
    verdict = _verifier(os.getpid()).ask(given, right)
    if verdict is None:
        _log.warning(
            "the math reward ran out of time or memory comparing %.60r with %.60r, and gives 0",
            *(given, right),
        )
    return bool(verdict)


class _Verifier:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def ask(self, given: str, right: str) -> bool | None:
        """None if the comparison did not finish."""
        with self._lock:
            try:
                if self._process is None or self._process.poll() is not None:
                    self._start()
                line = self._exchange([given, right, CPU_SECONDS], _WALL_SECONDS)
            except BaseException:  # Or its late verdict would answer the next question.
                self.stop()
                raise
            if not line:
                self.stop()
            verdict: bool | None = json.loads(line or "null")
            return verdict

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.kill()
            with suppress(OSError, ValueError):
                process.communicate()

    def _start(self) -> None:
        self.stop()
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("verifier_process.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, map(str, sys.path)))},
            start_new_session=True,  # Ctrl-C lets the update finish, and that needs its scores.
        )
        verdict = json.loads(self._exchange([r"\frac{x}{2}", "x/2", 0], _START_SECONDS) or "null")
        if verdict is not True:
            raise RewardError(f"the math reward cannot start math-verify: {verdict or 'it died'}")

    def _exchange(self, question: list[object], seconds: float) -> bytes:
        process = self._process
        assert process is not None
        assert process.stdin is not None
        assert process.stdout is not None
        timer = threading.Timer(seconds, process.kill)
        timer.daemon = True
        timer.start()
        try:
            with suppress(OSError):
                process.stdin.write(json.dumps(question).encode() + b"\n")
                process.stdin.flush()
            return process.stdout.readline()
        finally:
            timer.cancel()


@cache
def _verifier(pid: int) -> _Verifier:
    """One for each process, as a fork must not share its parent's pipes."""
    verifier = _Verifier()
    atexit.register(verifier.stop)
    return verifier
