"""Which backends exist, and which one an array belongs to. There is no current backend."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine, Engine, numpy_engine
from rlnn_core.errors import ArgumentTypeError, BackendError, RlnnError, is_installed, suggestion

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "rlnn.backends"


class _Shipped(NamedTuple):
    package: str
    array_modules: tuple[str, ...]
    """Where the framework's array types are defined. The first is the framework itself."""


# In order of preference, where no device decides.
_SHIPPED = {
    "torch": _Shipped("rlnn_torch", ("torch",)),
    "jax": _Shipped("rlnn_jax", ("jax", "jaxlib")),
    "mlx": _Shipped("rlnn_mlx", ("mlx",)),
}

# A list searched with isinstance: a cache by type would make torch.compile compile twice.
_engines: list[BaseEngine] = [numpy_engine.ENGINE]


class _CompletedEngine(BaseEngine):
    """Gives a bare `Engine` the default for each optional member that it lacks."""

    def __init__(self, engine: Engine) -> None:
        self.bare = engine
        self.name, self.xp = engine.name, engine.xp
        for member in vars(BaseEngine):
            if not member.startswith("_") and callable(getattr(engine, member, None)):
                setattr(self, member, getattr(engine, member))

    def owns(self, value: object) -> bool:
        return self.bare.owns(value)

    def from_numpy(self, array: HostArray) -> Array:
        return self.bare.from_numpy(array)

    def to_numpy(self, array: Array) -> HostArray:
        return self.bare.to_numpy(array)

    def stop_gradient(self, array: Array) -> Array:
        return self.bare.stop_gradient(array)


def complete(engine: Engine) -> BaseEngine:
    """`engine` with every optional member."""
    if isinstance(engine, BaseEngine):
        return engine
    if isinstance(engine, type):
        raise ArgumentTypeError(f"engine must be an instance: pass {engine.__name__}()")
    members = ("name", "xp", "owns", "from_numpy", "to_numpy", "stop_gradient")
    if missing := [member for member in members if not hasattr(engine, member)]:
        raise ArgumentTypeError(
            f"engine {engine!r} is not an Engine: it lacks {', '.join(missing)}"
        )
    return _CompletedEngine(engine)


def register_backend(engine: Engine) -> BaseEngine:
    """Make every rlnn function accept `engine`'s arrays, in place of any engine of its name."""
    completed = complete(engine)
    _engines[:] = [completed, *(known for known in _engines if known.name != completed.name)]
    return completed


@contextmanager
def preferring(engine: BaseEngine) -> Iterator[None]:
    """Try `engine` before all others, and then leave the list as it was. Not for threads."""
    _engines.insert(0, engine)
    try:
        yield
    finally:
        if engine in _engines:
            _engines.remove(engine)


def engine_of(value: object) -> BaseEngine | None:
    """The engine that owns `value`, or None if it is no backend's array."""
    for engine in _engines:
        if engine.owns(value):
            return engine
    return _import_engine_of(value)


def _import_engine_of(value: object) -> BaseEngine | None:
    """An array's framework is already loaded, so importing its backend costs the user little."""
    homes = [base.__module__.partition(".")[0] for base in type(value).__mro__]
    for name, shipped in _SHIPPED.items():
        if any(home in shipped.array_modules for home in homes):
            engine = load_backend(name)
            return engine if engine.owns(value) else None
    return None


def backend_names() -> list[str]:
    """Every backend that rlnn knows of, installed or not. Imports none of them."""
    registered = sorted(engine.name for engine in _engines)
    return list(dict.fromkeys([*_SHIPPED, *_entry_points(), *registered]))


def installed_backends() -> list[str]:
    """The backends whose framework is installed. Imports none of them."""
    return [
        name
        for name in backend_names()
        if name not in _SHIPPED or is_installed(_SHIPPED[name].array_modules[0])
    ]


def load_backend(name: str) -> BaseEngine:
    """The engine of the backend called `name`, importing its package if need be."""
    for engine in _engines:
        if engine.name == name:
            return engine
    if name not in backend_names():
        raise BackendError(f"unknown backend {name!r}; {suggestion(name, backend_names())}")
    try:
        if name in _SHIPPED:
            loaded = import_module(_SHIPPED[name].package)
        else:
            loaded = _entry_points()[name].load()
    except RlnnError:
        raise
    except Exception as error:
        raise BackendError(f"backend {name!r} failed to load: {error!r}") from error
    return register_backend(getattr(loaded, "ENGINE", loaded))


def _entry_points() -> dict[str, "EntryPoint"]:
    from importlib.metadata import entry_points  # Slow to import, and seldom needed.

    return {point.name: point for point in entry_points(group=ENTRY_POINT_GROUP)}
