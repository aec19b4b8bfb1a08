"""A native module that is written once, and that holds state beside its parameters."""

from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

from rlnn_core.arrays import Array
from rlnn_core.engine import BaseEngine
from rlnn_core.runtime import Runtime

L = TypeVar("L", bound="Layer")


class Layer:
    """Its methods reach arrays only through the members of `Runtime.layer_type`."""

    engine: ClassVar[BaseEngine]

    if TYPE_CHECKING:

        def declare(self, name: str, array: Array, *, trains: bool) -> None: ...
        def read_array(self, name: str) -> Array: ...
        def write_array(self, name: str, array: Array) -> None: ...
        def is_training(self) -> bool: ...
        def __call__(self, *inputs: Any, **options: Any) -> Any: ...
        def __getattr__(self, name: str) -> Any: ...


def native(layer: type[L], runtime: Runtime) -> type[L]:
    """`layer` as a subclass of the backend's module."""
    joined: type[L] = _joined(layer, runtime.layer_type, runtime.engine)  # type: ignore[arg-type]
    return joined


@cache
def _joined(layer: type, base: type, engine: BaseEngine) -> Any:
    members = {"engine": engine, "__module__": layer.__module__, "__doc__": layer.__doc__}
    return type(base)(layer.__name__, (layer, base), members)
