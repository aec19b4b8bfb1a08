"""A native module that is written once, and that holds state beside its parameters."""

from functools import cache
from typing import TYPE_CHECKING, Any, ClassVar, SupportsIndex, TypeVar

from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array
from rlnn_core.engine import BaseEngine
from rlnn_core.engine.registry import load_backend
from rlnn_core.runtime.contract import Runtime
from rlnn_core.runtime.default import start_runtime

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

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        """Its class is made at run time, so pickle cannot find that by name."""
        state = super().__reduce_ex__(max(int(protocol), 2))[2:]
        return _blank, (type(self).__bases__[0], self.engine.name), *state

    def _widened(self, name: str) -> Array:
        return Call(held=self.read_array(name)).variable("held")

    def _overwrite(self, name: str, array: Array) -> None:
        """In the dtype that the user has given this module."""
        self.write_array(
            name, self.engine.xp.astype(array, self.read_array(name).dtype, copy=False)
        )


def native(layer: type[L], runtime: Runtime) -> type[L]:
    """`layer` as a subclass of the backend's module."""
    joined: type[L] = _joined(layer, runtime.layer_type, runtime.engine)  # type: ignore[arg-type]
    return joined


def _blank(layer: type[Layer], backend: str) -> Layer:
    kind = native(layer, start_runtime(load_backend(backend), None))
    return kind.__new__(kind)


@cache
def _joined(layer: type, base: type, engine: BaseEngine) -> Any:
    members = {"engine": engine, "__module__": layer.__module__, "__doc__": layer.__doc__}
    return type(base)(layer.__name__, (layer, base), members)
