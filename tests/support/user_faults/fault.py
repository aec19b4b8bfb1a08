"""A faulty function, with its sound twin and an input that tells them apart."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Arguments = Callable[[], dict[str, Any]]


@dataclass(frozen=True)
class Fault:
    """`fn` and `sound` take the arguments of the rlnn function `spec`, under the same names.

    For a method, `spec` is "Class.method", and the class's fields are arguments too.
    """

    spec: str
    fn: Callable[..., Any]
    sound: Callable[..., Any]
    witness: Arguments
    """Makes an ordinary input on which `fn` is wrong."""
    gradient_of: str | None = None
    """If the value is right on the witness, the argument whose gradient is wrong."""
    earlier: Arguments | None = None
    """If a first call is right, makes the input of the call that must precede the witness."""
    state: dict[Any, Any] = field(default_factory=dict, compare=False, repr=False)
    """What `fn` keeps between calls."""

    def reset(self) -> None:
        """Make the next call of `fn` its first."""
        self.state.clear()


def collect(faults, sound, witness, **details):
    """A decorator that adds its function to the list `faults`."""

    def add(fn):
        faults.append(Fault(getattr(sound, "spec", sound.__name__), fn, sound, witness, **details))
        return fn

    return add
