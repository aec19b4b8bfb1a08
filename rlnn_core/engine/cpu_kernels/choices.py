"""Drawing one of a few choices, as a policy does at every step of an environment."""

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels.compiling import FLOAT32, compiled
from rlnn_core.engine.cpu_kernels.elementwise import is_stray

_MOST_LOGITS = 1024
"""Beyond it, the frameworks' vectorised exp outweighs their overhead."""


def sample(logits: HostArray, uniform: HostArray) -> tuple[HostArray] | None:
    if not (
        logits.ndim == 2 and 0 < logits.size <= _MOST_LOGITS and uniform.shape == logits.shape[:1]
    ):
        return None
    if logits.dtype != FLOAT32 or uniform.dtype != FLOAT32:
        return None
    out = np.empty(len(uniform), FLOAT32)
    fine = compiled(_sample, "iio", FLOAT32, FLOAT32)(logits.ravel(), uniform.ravel(), out)
    return (out.astype(np.int64),) if fine else None


def _sample(logits: HostArray, uniform: HostArray, out: HostArray) -> bool:
    choices = logits.size // uniform.size
    cumulative = np.empty(choices)
    for row in range(uniform.size):
        own = logits[row * choices : (row + 1) * choices]
        peak, total = own.max(), 0.0
        for choice in range(choices):
            cumulative[choice] = total = total + np.exp(own[choice] - peak)
        if is_stray(total) or is_stray(uniform[row]):
            return False
        out[row] = 0
        for mass in cumulative:
            out[row] += mass <= uniform[row] * total and mass < total
    return True
