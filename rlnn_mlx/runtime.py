"""The `Runtime` protocol, on mlx.nn."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.utils import tree_flatten, tree_map

from rlnn_core.arrays import HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.runtime.contract import Adam, Forward, R, require_module
from rlnn_core.runtime.large import Slot
from rlnn_core.trees import map_leaves
from rlnn_mlx.engine import ENGINE
from rlnn_mlx.layer import Layer
from rlnn_mlx.modules import cloned, prepare, restored_on_error
from rlnn_mlx.optimizer import MlxOptimizer
from rlnn_mlx.ranks import joined
from rlnn_mlx.slots import slots_in


class Network(Module):
    """One of rlnn's networks, as an ordinary module."""

    def __init__(self, definition: Forward, weights: Mapping[str, mx.array]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.definition = definition
        for name, weight in weights.items():
            setattr(self, name, weight)

    def __call__(self, *inputs: object) -> Any:
        return self.definition(ENGINE, self, *inputs)

    def _extra_repr(self) -> str:
        return repr(self.definition)


class MlxRuntime:
    compiles = True
    layer_type: type = Layer

    def __init__(self, engine: BaseEngine, device: str, ranks: Ranks = ALONE) -> None:
        self.engine, self.device, self.ranks = engine, device, ranks
        self._device = mx.Device(getattr(mx, device))

    def parallel(self) -> "MlxRuntime":
        return MlxRuntime(self.engine, self.device, joined())

    def broadcast(self, module: Module) -> None:
        """MLX has only sums, so the other ranks give zeros."""
        for _, (owner, key) in slots_in(module):
            own = owner[key]
            owner[key] = mx.distributed.all_sum(mx.zeros_like(own) if self.ranks.rank else own)
            mx.eval(owner[key])

    def split(self, arrays: R) -> R:
        return arrays

    def total(self, array: mx.array) -> mx.array:
        return mx.distributed.all_sum(array) if self.ranks.size > 1 else array

    def asarray(self, array: HostArray) -> mx.array:
        return mx.array(np.asarray(array, order="C"))

    def module(self, forward: Forward, weights: Mapping[str, HostArray]) -> Network:
        return Network(forward, {name: self.asarray(weight) for name, weight in weights.items()})

    def adopt(self, module: Module, name: str) -> Module:
        require_module(module, Module, name, "mlx.nn.Module")
        prepare(module, name)
        return module.eval()

    def clone(self, module: Module, *, trains: bool = False) -> Module:
        return cloned(module)

    def weights(self, module: Module, *, trained: bool = False) -> dict[str, HostArray]:
        named = dict(
            tree_flatten(module.trainable_parameters() if trained else module.parameters())
        )
        return {name: np.array(self.engine.to_numpy(weight)) for name, weight in named.items()}

    def slots(self, module: Module) -> dict[str, Slot]:
        slots = dict(slots_in(module))
        return {name: slots[name] for name in dict(tree_flatten(module.trainable_parameters()))}

    def identities(self, module: Module) -> set[int]:
        return set(map(id, dict(tree_flatten(module.trainable_parameters())).values()))

    def set_weights(self, module: Module, weights: Mapping[str, HostArray]) -> None:
        own = dict(tree_flatten(module.parameters()))
        stored = [(name, mx.array(weight, own[name].dtype)) for name, weight in weights.items()]
        module.load_weights(stored, strict=False)

    def blend(self, target: Module, source: Module, tau: mx.array) -> None:
        pair = source.trainable_parameters(), target.parameters()
        blended = tree_map(lambda new, old: tau * new + (1 - tau) * old, *pair)
        target.update(source.parameters())
        target.update(blended)

    def advice(self) -> str | None:
        libraries = Path("/proc/self/maps")
        if self.device != "cpu" or not libraries.exists() or "libopenblas" in libraries.read_text():
            return None
        return (
            "MLX's Linux wheel multiplies matrices about 15 times slower than OpenBLAS: "
            "install that (Debian: libopenblas0) and run with LD_PRELOAD=libopenblas.so.0"
        )

    def optimizer(
        self,
        modules: Sequence[Module],
        settings: Adam,
        *,
        accumulates: bool = False,
        rate_factors: Sequence[float] | None = None,
    ) -> MlxOptimizer:
        return MlxOptimizer(modules, settings, accumulates, self.ranks, rate_factors)

    def stage(
        self, fn: Callable[..., R], *holders: object, compiled: bool = True, in_place: bool = False
    ) -> Callable[..., R]:
        """`mx.compile`, with the holders' state captured as both input and output."""
        held = [x for h in holders for x in (h.holdings if isinstance(h, MlxOptimizer) else [h])]
        state = list({id(x): x for x in held}.values())

        def plain(*inputs: object) -> R:
            return fn(*holders, *inputs)

        run = mx.compile(plain, inputs=state, outputs=state) if compiled else plain

        def native(leaf: object) -> object:
            return self.asarray(leaf) if isinstance(leaf, np.ndarray) else leaf

        def staged(*inputs: object) -> R:
            with mx.stream(self._device):
                with restored_on_error(state if compiled else []):
                    outputs = run(*map_leaves(native, inputs))
                mx.async_eval(outputs, state)  # Or the lazy graph would grow with every call.
            return outputs

        return staged
