"""A transformers model, with peft's adapters, as a `LanguageModel`."""

import copy
import inspect
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, TypeAlias

import torch
from transformers import AutoModel, AutoModelForCausalLM, DynamicCache, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.pytorch_utils import Conv1D

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError
from rlnn_core.language.model.folder import is_quantized, read_config, write_config
from rlnn_core.language.model.loading import require_targets
from rlnn_core.language.protocols import LoadOptions

_Layers: TypeAlias = list[tuple[torch.Tensor, torch.Tensor]]
"""Each layer's keys and values."""


class _Cache(NamedTuple):
    layers: _Layers
    visible: torch.Tensor
    """[rows, slots]: false at a prompt's padding."""


class TransformersModel(torch.nn.Module):
    def __init__(self, lm: PreTrainedModel, bfloat16: bool) -> None:
        super().__init__()
        self.lm, self._bfloat16 = lm, bfloat16
        renamed = "cache" in inspect.signature(lm.base_model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"

    def prefill(
        self, token_ids: torch.Tensor, lengths: torch.Tensor, room: int
    ) -> tuple[torch.Tensor, _Cache]:
        slots = torch.arange(token_ids.shape[1], device=token_ids.device)
        hidden, layers = self._run(token_ids, [], position_ids=slots.expand_as(token_ids))
        return hidden, _Cache(layers, slots < lengths[:, None])

    def extend(self, token_ids: torch.Tensor, cache: _Cache) -> tuple[torch.Tensor, _Cache]:
        offsets = torch.arange(token_ids.shape[1], device=token_ids.device)
        positions = cache.visible.sum(1, keepdim=True) + offsets
        visible = torch.cat([cache.visible, torch.ones_like(token_ids, dtype=torch.bool)], dim=1)
        hidden, layers = self._run(
            token_ids, cache.layers, position_ids=positions, attention_mask=visible
        )
        return hidden, _Cache(layers, visible)

    def select(self, cache: _Cache, rows: torch.Tensor) -> _Cache:
        layers = [(k.index_select(0, rows), v.index_select(0, rows)) for k, v in cache.layers]
        return _Cache(layers, cache.visible[rows])

    def head(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        layer = self.lm.get_output_embeddings()
        return layer.weight, layer.bias

    def plain_logits(self, token_ids: torch.Tensor) -> torch.Tensor:
        with self._precision(token_ids):
            logits: torch.Tensor = self.lm(token_ids.long(), use_cache=False).logits
        return logits

    def to_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {k.removeprefix("lm.").removesuffix(".default.weight"): x for k, x in arrays.items()}

    def from_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {
            "lm." + re.sub(r"(\.lora_[AB])$", r"\1.default.weight", k): x for k, x in arrays.items()
        }

    def export(self, folder: Path) -> None:
        lm = self.lm
        if hasattr(lm, "peft_config"):
            lm = _merged(copy.deepcopy(lm).to("cpu", torch.float32))
        lm.save_pretrained(folder)
        write_config(read_config(folder), folder)

    def _run(
        self, token_ids: torch.Tensor, layers: _Layers, **inputs: torch.Tensor
    ) -> tuple[torch.Tensor, _Layers]:
        past = DynamicCache()
        for keys, values in layers:  # Not through `update`, which would copy them.
            past.layers.append(layer := DynamicLayer())
            layer.lazy_initialization(keys, values)
            layer.keys, layer.values = keys, values
        with self._precision(token_ids):
            output = self.lm.base_model(
                token_ids.long(), **{self._cache_argument: past}, use_cache=True, **inputs
            )
        return output.last_hidden_state, [(layer.keys, layer.values) for layer in past.layers]

    def _precision(self, like: torch.Tensor) -> torch.autocast:
        return torch.autocast(like.device.type, torch.bfloat16, enabled=self._bfloat16)


def load(folder: Path, options: LoadOptions, device: str) -> TransformersModel:
    if is_quantized(read_config(folder)):
        raise ModelError(f"{folder} is quantised; use an unquantised model, or MLX if it is MLX's")
    lora = options.lora
    dtype = torch.bfloat16 if options.bfloat16 and lora.rank else torch.float32
    lm, report = (AutoModel if options.headless else AutoModelForCausalLM).from_pretrained(
        folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ModelError(f"{folder} lacks the weight {min(report['missing_keys'])}")
    # The padding id often ends a turn too, and its embedding must train as on other backends.
    lm.get_input_embeddings().padding_idx = None
    if lora.rank:
        from peft import LoraConfig, inject_adapter_in_model

        kinds = {
            name.rpartition(".")[2]: isinstance(layer, Conv1D)
            for name, layer in lm.base_model.named_modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        }
        require_targets(lora.targets, set(kinds))
        settings = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=list(lora.targets),
            fan_in_fan_out=any(kinds.values()),
        )
        lm = inject_adapter_in_model(settings, lm)
        for parameter in lm.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    return TransformersModel(lm, options.bfloat16)


def _merged(lm: PreTrainedModel) -> PreTrainedModel:
    from peft.tuners.lora import LoraLayer

    for name, layer in list(lm.named_modules()):
        if isinstance(layer, LoraLayer):
            layer.merge()
            lm.set_submodule(name, layer.get_base_layer())
    del lm.peft_config
    return lm
