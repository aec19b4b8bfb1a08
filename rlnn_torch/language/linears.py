"""A model's linear layers, by the quickest product for a CPU."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial

import torch

from rlnn_core.language.protocols import MOST_PACKED_BYTES
from rlnn_torch.kernels import products

_STEPS_TO_REPAY = 12
"""Packing a weight takes about as long as it then saves in so many steps."""


@dataclass
class _Packing:
    uses: int = 0
    weight: torch.Tensor | None = None


def quicken(model: torch.nn.Module) -> None:
    """Only for a model that rlnn has loaded: it could then not be scripted, or replicated."""
    for layer in model.modules():
        if type(layer) is torch.nn.Linear and "forward" not in vars(layer):
            vars(layer)["forward"] = partial(_forward, layer)


@contextmanager
def packing(model: torch.nn.Module) -> Iterator[None]:
    """While the weights do not change, a layer that is used often keeps a packed copy."""
    layers = [x for x in model.modules() if type(x) is torch.nn.Linear and x.weight.is_cpu]
    layers *= sum(x.weight.nbytes for x in layers) <= MOST_PACKED_BYTES
    for layer in layers:
        vars(layer)["packing"] = _Packing()
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("packing", None)  # Another thread may have finished first.


def _forward(layer: torch.nn.Linear, x: torch.Tensor) -> torch.Tensor:
    if (own := vars(layer).get("packing")) is not None and not torch.is_grad_enabled():
        own.uses += 1
        if own.uses == _STEPS_TO_REPAY and products.serves(x, layer.weight):
            own.weight = products.packed(layer.weight, len(x))
        if own.weight is not None:
            return products.multiplied(x, own.weight, layer.bias)
    return products.linear(x, layer.weight, layer.bias)
