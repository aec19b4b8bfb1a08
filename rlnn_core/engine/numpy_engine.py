"""The engine that the core carries: it serves NumPy arrays and `TensorData`."""

from collections.abc import Sequence

import numpy as np

from rlnn_core.arrays import Array, HostArray, Kind
from rlnn_core.engine.cpu_kernels.host_engine import LEAST_FOR_TANH, HostKernelEngine

_KINDS: dict[str, Kind] = {"b": "bool", "i": "integer", "u": "integer", "f": "float"}


class NumpyEngine(HostKernelEngine):
    name = "numpy"
    xp = np

    def owns(self, value: object) -> bool:
        return isinstance(value, (np.ndarray, np.generic))

    def from_numpy(self, array: HostArray) -> Array:
        return np.array(array)

    def to_numpy(self, array: Array) -> HostArray:
        # NumPy sees bfloat16, which ml_dtypes adds to it, as a kind of void.
        widen = array.dtype.kind == "V" and self.kind(array) == "float"
        return np.asarray(array, np.float32 if widen else None)

    def stop_gradient(self, array: Array) -> Array:
        return array

    def kind(self, array: Array) -> Kind:
        kind = _KINDS.get(array.dtype.kind)
        return kind or ("float" if array.dtype.name == "bfloat16" else "other")

    def linear(self, x: Array, weight: Array, bias: Array) -> Array:
        return x @ weight.T + bias

    def tanh(self, x: Array) -> Array:
        found = self.fused("tanh", (x,), ()) if x.size >= LEAST_FOR_TANH else None
        return found[0] if found else np.tanh(x)

    def host_views(self, arrays: Sequence[Array]) -> Sequence[HostArray] | None:
        return arrays if all(type(array) is np.ndarray for array in arrays) else None

    def adopt(self, array: HostArray, like: Array) -> Array:
        return array


ENGINE = NumpyEngine()
