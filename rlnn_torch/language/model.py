"""A transformers model, with peft's adapters, as a `LanguageModel`."""

import copy
import inspect
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    DynamicCache,
    PreTrainedModel,
)
from transformers.pytorch_utils import Conv1D

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LoRAConfig
from rlnn_core.errors import ModelError, require_extra
from rlnn_core.language.model.adapters import odd_setting
from rlnn_core.language.model.architecture import RECURRENT_LAYERS, has_recurrent_layers
from rlnn_core.language.model.folder import as_ids, is_quantized, read_config, write_config
from rlnn_core.language.model.loading import resolve_targets
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.model.weight_files import write_weights
from rlnn_core.language.protocols import LoadOptions, PlainModel
from rlnn_core.language.sampling.caches import joined
from rlnn_torch.blocks import blocks_of
from rlnn_torch.engine import ENGINE
from rlnn_torch.language import linears
from rlnn_torch.language.cache import Layers, as_cache, as_layers, as_roomy_cache
from rlnn_torch.language.merging import published
from rlnn_torch.language.recomputing import recompute

_REACHES = ("sliding_window", "attention_chunk_size", "window_size")


class _Cache(NamedTuple):
    layers: Layers
    visible: torch.Tensor
    """[rows, slots]: false at a prompt's padding."""


class TransformersModel(torch.nn.Module):
    stores_separately = True

    def __init__(self, lm: PreTrainedModel, bfloat16: bool) -> None:
        super().__init__()
        self.lm, self.is_narrow = lm, bfloat16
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
        self._counts_slots = "window_size" in settings
        """GPT-Neo's masks have one entry for each position, so its cache cannot be wider."""
        self._transform = LogitTransform()

    def prefill(
        self, token_ids: torch.Tensor, lengths: torch.Tensor, room: int
    ) -> tuple[torch.Tensor, _Cache]:
        width = token_ids.shape[1]
        slots = torch.arange(width, device=token_ids.device)
        empty = as_cache([], self._recurrent, 0)
        if room == 0 or width + room <= self._reach:
            hidden, layers = self._run(token_ids, empty, position_ids=slots.expand_as(token_ids))
            return hidden, _Cache(layers, slots < lengths[:, None])
        # A window or a recurrence would count the padding between a prompt and its completion, so
        # it goes in front. That costs a mask, which the quickest attention kernels do not take.
        padding = (width - lengths[:, None]).long()
        positions, visible = (slots - padding).clamp(min=0), slots >= padding
        hidden, layers = self._run(
            token_ids.gather(1, positions), empty, position_ids=positions, attention_mask=visible
        )
        rows = torch.arange(len(hidden), device=hidden.device)[:, None]
        return hidden[rows, (slots + padding) % width], _Cache(layers, visible)

    def extend(self, token_ids: torch.Tensor, cache: _Cache) -> tuple[torch.Tensor, _Cache]:
        past = as_cache(cache.layers, self._recurrent, cache.visible.shape[1])
        return self._extend(token_ids, past, cache.visible)

    def extend_in_place(
        self, token_ids: torch.Tensor, cache: _Cache
    ) -> tuple[torch.Tensor, _Cache]:
        if self._recurrent:
            return self.extend(token_ids, cache)
        past = as_roomy_cache(cache.layers, cache.visible.shape[1])
        return self._extend(token_ids, past, cache.visible)

    def can_join(self) -> bool:
        return self._reach > 0 and not self._counts_slots

    def join(self, cache: _Cache, other: _Cache) -> _Cache:
        return _Cache(*joined(ENGINE, cache, other))

    def packing(self) -> AbstractContextManager[None]:
        return linears.packing(self)

    def select(self, cache: _Cache, rows: torch.Tensor) -> _Cache:
        layers = [tuple(x.index_select(0, rows) for x in held) for held in cache.layers]
        return _Cache(layers, cache.visible[rows])

    def can_retract(self, slots: int) -> bool:
        return slots <= self._reach

    def retract(self, cache: _Cache, counts: torch.Tensor) -> _Cache:
        slots = cache.visible.shape[1]
        kept = torch.arange(slots, device=counts.device) < slots - counts[:, None]
        return cache._replace(visible=cache.visible & kept)

    def freeze_padding(self, token: int) -> None:
        self.lm.get_input_embeddings().padding_idx = token

    def checkpoint_activations(self) -> None:
        for block in blocks_of(self.lm):
            recompute(block)

    def narrow(self) -> None:
        if self.is_narrow and all(p.requires_grad for p in self.parameters()):
            for layer in (x for block in blocks_of(self.lm) for x in block.modules()):
                if type(layer) is torch.nn.Linear:
                    layer.bfloat16().requires_grad_(False)

    @property
    def is_four_bit(self) -> bool:
        return any(hasattr(p, "quant_state") for p in self.parameters())

    def head(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        layer = self.lm.get_output_embeddings()
        return layer.weight, layer.bias

    def logits(self, hidden: torch.Tensor) -> torch.Tensor:
        layer = self.lm.get_output_embeddings()
        logits: torch.Tensor = layer(hidden.to(layer.weight.dtype))
        return logits

    def logit_transform(self) -> tuple[float, float | None]:
        return self._transform.scale, self._transform.cap

    def measure_logit_transform(self) -> None:
        layer = self.lm.get_output_embeddings()

        def finish(outputs: HostArray) -> HostArray:
            with layer.register_forward_hook(lambda *_: torch.tensor(outputs)), torch.no_grad():
                token = torch.ones(1, 1, dtype=torch.long, device=layer.weight.device)
                logits = self.lm(token, use_cache=False).logits
            return np.asarray(logits.float().cpu())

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
        self.export_as(folder, "float32", {})

    def export_as(self, folder: Path, dtype: str, more: Mapping[str, HostArray]) -> None:
        added = {name: torch.tensor(x, dtype=getattr(torch, dtype)) for name, x in more.items()}
        save = partial(save_file, metadata={"format": "pt"})
        write_weights(folder, chain(self.exported(dtype), added.items()), save)
        config = copy.deepcopy(self.lm.config)
        config.architectures = [type(self.lm).__name__]
        config.save_pretrained(folder)
        self.lm.generation_config.save_pretrained(folder)
        write_config(read_config(folder), folder, dtype)

    def exported(self, dtype: str) -> Iterator[tuple[str, torch.Tensor]]:
        return published(self.lm, getattr(torch, dtype))

    def _extend(
        self, token_ids: torch.Tensor, past: DynamicCache, before: torch.Tensor
    ) -> tuple[torch.Tensor, _Cache]:
        offsets = torch.arange(token_ids.shape[1], device=token_ids.device)
        positions = before.sum(1, keepdim=True) + offsets
        visible = torch.cat([before, torch.ones_like(token_ids, dtype=torch.bool)], dim=1)
        hidden, layers = self._run(token_ids, past, position_ids=positions, attention_mask=visible)
        return hidden, _Cache(layers, visible)

    def _run(
        self, token_ids: torch.Tensor, past: DynamicCache, **inputs: torch.Tensor
    ) -> tuple[torch.Tensor, Layers]:
        with self._precision(token_ids):
            output = self.lm.base_model(
                token_ids.long(), **{self._cache_argument: past}, use_cache=True, **inputs
            )
        return output.last_hidden_state, as_layers(past)

    def _precision(self, like: torch.Tensor) -> torch.autocast:
        """Its cache would hold a cast of every weight, though a pass uses each only once."""
        kind = like.device.type
        return torch.autocast(kind, torch.bfloat16, enabled=self.is_narrow, cache_enabled=False)


def load(folder: Path, options: LoadOptions, device: str) -> TransformersModel:
    if is_quantized(read_config(folder)):
        raise ModelError(f"{folder} is quantised; use an unquantised model, or MLX if it is MLX's")
    dtype = torch.bfloat16 if options.bfloat16 and options.frozen else torch.float32
    lm, report = (AutoModel if options.headless else AutoModelForCausalLM).from_pretrained(
        folder,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **(_in_four_bits(dtype, device) if options.four_bit else {}),
    )
    for layer in lm.modules() if options.four_bit else ():
        if hasattr(layer, "support_avx512bf16_for_cpu"):  # That kernel has no backward pass.
            layer.support_avx512bf16_for_cpu = False
    if report["missing_keys"]:
        raise ModelError(f"{folder} lacks the weight {min(report['missing_keys'])}")
    model = _prepared(lm, options)
    if device == "cpu":
        linears.quicken(lm)
    return model


def _in_four_bits(dtype: torch.dtype, device: str) -> dict[str, object]:
    """QLoRA's NF4 (Dettmers et al. 2023), a layer at a time as it is read."""
    require_extra("qlora", "bitsandbytes")
    settings = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
    )
    return {"quantization_config": settings, "device_map": {"": device}}


def wrap(model: object, lora: LoRAConfig) -> PlainModel | None:
    """A transformers or a peft model. Its weights that train become float32."""
    lm: Any = model.get_base_model() if hasattr(model, "get_base_model") else model
    if not isinstance(lm, PreTrainedModel):
        return None
    if lm.get_output_embeddings() is None or getattr(lm, "is_quantized", False):
        raise ModelError(f"model must be an unquantised causal language model, got {type(lm)}")
    scale = odd = None
    if configs := getattr(model, "peft_config", None):
        own = configs.get("default") if len(configs) == 1 else None
        if own is None or own.peft_type != "LORA":
            raise ModelError("a peft model must have one LoRA adapter, under the name 'default'")
        if lora.rank not in (0, own.r):
            raise ModelError(f"model has adapters of rank {own.r} already; drop lora.rank")
        odd = odd_setting({**own.to_dict(), "peft_type": "LORA"})
        scale, lora = own.lora_alpha / own.r ** (0.5 if own.use_rslora else 1), LoRAConfig()
    if not any(x.requires_grad for x in lm.parameters()):
        raise ModelError("no weight of model trains; load an adapter with is_trainable=True")
    narrow = any(x.dtype == torch.bfloat16 for x in lm.parameters())
    stops = as_ids(getattr(lm.generation_config, "eos_token_id", None))
    wrapped = _prepared(lm, LoadOptions(lora, narrow))
    return PlainModel(wrapped, lm.name_or_path or None, scale, stops, odd)


def _prepared(lm: PreTrainedModel, options: LoadOptions) -> TransformersModel:
    lora = options.lora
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
        if parameter.requires_grad and (lora.rank or not options.frozen):
            parameter.data = parameter.data.float()
    return model
