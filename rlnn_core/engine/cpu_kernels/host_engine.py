"""Routes an engine's eager CPU arrays to the numba kernels."""

from abc import abstractmethod
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine

LEAST_FOR_TANH = 2**12
"""On fewer numbers, the kernel saves less time than a call to it takes."""


@cache
def catalogue() -> ModuleType | None:
    """Imported on first use, since numba takes longer to load than all the rest of rlnn."""
    try:
        import_module("numba")
    except ImportError:
        return None
    return import_module("rlnn_core.engine.cpu_kernels.catalogue")


def preload() -> None:
    """Have numba import all that it needs now, and not in the middle of training."""
    if catalogue() is not None:
        # This is internal to numba. Without it, the first kernel does the importing.
        with suppress(ImportError, AttributeError):
            import_module("numba.core.registry").cpu_target.target_context.refresh()


class HostKernelEngine(BaseEngine):
    """An engine whose CPU arrays NumPy can see without a copy."""

    @abstractmethod
    def host_views(self, arrays: Sequence[Array]) -> Sequence[HostArray] | None:
        """NumPy views, or None if any is not this engine's, is traced, or is off the CPU."""

    @abstractmethod
    def adopt(self, array: HostArray, like: Array) -> Array:
        """A kernel's fresh output as a native array beside `like`. May share its memory."""

    def scan_without_kernel(self, x: Array, decay: Array) -> Array:
        return super().reverse_scan(x, decay)

    def reverse_scan(self, x: Array, decay: Array) -> Array:
        views = self.host_views((x, decay))
        if views is None or (kernels := catalogue()) is None:
            return self.scan_without_kernel(x, decay)
        return self.adopt(kernels.reverse_scan(*views), x)

    def fused(
        self, name: str, arrays: Sequence[Array], settings: Sequence[Any]
    ) -> Sequence[Array] | None:
        views = self.host_views(arrays)
        outputs = None if views is None else self.on_host(name, views, settings)
        return outputs and [self.adopt(x, arrays[0]) for x in outputs]

    def on_host(
        self, name: str, views: Sequence[HostArray], settings: Sequence[object]
    ) -> Sequence[HostArray] | None:
        kernel = None if (kernels := catalogue()) is None else kernels.FUSED.get(name)
        return None if kernel is None else kernel(*views, *settings)
