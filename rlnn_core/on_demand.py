"""Public names that load on first use, since they would double the time of an import."""

from collections.abc import Callable
from importlib import import_module
from typing import Any


def module_hooks(
    namespace: dict[str, Any], *sources: str
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which find the rest of `__all__` in `sources`."""

    def find(name: str) -> Any:
        for source in sources if name in namespace["__all__"] else ():
            if hasattr(module := import_module(source), name):
                return getattr(module, name)
        raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
