"""Starting a kernel that has one program for each row."""

from collections.abc import Callable
from typing import Protocol

import torch

_NARROWEST_BLOCK = 128  # Each size of block is compiled apart, so short rows share one.


class Kernel(Protocol):
    """A function under `triton.jit`."""

    def __getitem__(self, grid: tuple[int], /) -> Callable[..., object]: ...


def over_rows(
    kernel: Kernel, like: torch.Tensor, length: int, limit: int, *arguments: object
) -> None:
    """`like` holds rows of `length`, which the kernel takes in blocks of at most `limit`."""
    if like.numel():
        block = min(max(1 << (length - 1).bit_length(), _NARROWEST_BLOCK), limit)
        with torch.cuda.device_of(like):
            grid = (like.numel() // length,)
            kernel[grid](*arguments, BLOCK=block, num_warps=max(1, min(block // 256, 8)))
