"""A transformers model's weights as they are published, a layer at a time and with LoRA merged."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion

from rlnn_torch.blocks import blocks_of
from rlnn_torch.slots import whole


def published(lm: PreTrainedModel, dtype: torch.dtype) -> Iterator[tuple[str, torch.Tensor]]:
    """A block's weights are renamed together, since a stored one may be made of several."""
    blocks, seen = set(blocks_of(lm)), set[int]()
    units = [(f"{name}.", x) for name, x in lm.named_modules() if x in blocks]
    ignored = lm._keys_to_ignore_on_save or ()
    for prefix, unit in [("", lm), *units]:
        own = {
            name: x.to("cpu", dtype if x.is_floating_point() else None)
            for name, x in _merged(unit, prefix, blocks, seen)
            if name not in ignored
        }
        for name, x in revert_weight_conversion(lm, own).items():
            yield name, x.contiguous()


def _merged(
    layer: torch.nn.Module, prefix: str, blocks: set[torch.nn.Module], seen: set[int]
) -> Iterator[tuple[str, torch.Tensor]]:
    """Without the blocks inside it, nor a weight that is tied to one that came before."""
    if hasattr(layer, "get_base_layer"):
        for name, x in _with_adapter(layer).items():
            yield prefix + name, x
        return
    own = dict[str, torch.Tensor](layer.named_parameters(recurse=False))
    own |= {
        name: x
        for name, x in layer.named_buffers(recurse=False)
        if name not in layer._non_persistent_buffers_set
    }
    for name, x in own.items():
        if id(x) not in seen:
            seen.add(id(x))
            yield prefix + name, _plain(x)
    for name, child in layer.named_children():
        if child not in blocks:
            yield from _merged(child, f"{prefix}{name}.", blocks, seen)


def _with_adapter(layer: Any) -> dict[str, torch.Tensor]:
    base = layer.get_base_layer()
    if any(hasattr(p, "quant_state") for p in base.parameters()):
        # Not peft's merge, whose rounding to 4 bits again would erase what the adapter learnt.
        weights = {name: _plain(x) for name, x in base.named_parameters()}
        weights["weight"] = weights["weight"] + layer.get_delta_weight("default").detach()
        return weights
    copies = {
        id(p): torch.nn.Parameter(_plain(p).to("cpu", torch.float32, copy=True), False)
        for p in layer.parameters()
    }
    twin = copy.deepcopy(layer, copies)
    for each in twin.modules():  # Joined experts have one adapter inside another.
        if hasattr(each, "get_base_layer"):
            each.merge()
    return dict(twin.get_base_layer().state_dict())


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    if (grid := getattr(tensor, "quant_state", None)) is None:
        return whole(tensor).detach()
    from bitsandbytes.functional import dequantize_4bit

    unpacked: torch.Tensor = dequantize_4bit(tensor.data, grid).float()
    return unpacked
