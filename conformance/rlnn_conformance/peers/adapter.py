"""What adapters are made of.

An adapter only moves rlnn's arguments into a peer's layout, and the result back. It does no
arithmetic that could cause a finding or hide one, and it copies no array that it can pass as is.
"""

import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from functools import cache
from pkgutil import resolve_name
from types import ModuleType
from typing import Any, NoReturn

from rlnn_conformance.foreign.conventions import Declared


class NotAuditable(BaseException):
    """The peer does not fit its adapter. It is no `Exception`, which a check takes for a fault."""


@cache
def find(address: str) -> Any:
    """The peer's own object at `module:attribute`."""
    try:
        return resolve_name(address)
    except Exception as error:
        raise NotAuditable(f"{address} did not load ({type(error).__name__}: {error})") from error


@dataclass(frozen=True)
class Entry:
    """One function of a peer's, in one mode, and the formula that it is held to."""

    name: str
    spec: str
    address: str
    call: Callable[..., Any]
    """Takes what is at `address`, and then the arguments of rlnn's that the peer has."""
    convention: Declared = None
    _: KW_ONLY
    engine: str = "torch"
    note: str = ""
    load: Callable[[str], Any] = find


class _Reached(BaseException):
    def __init__(self, variables: dict[str, Any]) -> None:
        self.variables = variables


def stop_here(*_: Any, **__: Any) -> NoReturn:
    """Stands in for an optimiser's method, to end a training step once its loss is known."""
    raise _Reached(dict(sys._getframe(1).f_locals))


def variables_of(method: Callable[..., Any], *arguments: Any) -> dict[str, Any]:
    """Runs a method that has its maths inline, and gives its variables at `stop_here`."""
    try:
        method(*arguments)
    except _Reached as reached:
        return reached.variables
    raise NotAuditable(f"{method.__qualname__} did not reach its optimiser")


def returning(value: Any) -> Callable[..., Any]:
    """Stands in for a network, whose output the check supplies."""
    return lambda *_, **__: value


@contextmanager
def replaced_modules(modules: Mapping[str, ModuleType | None]) -> Iterator[None]:
    """Imports give these for a while. One that is `None` raises `ImportError`."""
    before = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)  # type: ignore[arg-type]
    try:
        yield
    finally:
        for name in modules:
            sys.modules.pop(name, None)
        sys.modules.update(before)
