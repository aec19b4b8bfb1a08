"""The script that `verifier.py` starts. It answers each line of JSON with one, until input ends."""

import json
import re
import signal
import sys
from contextlib import suppress
from typing import Any

_MOST_BYTES = 4 << 30
_RELATIVE_TOLERANCE = 1e-5


class _OutOfTime(BaseException):
    """Not an `Exception`, which math-verify would swallow."""


def main() -> None:
    verdicts, sys.stdout = sys.stdout, sys.stderr
    try:
        _forbid_code()
        import math_verify  # noqa: F401
    except Exception as error:
        print(json.dumps(repr(error)), file=verdicts, flush=True)
        return
    with suppress(ImportError, ValueError, OSError):
        import resource

        resource.setrlimit(resource.RLIMIT_AS, (_MOST_BYTES, _MOST_BYTES))
    for line in sys.stdin:
        given, right, seconds = json.loads(line)
        try:
            _limit_time(seconds)
            verdict: bool | None = _equal(given, right)
        except (_OutOfTime, MemoryError):
            verdict = None
        except Exception:  # It is not a formula.
            verdict = False
        finally:
            _limit_time(0)
        print(json.dumps(verdict), file=verdicts, flush=True)


def _forbid_code() -> None:
    """SymPy passes any string that it is given to `eval`. Here only a number or a name may go."""
    from sympy.parsing import sympy_parser

    usual = sympy_parser.stringify_expr

    def guarded(text: str, *rest: Any) -> Any:
        if not re.fullmatch(r"[-+\d.eE/ ]+|[a-zA-Z]\w*", text):
            raise ValueError(f"{text!r} is not evaluated")
        return usual(text, *rest)

    sympy_parser.stringify_expr = guarded


def _limit_time(seconds: float) -> None:
    """The first timer raises. If Python never gets to run it, the second ends the process."""

    def give_up(*_: object) -> None:
        raise _OutOfTime

    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGVTALRM, give_up)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        signal.setitimer(signal.ITIMER_PROF, 1.5 * seconds)


def _equal(given: str, right: str) -> bool:
    from math_verify import verify

    ours, theirs = _parsed(given), _parsed(right)
    if not verify(theirs, ours, timeout_seconds=None, allow_set_relation_comp=True):
        return False
    # math-verify rounds to six places, where all small numbers are equal.
    if all(getattr(x, "is_number", False) and x.is_finite for x in (ours, theirs)):
        # A formula that is 0 evaluates to some tiny number.
        floor = 1e-100 if ours == 0 or theirs == 0 else 0
        ours, theirs = ours.doit().evalf(30), theirs.doit().evalf(30)
        return bool(abs(ours - theirs) <= _RELATIVE_TOLERANCE * abs(theirs) + floor)
    return True


def _parsed(latex: str) -> Any:
    """All of the text, where math-verify's search would settle for a piece of it."""
    from latex2sympy2_extended import NormalizationConfig, normalize_latex
    from math_verify.parser import parse_latex_cached

    # Its list of units has t, c, m and "more", and it drops any closing text, such as "million".
    config = NormalizationConfig(units=False, malformed_operators=True, nits=True, boxed="none")
    return parse_latex_cached(normalize_latex(latex, config))


if __name__ == "__main__":
    main()
