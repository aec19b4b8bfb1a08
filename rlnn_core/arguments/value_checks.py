"""Checks on the values inside arrays: always on for `TensorData`, opt-in for native arrays."""

import functools
import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.registry import engine_of
from rlnn_core.errors import ArgumentValueError, TracingError
from rlnn_core.trees import named_leaves

P = ParamSpec("P")
R = TypeVar("R")


class _Switch(threading.local):
    """Per thread, and not a ContextVar, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.on = False
        self.from_host = False
        """The native arrays at hand were `TensorData` a moment ago, and keep its allowances."""


SWITCH = _Switch()


@contextmanager
def checking_values(*, from_host: bool = False) -> Iterator[None]:
    before = SWITCH.on, SWITCH.from_host
    SWITCH.on, SWITCH.from_host = True, from_host or SWITCH.from_host
    try:
        yield
    finally:
        SWITCH.on, SWITCH.from_host = before


def refuse(name: str, values: HostArray, bad: HostArray, expected: str) -> None:
    """Raise if any of `bad` is set, naming the first such position of `values`."""
    if not bad.any():
        return
    index = tuple(int(position) for position in np.unravel_index(np.argmax(bad), np.shape(bad)))
    where = f" at {list(index)}" if index else ""
    others = int(np.count_nonzero(bad)) - 1
    more = f" (and {others} more)" if others else ""
    raise ArgumentValueError(f"{name} holds {values[index]}{where}{more}, but must be {expected}")


def checked(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, with every rlnn call inside it checking the values of its native arrays.

    The error names the argument and position of a NaN or inf that counts, a mask that is not 0 or
    1, or an id out of range. Reading values waits for the device, so this is for debugging, in
    eager code. Gradients are unchanged.

    >>> import numpy as np, rlnn_core as rl
    >>> rl.checked(rl.whiten)(np.array([1.0, np.nan]))
    Traceback (most recent call last):
    rlnn_core.errors.ArgumentValueError: x holds nan at [1], but must be finite where it counts
    """

    @functools.wraps(fn, updated=())
    def checked_fn(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = _by_name(fn, args, kwargs)
        for name, leaf in named_leaves(arguments):
            engine = engine_of(leaf)
            if engine is not None and not engine.is_concrete(leaf):
                raise TracingError(
                    f"checked() cannot read {name} inside a compiled or vectorised function; "
                    "call it eagerly"
                )
        with checking_values():
            result = fn(*args, **kwargs)
        # The caller's own arithmetic, and compiled code, have no checks inside to stop them.
        if any(not np.isfinite(values).all() for _, values in _host_values(result)):
            for name, values in _host_values(arguments):
                refuse(name, values, np.isnan(values), "a number, since the result is not finite")
        return result

    return checked_fn


def _by_name(
    fn: Callable[..., object], args: tuple[object, ...], kwargs: Mapping[str, object]
) -> dict[str, object]:
    try:
        return dict(inspect.signature(fn).bind(*args, **kwargs).arguments)
    except (TypeError, ValueError):  # No signature, or a bad call that `fn` will report itself.
        return {"args": args, **kwargs}


def _host_values(tree: object) -> Iterator[tuple[str, HostArray]]:
    for name, leaf in named_leaves(tree):
        engine = engine_of(leaf)
        if engine is not None and engine.is_concrete(leaf):
            yield name, engine.to_numpy(engine.stop_gradient(leaf))
