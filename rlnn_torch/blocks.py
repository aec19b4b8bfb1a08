"""Finding the repeated layers of a model."""

from collections.abc import Iterator

import torch


def blocks_of(module: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """The members of its outermost `ModuleList`s."""
    for child in module.children():
        yield from child if isinstance(child, torch.nn.ModuleList) else blocks_of(child)
