"""Public names that load on first use, since they would double the time of an import."""

from collections.abc import Callable
from typing import Any


def module_hooks(
    namespace: dict[str, Any], load: Callable[[str], object]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`, which `load` the rest of its `__all__`."""

    def find(name: str) -> object:
        if name not in namespace["__all__"]:
            raise AttributeError(f"module {namespace['__name__']!r} has no attribute {name!r}")
        return load(name)

    return find, lambda: sorted({*namespace, *namespace["__all__"]})
