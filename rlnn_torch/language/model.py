"""A transformers model, with peft's adapters, as a `LanguageModel`."""

import copy
import inspect
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from transformers import AutoModel, AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError
from rlnn_core.language.model.architecture import RECURRENT_LAYERS, has_recurrent_layers
from rlnn_core.language.model.folder import is_quantized, read_config, write_config
from rlnn_core.language.model.loading import resolve_targets
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.protocols import LoadOptions
from rlnn_torch.language.cache import Layers, as_cache, as_layers

_REACHES = ("sliding_window", "attention_chunk_size", "window_size")


class _Cache(NamedTuple):
    layers: Layers
    visible: torch.Tensor
    """[rows, slots]: false at a prompt's padding."""


class TransformersModel(torch.nn.Module):
    def __init__(self, lm: PreTrainedModel, bfloat16: bool) -> None:
        super().__init__()
        self.lm, self._bfloat16 = lm, bfloat16
        renamed = "cache" in inspect.signature(lm.base_model.forward).parameters
        self._cache_argument = "cache" if renamed else "past_key_values"
        config = lm.config.get_text_config(decoder=True)
        settings = config.to_dict() | {"layer_types": getattr(config, "layer_types", None)}
        kinds = settings["layer_types"] if has_recurrent_layers(settings) else ()
        self._recurrent = tuple(kind in RECURRENT_LAYERS for kind in kinds)
        reaches = [x for key in _REACHES if isinstance(x := settings.get(key), int) and x > 0]
        by_slot = kinds or settings.get("attn_config", {}).get("alibi")
        self._reach = 0 if by_slot else min(reaches, default=math.inf)
        """The most slots among which a gap of padding changes nothing."""
        self._transform = LogitTransform()

    def prefill(
        self, token_ids: torch.Tensor, lengths: torch.Tensor, room: int
    ) -> tuple[torch.Tensor, _Cache]:
        width = token_ids.shape[1]
        slots = torch.arange(width, device=token_ids.device)
        if room == 0 or width + room <= self._reach:
            hidden, layers = self._run(token_ids, [], 0, position_ids=slots.expand_as(token_ids))
            return hidden, _Cache(layers, slots < lengths[:, None])
        # A window or a recurrence would count the padding between a prompt and its completion, so
        # it goes in front. That costs a mask, which the quickest attention kernels do not take.
        padding = (width - lengths[:, None]).long()
        positions, visible = (slots - padding).clamp(min=0), slots >= padding
        hidden, layers = self._run(
            token_ids.gather(1, positions), [], 0, position_ids=positions, attention_mask=visible
        )
        rows = torch.arange(len(hidden), device=hidden.device)[:, None]
        return hidden[rows, (slots + padding) % width], _Cache(layers, visible)

    def extend(self, token_ids: torch.Tensor, cache: _Cache) -> tuple[torch.Tensor, _Cache]:
        offsets = torch.arange(token_ids.shape[1], device=token_ids.device)
        positions = cache.visible.sum(1, keepdim=True) + offsets
        visible = torch.cat([cache.visible, torch.ones_like(token_ids, dtype=torch.bool)], dim=1)
        filled = cache.visible.shape[1]
        hidden, layers = self._run(
            token_ids, cache.layers, filled, position_ids=positions, attention_mask=visible
        )
        return hidden, _Cache(layers, visible)

    def select(self, cache: _Cache, rows: torch.Tensor) -> _Cache:
        layers = [tuple(x.index_select(0, rows) for x in held) for held in cache.layers]
        return _Cache(layers, cache.visible[rows])

    def head(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        layer = self.lm.get_output_embeddings()
        return layer.weight, layer.bias

    def logit_transform(self) -> tuple[float, float | None]:
        return self._transform.scale, self._transform.cap

    def measure_logit_transform(self) -> None:
        layer = self.lm.get_output_embeddings()

        def finish(outputs: HostArray) -> HostArray:
            with layer.register_forward_hook(lambda *_: torch.tensor(outputs)), torch.no_grad():
                logits = self.lm(torch.ones(1, 1, dtype=torch.long), use_cache=False).logits
            return np.asarray(logits.float())

        self._transform = LogitTransform.measure(finish, len(layer.weight))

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
        self, token_ids: torch.Tensor, layers: Layers, filled: int, **inputs: torch.Tensor
    ) -> tuple[torch.Tensor, Layers]:
        past = as_cache(layers, self._recurrent, filled)
        with self._precision(token_ids):
            output = self.lm.base_model(
                token_ids.long(), **{self._cache_argument: past}, use_cache=True, **inputs
            )
        return output.last_hidden_state, as_layers(past)

    def _precision(self, like: torch.Tensor) -> torch.autocast:
        return torch.autocast(like.device.type, torch.bfloat16, enabled=self._bfloat16)


def load(folder: Path, options: LoadOptions, device: str) -> TransformersModel:
    if is_quantized(read_config(folder)):
        raise ModelError(f"{folder} is quantised; use an unquantised model, or MLX if it is MLX's")
    lora = options.lora
    dtype = (
        torch.bfloat16 if options.bfloat16 and (lora.rank or options.headless) else torch.float32
    )
    lm, report = (AutoModel if options.headless else AutoModelForCausalLM).from_pretrained(
        folder, dtype=dtype, use_safetensors=True, trust_remote_code=False, output_loading_info=True
    )
    if report["missing_keys"]:
        raise ModelError(f"{folder} lacks the weight {min(report['missing_keys'])}")
    if lm.config.model_type == "gemma2":  # Only this one caps the attention's scores.
        lm.set_attn_implementation("eager")
    # The padding id often ends a turn too, and its embedding must train as on other backends.
    lm.get_input_embeddings().padding_idx = None
    model = TransformersModel(lm, options.bfloat16)
    if not options.headless:
        model.measure_logit_transform()
    if lora.rank:
        from peft import LoraConfig, inject_adapter_in_model

        kinds = {
            name.rpartition(".")[2]: isinstance(layer, Conv1D)
            for name, layer in lm.base_model.named_modules()
            if isinstance(layer, torch.nn.Linear | Conv1D)
        }
        settings = LoraConfig(
            r=lora.rank,
            lora_alpha=lora.alpha,
            target_modules=list(resolve_targets(lora.targets, set(kinds))),
            fan_in_fan_out=any(kinds.values()),
        )
        inject_adapter_in_model(settings, lm)
        for parameter in lm.parameters():
            if parameter.requires_grad:
                parameter.data = parameter.data.float()
    return model


def _merged(lm: PreTrainedModel) -> PreTrainedModel:
    from peft.tuners.lora import LoraLayer

    adapted = [(name, x) for name, x in lm.named_modules() if isinstance(x, LoraLayer)]
    for _, layer in adapted:
        layer.merge()
    for name, layer in adapted:
        if not name.endswith(".base_layer"):  # Joined experts have one adapter inside another.
            lm.set_submodule(name, layer.get_base_layer())
    del lm.peft_config
    return lm
