"""Where an exception came from, and whether its author meant it."""

import dis
import linecache
import sys
from collections.abc import Iterator
from types import TracebackType
from typing import NamedTuple

_FRAMEWORKS = frozenset(
    {"torch", "jax", "jaxlib", "mlx", "numpy", "array_api_compat", "array_api_strict", "autograd"}
)
_RLNN = frozenset({"rlnn_core", "rlnn_torch", "rlnn_jax", "rlnn_mlx"})
_SUITE = "rlnn_conformance"


class Origin(NamedTuple):
    place: str
    source: str


def origin_of(error: BaseException | None) -> Origin | None:
    """The deepest line of the user's own code that `error` passed through, or else of rlnn's."""
    steps = [
        step
        for step in _steps(error)
        if _package(step) not in {*_FRAMEWORKS, *sys.stdlib_module_names, _SUITE}
    ]
    own = [step for step in steps if _package(step) not in _RLNN] or steps
    if not own:
        return None
    code, line = own[-1].tb_frame.f_code, own[-1].tb_lineno
    source = linecache.getline(code.co_filename, line).strip()
    return Origin(f"{code.co_filename}:{line}, in {code.co_name}", source)


def is_deliberate(error: BaseException | None) -> bool:
    """Whether the code under test itself raised a `ValueError`, or failed an `assert`."""
    meant = isinstance(error, (ValueError, AssertionError))
    steps = list(_steps(error))
    if not meant or not steps or _package(steps[-1]) in {*_FRAMEWORKS, *sys.stdlib_module_names}:
        return False
    # An error from compiled code also ends in its caller's frame, but at a call or an operator.
    last = steps[-1]
    return dis.opname[last.tb_frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"


def chain_of(error: BaseException | None) -> Iterator[BaseException]:
    """`error`, and then each error that led to it."""
    seen: set[int] = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def _steps(error: BaseException | None) -> Iterator[TracebackType]:
    step = None if error is None else error.__traceback__
    while step is not None:
        yield step
        step = step.tb_next


def _package(step: TracebackType) -> str:
    return str(step.tb_frame.f_globals.get("__name__")).partition(".")[0]
