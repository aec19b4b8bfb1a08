"""An mlx-lm model, with its LoRA layers, as a `LanguageModel`."""

import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear, quantize
from mlx.utils import tree_unflatten
from mlx_lm import utils
from mlx_lm.tuner.lora import LoRALinear

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError
from rlnn_core.language.model.folder import read_config, write_config
from rlnn_core.language.model.loading import require_targets
from rlnn_core.language.protocols import LoadOptions
from rlnn_mlx.modules import cloned

_BITS, _GROUP_SIZE = 4, 64
_Cache = tuple[list[tuple[mx.array, mx.array]], mx.array]
"""Each layer's keys and values, and which of their slots are not padding."""


class _LayerCache:
    """What mlx-lm's attention asks of a cache. Its own write in place, which has no gradient."""

    def __init__(self, past: Any, offset: mx.array | int, mask: mx.array | str) -> None:
        self.held, self.offset, self._mask = past, offset, mask

    def make_mask(self, width: int, return_array: bool = False, **_: object) -> mx.array | str:
        spelt_out = return_array and isinstance(self._mask, str)
        return mx.tri(width, width, 0, mx.bool_) if spelt_out else self._mask

    def update_and_fetch(self, keys: mx.array, values: mx.array) -> tuple[mx.array, mx.array]:
        if self.held is not None:
            keys = mx.concatenate([self.held[0], keys], axis=2)
            values = mx.concatenate([self.held[1], values], axis=2)
        self.held = keys, values
        return keys, values


class MlxLmModel(Module):
    def __init__(self, lm: Any, folder: Path, frozen_head: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lm, self._folder, self.frozen_head = lm, folder, frozen_head

    def prefill(self, token_ids: mx.array, lengths: mx.array, room: int) -> tuple[mx.array, _Cache]:
        layers = [_LayerCache(None, 0, "causal") for _ in self.lm.layers]
        return self._run(token_ids, layers, mx.arange(token_ids.shape[1]) < lengths[:, None])

    def extend(self, token_ids: mx.array, cache: _Cache) -> tuple[mx.array, _Cache]:
        past, before = cache
        visible = mx.concatenate([before, mx.ones(token_ids.shape, mx.bool_)], axis=1)
        slots = mx.arange(visible.shape[1])
        mask = mx.logical_and(visible[:, None, None], slots <= slots[before.shape[1] :, None])
        offset = before.sum(axis=1)
        return self._run(token_ids, [_LayerCache(held, offset, mask) for held in past], visible)

    def select(self, cache: _Cache, rows: mx.array) -> _Cache:
        return [(keys[rows], values[rows]) for keys, values in cache[0]], cache[1][rows]

    def head(self) -> tuple[mx.array, mx.array | None]:
        layer = self._last_layer()
        weight = layer.weight
        if "scales" in layer:
            grid = layer.group_size, layer.bits, layer.mode
            weight = mx.dequantize(weight, layer.scales, layer.get("biases"), *grid)
        return weight, layer.get("bias")

    def logits(self, hidden: mx.array) -> mx.array:
        layer = self._last_layer()
        apply: Callable[[mx.array], mx.array] = getattr(layer, "as_linear", layer)
        return apply(hidden)

    def plain_logits(self, token_ids: mx.array) -> mx.array:
        logits: mx.array = self.lm(token_ids)
        return logits

    def quantized(self) -> "MlxLmModel":
        """A 4-bit copy, or this model if it has no layer left to quantise."""

        def fits(_: str, layer: Module) -> bool:
            return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % _GROUP_SIZE == 0

        if not any(fits(*named) for named in self.lm.named_modules()):
            return self
        twin = cloned(self)
        quantize(twin, _GROUP_SIZE, _BITS, class_predicate=fits)
        return twin

    def to_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {
            _recased(name.removeprefix("lm.")): x.T if ".lora_" in name else x
            for name, x in arrays.items()
        }

    def from_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {f"lm.{_recased(k)}": x.T.copy() if ".lora_" in k else x for k, x in arrays.items()}

    def export(self, folder: Path) -> None:
        """Unquantised, since rounding to 4 bits again would erase what the adapters learnt."""
        lm = cloned(self.lm)
        lm.set_dtype(mx.float32)
        adapted = [
            (k, x.fuse(dequantize=True)) for k, x in lm.named_modules() if isinstance(x, LoRALinear)
        ]
        if adapted:
            lm.update_modules(tree_unflatten(adapted))
        utils.save_model(folder, utils.dequantize_model(lm))
        write_config(read_config(self._folder), folder)

    def _run(
        self, token_ids: mx.array, layers: list[_LayerCache], visible: mx.array
    ) -> tuple[mx.array, _Cache]:
        hidden = _body(self.lm)(token_ids, cache=layers)
        return hidden, ([layer.held for layer in layers], visible)

    def _last_layer(self) -> Any:
        body = _body(self.lm)
        return self.lm.get("lm_head") or body.get("embed_tokens") or body.wte


def load(folder: Path, options: LoadOptions, device: str) -> MlxLmModel:
    config = read_config(folder) | ({"tie_word_embeddings": True} if options.headless else {})
    lm, _ = utils.load_model(folder, strict=not options.headless, model_config=config)
    lora = options.lora
    lm.set_dtype(mx.bfloat16 if options.bfloat16 and lora.rank else mx.float32)
    if lora.rank:
        body = _body(lm)
        linear = {k: x for k, x in body.named_modules() if isinstance(x, Linear | QuantizedLinear)}
        require_targets(lora.targets, {name.rpartition(".")[2] for name in linear})
        lm.freeze()
        adapted = [
            (name, LoRALinear.from_base(layer, lora.rank, scale=lora.alpha / lora.rank))
            for name, layer in linear.items()
            if name.rpartition(".")[2] in lora.targets
        ]
        body.update_modules(tree_unflatten(adapted))
    return MlxLmModel(lm, folder, lora.rank > 0)


def _body(lm: Any) -> Any:
    if (body := lm.get("model") or lm.get("transformer")) is None:
        raise ModelError(f"mlx-lm's {lm.model_type} keeps its layers where rlnn does not look")
    return body


def _recased(name: str) -> str:
    return re.sub(r"(?<=\.lora_)[abAB]$", lambda letter: letter[0].swapcase(), name)
