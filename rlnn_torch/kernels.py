"""Small GAE problems, handed to the CPU kernel by address.

NumPy views of a few tensors take longer to make than a thousand steps take to scan.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

from torch import Tensor, empty_like, float32
from torch import bool as boolean

from rlnn_core.kernels.host_engine import catalogue

_SMALL = 2**15
_REALS = (float32,) * 3
_DTYPES = {False: (*_REALS, boolean, boolean), True: (*_REALS, boolean)}
"""By whether one tensor serves as both flags, which is then checked once."""


def small_gae(tensors: Sequence[Any], gamma: float, lam: float) -> tuple[Tensor, Tensor] | None:
    """GAE along the last axis, or None unless all are small, plain, contiguous CPU tensors."""
    rewards = tensors[0]
    shape, size = rewards.shape, rewards.numel()
    if not (shape and 0 < size <= _SMALL) or (kernel := _kernel()) is None:
        return None
    addresses = []
    try:
        for x, dtype in zip(tensors, _DTYPES[tensors[4] is tensors[3]]):  # noqa: B905
            if not (type(x) is Tensor and x.dtype is dtype and x.is_cpu and x.is_contiguous()):
                return None
            if (x is not rewards and x.shape != shape) or (dtype is float32 and x.is_neg()):
                return None
            addresses.append(x.data_ptr())
        if len(addresses) == 4:
            addresses.append(addresses[3])
        advantages, returns = empty_like(rewards), empty_like(rewards)
        addresses += (advantages.data_ptr(), returns.data_ptr())
    except RuntimeError:  # Sparse, or otherwise without plain memory.
        return None
    fine = 0 not in addresses and kernel(*addresses, gamma, gamma * lam, shape[-1], size)
    return (advantages, returns) if fine else None


@cache
def _kernel() -> Any:
    return None if (kernels := catalogue()) is None else kernels.gae_at_addresses()
