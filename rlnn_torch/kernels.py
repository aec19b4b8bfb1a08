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


def small_gae(tensors: Sequence[Any], gamma: float, lam: float) -> tuple[Tensor, Tensor] | None:
    """GAE along the last axis, or None unless all are small, plain, contiguous CPU tensors."""
    rewards, values, next_values, terminated, truncated = tensors
    shape, size = rewards.shape, rewards.numel()
    if not (shape and 0 < size <= _SMALL and rewards.is_cpu) or (kernel := _kernel()) is None:
        return None
    try:
        dead = _address(terminated, boolean, shape)
        addresses = (
            _address(rewards, float32, shape),
            _address(values, float32, shape),
            _address(next_values, float32, shape),
            dead,
            dead if truncated is terminated else _address(truncated, boolean, shape),
        )
    except RuntimeError:  # Wrapped by torch.func, or sparse.
        return None
    if 0 in addresses:
        return None
    advantages, returns = empty_like(rewards), empty_like(rewards)
    first, second = advantages.data_ptr(), returns.data_ptr()
    fine = (
        first and second and kernel(*addresses, first, second, gamma, gamma * lam, shape[-1], size)
    )
    return (advantages, returns) if fine else None


def _address(x: Any, dtype: Any, shape: Any) -> int:
    """0 unless the kernel can read it."""
    plain = type(x) is Tensor and x.dtype is dtype and x.shape == shape and x.is_cpu
    return x.data_ptr() if plain and x.is_contiguous() and not x.is_neg() else 0


@cache
def _kernel() -> Any:
    return None if (kernels := catalogue()) is None else kernels.gae_at_addresses()
