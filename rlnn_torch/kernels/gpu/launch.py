"""Starting a kernel that has one program for each row."""

from typing import Any

import torch

_NARROWEST_BLOCK = 128  # Each size of block is compiled apart, so short rows share one.


def over_rows(kernel: Any, like: torch.Tensor, length: int, limit: int, *arguments: Any) -> None:
    """`like` holds rows of `length`, which the kernel takes in blocks of at most `limit`."""
    if like.numel():
        block = min(max(1 << (length - 1).bit_length(), _NARROWEST_BLOCK), limit)
        with torch.cuda.device_of(like):
            grid = (like.numel() // length,)
            kernel[grid](*arguments, BLOCK=block, num_warps=max(1, min(block // 256, 8)))
