"""array-api-compat's namespace for Torch, less wrappers that are slow or hinder transforms."""

import builtins

import torch
from array_api_compat.torch import *  # noqa: F403
from array_api_compat.torch import where as _where

logical_and, logical_or = torch.logical_and, torch.logical_or
clip = torch.clamp
moveaxis = torch.movedim  # Torch has no batching rule under the other name.


def result_type(
    first: torch.Tensor | torch.dtype, *others: torch.Tensor | torch.dtype
) -> torch.dtype:
    """Of float tensors or dtypes. The wrapper breaks a compiled graph where they differ."""
    dtype: torch.dtype = first.dtype if isinstance(first, torch.Tensor) else first
    return torch.promote_types(dtype, result_type(*others)) if others else dtype


def cumulative_sum(x: torch.Tensor, /, *, axis: int) -> torch.Tensor:
    return torch.cumsum(x, axis)


def take_along_axis(x: torch.Tensor, indices: torch.Tensor, /, *, axis: int) -> torch.Tensor:
    """rlnn's indices are always in range and of full shape, so nothing need wrap or broadcast."""
    return torch.gather(x, axis, indices)


def searchsorted(ordered: torch.Tensor, values: torch.Tensor, /) -> torch.Tensor:
    """Torch would make the same copies itself, with a warning."""
    return torch.searchsorted(ordered.contiguous(), values.contiguous())


def where(
    condition: torch.Tensor,
    x: torch.Tensor | builtins.float,
    other: torch.Tensor | builtins.float,
    /,
) -> torch.Tensor:
    """Only a 0-d tensor of another dtype is promoted otherwise than the standard says."""
    mixed = (
        isinstance(x, torch.Tensor) and isinstance(other, torch.Tensor) and x.dtype != other.dtype
    )
    return (_where if mixed else torch.where)(condition, x, other)


def sum(
    x: torch.Tensor,
    /,
    *,
    axis: builtins.int | tuple[builtins.int, ...] | None = None,
    keepdims: builtins.bool = False,
) -> torch.Tensor:
    return torch.sum(x, axis, keepdims)
