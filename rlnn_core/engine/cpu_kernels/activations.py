"""tanh, which in Torch and NumPy takes longer than the product before it."""

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import FLOAT32, compiled
from rlnn_core.engine.cpu_kernels.elementwise import expm1

_SATURATED = np.float32(10)


def tanh(x: HostArray) -> tuple[HostArray] | None:
    if x.dtype != FLOAT32:
        return None
    out = np.empty(x.shape, FLOAT32)
    compiled(_tanh, "io", FLOAT32)(x.ravel(), out.ravel())
    return (out,)


def _tanh(x: HostArray, out: HostArray) -> None:
    for at in range(x.size):
        size = abs(x[at])
        grown = expm1(np.float32(2) * (size if size < _SATURATED else _SATURATED))
        out[at] = np.copysign(grown / (grown + np.float32(2)), x[at]) if size >= 0 else x[at]
