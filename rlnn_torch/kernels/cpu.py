"""GAE, with tensors handed to the CPU kernel by address.

NumPy views of a few tensors take longer to make than a thousand steps take to scan.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import pairwise

import numpy as np
from torch import Size, Tensor, empty_like, float32, from_numpy, get_num_threads
from torch import bool as boolean
from torch import dtype as DType

from rlnn_core.engine.cpu_kernels.host_engine import catalogue
from rlnn_core.engine.cpu_kernels.threads import side_by_side

_SMALL, _WORTH_THREADS = 2**15, 2**19


def gae_by_address(
    tensors: Sequence[Tensor], gamma: float, lam: float
) -> tuple[Tensor, Tensor] | None:
    """GAE along the last axis, or None unless all are plain, contiguous CPU tensors."""
    rewards, values, next_values, terminated, cut = tensors
    shape, size = rewards.shape, rewards.numel()
    if not (shape and size and rewards.is_cpu) or (kernel := _kernel()) is None:
        return None
    try:
        first = _address(rewards, float32, shape)
        second, third = _address(values, float32, shape), _address(next_values, float32, shape)
        dead = _address(terminated, boolean, shape)
        ended = dead if cut is terminated else _address(cut, boolean, shape)
        if not (first and second and third and dead and ended):
            return None
        if size <= _SMALL:
            advantages, returns = empty_like(rewards), empty_like(rewards)
        else:  # One block, for the reason that `pair_like` gives.
            advantages, returns = map(from_numpy, np.empty((2, *shape), np.float32))
        out, summed = advantages.data_ptr(), returns.data_ptr()
    except RuntimeError:  # Sparse, or otherwise without plain memory.
        return None
    if not (out and summed):
        return None
    settings = gamma, gamma * lam, shape[-1]
    if size < _WORTH_THREADS or (threads := min(get_num_threads(), size // shape[-1])) == 1:
        fine = kernel(first, second, third, dead, ended, out, summed, *settings, size)
        return (advantages, returns) if fine else None

    def part(start: int, stop: int) -> object:
        reals = [x + 4 * start for x in (first, second, third, out, summed)]
        return kernel(*reals[:3], dead + start, ended + start, *reals[3:], *settings, stop - start)

    threads = min(threads, 2 * size // _WORTH_THREADS)
    ends = [size // shape[-1] * x // threads * shape[-1] for x in range(threads + 1)]
    return (advantages, returns) if all(side_by_side(part, list(pairwise(ends)))) else None


def _address(x: Tensor, dtype: DType, shape: Size) -> int:
    """0 unless the kernel can read `x`."""
    plain = type(x) is Tensor and x.dtype is dtype and x.is_cpu and x.is_contiguous()
    return x.data_ptr() if plain and x.shape == shape and not x.is_neg() else 0


@cache
def _kernel() -> Callable[..., object] | None:
    return None if (kernels := catalogue()) is None else kernels.gae_at_addresses()
