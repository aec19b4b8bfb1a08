"""What it means for a class to belong to one backend."""

from collections.abc import Callable
from dataclasses import fields
from functools import cache
from typing import Any, ClassVar, TypeVar

import numpy as np

from rlnn_core.arguments.call import family_of
from rlnn_core.arguments.value_checks import checking_values
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import MixedBackendsError
from rlnn_core.tensor_data import TensorData, wrap
from rlnn_core.trees import map_leaves, named_leaves

R = TypeVar("R")
B = TypeVar("B", bound="Bound")


class Bound:
    """Computes on `engine`, whether it is given that engine's arrays or `TensorData`."""

    engine: ClassVar[BaseEngine]

    def _run(self, fn: Callable[..., R], **arguments: object) -> R:
        return run_on(self.engine, fn, arguments)

    def _settings(self: Any) -> dict[str, Any]:
        """A dataclass's fields. Torch 2.11 cannot compile a read of its `vars`."""
        return {field.name: getattr(self, field.name) for field in fields(self)}


def bind(block: type[B], engine: BaseEngine) -> type[B]:
    """`block` for an engine that is known only at run time."""
    bound: type[B] = _subclass(block, engine)  # type: ignore[arg-type]
    return bound


@cache
def _subclass(block: type, engine: BaseEngine) -> Any:
    members = {"engine": engine, "__module__": block.__module__, "__doc__": block.__doc__}
    return type(block.__name__, (block,), members)


def run_on(engine: BaseEngine, fn: Callable[..., R], arguments: dict[str, object]) -> R:
    """`fn(**arguments)` on `engine`. `TensorData` goes there and back, with its values checked."""
    if not is_host_data(engine, arguments):
        return fn(**arguments)

    def to_host(leaf: object) -> object:
        return wrap(np.array(engine.to_numpy(leaf))) if engine.owns(leaf) else leaf

    with checking_values(from_host=True):
        result: R = map_leaves(to_host, fn(**to_native(engine, arguments)))
    return result


def to_native(engine: BaseEngine, tree: object) -> Any:
    return map_leaves(
        lambda leaf: engine.from_numpy(leaf.numpy()) if isinstance(leaf, TensorData) else leaf, tree
    )


def is_host_data(engine: BaseEngine, arguments: dict[str, object]) -> bool:
    """Whether the arrays are all `TensorData`. Otherwise they must all be `engine`'s own."""
    native = host = None
    for name, leaf in named_leaves(arguments):
        if engine.owns(leaf):
            native = name
        elif isinstance(leaf, TensorData):
            host = name
        elif _may_be_array(leaf) and (family := family_of(leaf)) is not None:
            raise MixedBackendsError(
                f"{name} belongs to {family}, but this is the {engine.name} backend; "
                "import that framework's own, or wrap the arrays in TensorData(...)"
            )
    if host is not None and native is not None:
        raise MixedBackendsError(
            f"{host} is TensorData, but {native} belongs to {engine.name}; "
            f"convert it with {host}.to_native({engine.name!r})"
        )
    return host is not None


def _may_be_array(leaf: object) -> bool:
    return leaf is not None and not isinstance(leaf, (int, float, str, np.generic))
