"""An mlx-lm model, with its LoRA layers, as a `LanguageModel`."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from mlx.nn.layers.base import Module
from mlx.nn.layers.linear import Linear
from mlx.nn.layers.quantized import QuantizedLinear, quantize
from mlx.utils import tree_flatten, tree_map, tree_unflatten
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache
from mlx_lm.models.switch_layers import SwitchLinear
from mlx_lm.tuner.lora import LoRALinear

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LoRAConfig
from rlnn_core.errors import ModelError
from rlnn_core.language.model.architecture import Settings, require_known_recurrence
from rlnn_core.language.model.folder import text_only_config, write_config
from rlnn_core.language.model.loading import resolve_targets
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.model.weight_files import write_weights
from rlnn_core.language.protocols import LoadOptions, PlainModel
from rlnn_core.language.sampling.caches import joined
from rlnn_mlx.engine import ENGINE
from rlnn_mlx.language.cache import AttentionCache, Held, Masks, RecurrentCache, RoomyCache
from rlnn_mlx.language.families import load_family
from rlnn_mlx.language.layout import published
from rlnn_mlx.language.mended_layers import FrozenPadding, mix_in
from rlnn_mlx.language.recomputing import Recomputed
from rlnn_mlx.modules import cloned

_BITS, _GROUP_SIZE = 4, 64
_Layer = AttentionCache | RecurrentCache
_Cache = tuple[list[Held], mx.array]
"""What each layer holds, and which slots are not padding."""


class MlxLmModel(Module):
    stores_separately = True

    def __init__(self, lm: Any, folder: Path | None, settings: Settings, frozen_head: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.lm, self._folder, self.frozen_head = lm, folder, frozen_head
        self._family, self._transform = settings["model_type"], LogitTransform()
        own = make_prompt_cache(lm)
        self._recurrent = frozenset(i for i, x in enumerate(own) if not hasattr(x, "keys"))
        if self._recurrent:
            require_known_recurrence(settings)

    def prefill(self, token_ids: mx.array, lengths: mx.array, room: int) -> tuple[mx.array, _Cache]:
        width = token_ids.shape[1]
        layers = self._caches([()] * len(self.lm.layers), Masks(width, None), lengths)
        return self._run(token_ids, layers, mx.arange(width) < lengths[:, None])

    def extend(
        self, token_ids: mx.array, cache: _Cache, kind: type[AttentionCache] = AttentionCache
    ) -> tuple[mx.array, _Cache]:
        past, before = cache
        visible = mx.concatenate([before, mx.ones(token_ids.shape, mx.bool_)], axis=1)
        layers = self._caches(past, Masks(token_ids.shape[1], before), None, kind)
        return self._run(token_ids, layers, visible)

    def extend_in_place(self, token_ids: mx.array, cache: _Cache) -> tuple[mx.array, _Cache]:
        return self.extend(token_ids, cache, RoomyCache)

    def can_join(self) -> bool:
        return not self._recurrent

    def join(self, cache: _Cache, other: _Cache) -> _Cache:
        return joined(ENGINE, cache, other)

    def select(self, cache: _Cache, rows: mx.array) -> _Cache:
        return [tuple(x[rows] for x in held) for held in cache[0]], cache[1][rows]

    def can_retract(self, slots: int) -> bool:
        return not self._recurrent

    def retract(self, cache: _Cache, counts: mx.array) -> _Cache:
        slots = cache[1].shape[1]
        return cache[0], mx.logical_and(cache[1], mx.arange(slots) < slots - counts[:, None])

    def freeze_padding(self, token: int) -> None:
        if (embedding := _body(self.lm).get("embed_tokens")) is not None:
            mix_in(embedding, FrozenPadding)
            embedding.padding = token

    def checkpoint_activations(self) -> None:
        for layer in self.lm.layers:
            if not isinstance(layer, Recomputed):
                mix_in(layer, Recomputed)

    @property
    def is_four_bit(self) -> bool:
        return any("scales" in layer for layer in self.lm.modules())

    @property
    def is_narrow(self) -> bool:
        return bool(self.head()[0].dtype != mx.float32)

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
        # mlx-lm's own masks lack the windows that `load_family` gives the layers.
        layers = self._caches([()] * len(self.lm.layers), Masks(token_ids.shape[1], None), None)
        windowed = hasattr(self.lm.layers[0], "window")
        logits: mx.array = self.lm(token_ids, cache=layers if windowed else None)
        return logits

    def logit_transform(self) -> tuple[float, float | None]:
        return self._transform.scale, self._transform.cap

    def measure_logit_transform(self) -> None:
        twin = cloned(self)
        layer = twin._last_layer()

        def finish(outputs: HostArray) -> HostArray:
            if "lm_head" in twin.lm:
                twin.lm["lm_head"] = lambda _: mx.array(outputs)
            else:
                vars(layer)["as_linear"] = lambda _: mx.array(outputs)
            return np.array(twin.lm(mx.array([[1]])).astype(mx.float32))

        self._transform = LogitTransform.measure(finish, len(layer.weight))

    def quantized(self) -> "MlxLmModel":
        """A 4-bit copy, or this model if it has no layer left to quantise."""
        if not any(_can_quantize(*named) for named in self.lm.named_modules()):
            return self
        twin = cloned(self)
        quantize(twin, _GROUP_SIZE, _BITS, class_predicate=_can_quantize)
        return twin

    def to_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {
            _recased(name.removeprefix("lm.")): x.T if ".lora_" in name else x
            for name, x in arrays.items()
        }

    def from_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        return {f"lm.{_recased(k)}": x.T.copy() if ".lora_" in k else x for k, x in arrays.items()}

    def export(self, folder: Path) -> None:
        self.export_as(folder, "float32", {})

    def export_as(self, folder: Path, dtype: str, more: Mapping[str, HostArray]) -> None:
        added = {name: mx.array(x, getattr(mx, dtype)) for name, x in more.items()}
        save = partial(mx.save_safetensors, metadata={"format": "pt"})
        weights = chain(self.exported(dtype), added.items())
        write_weights(folder, weights, lambda arrays, path: save(str(path), arrays))
        config = text_only_config(self._folder) if self._folder else asdict(self.lm.args)
        write_config(config, folder, dtype)

    def exported(self, dtype: str) -> Iterator[tuple[str, mx.array]]:
        """Nothing is computed until it is saved, and it is freed once its file is written."""
        stored = self._merged()
        for name in list(stored):
            yield name, stored.pop(name).astype(getattr(mx, dtype))

    def _merged(self) -> dict[str, mx.array]:
        """Unquantised, since rounding to 4 bits again would erase what the adapters learnt."""
        lm = cloned(self.lm)
        lm.set_dtype(mx.float32)
        adapted = [
            (k, x.fuse(dequantize=True)) for k, x in lm.named_modules() if isinstance(x, LoRALinear)
        ]
        if adapted:
            lm.update_modules(tree_unflatten(adapted))
        weights = dict(tree_flatten(utils.dequantize_model(lm).parameters()))
        return published(self._family, weights)

    def _caches(
        self,
        past: list[Held],
        masks: Masks,
        lengths: mx.array | None,
        kind: type[AttentionCache] = AttentionCache,
    ) -> list[_Layer]:
        return [
            RecurrentCache(held, lengths) if index in self._recurrent else kind(held, masks)
            for index, held in enumerate(past)
        ]

    def _run(
        self, token_ids: mx.array, layers: list[_Layer], visible: mx.array
    ) -> tuple[mx.array, _Cache]:
        hidden = _body(self.lm)(token_ids, cache=layers)
        return hidden, ([layer.held for layer in layers], visible)

    def _last_layer(self) -> Any:
        body = _body(self.lm)
        if not (layer := self.lm.get("lm_head") or body.get("embed_tokens") or body.get("wte")):
            raise ModelError(f"mlx-lm's {self._family} keeps its head where rlnn does not look")
        return layer


def load(folder: Path, options: LoadOptions, device: str) -> MlxLmModel:
    (lm, settings), frozen = load_family(folder, options.headless), options.frozen
    narrow = options.bfloat16 and frozen
    if narrow and device == "cpu" and any(isinstance(x, SwitchLinear) for x in lm.modules()):
        raise ModelError("on a CPU, MLX runs a mixture of experts only with dtype='float32'")
    lm.set_dtype(mx.bfloat16 if narrow else mx.float32)
    for layer in lm.layers if options.four_bit else ():
        quantize(layer, _GROUP_SIZE, _BITS, class_predicate=_can_quantize)
        mx.eval(layer.parameters())  # So that the whole model is never held unquantised.
    return _prepared(lm, folder, settings, options, frozen)


def wrap(model: Any, lora: LoRAConfig) -> PlainModel | None:
    """An mlx-lm model, with any LoRA layers. Its weights that train become float32."""
    if not (type(model).__module__.startswith("mlx_lm.") and hasattr(model, "args")):
        return None
    scales = {x.scale for x in model.modules() if isinstance(x, LoRALinear)}
    if len(scales) > 1 or (scales and lora.rank):
        raise ModelError("model has adapters already; they must have one scale, and lora.rank be 0")
    if not (scales or lora.rank) and any(isinstance(x, QuantizedLinear) for x in model.modules()):
        raise ModelError("quantised weights cannot train; set lora.rank")
    if scales:  # mlx-lm's own `load` leaves the base unfrozen.
        model.freeze()
        model.unfreeze(keys=["lora_a", "lora_b"])
    if not lora.rank:
        model.update(tree_map(lambda x: x.astype(mx.float32), model.trainable_parameters()))
    frozen = bool(scales or lora.rank)
    wrapped = _prepared(model, None, asdict(model.args), LoadOptions(lora, False), frozen)
    return PlainModel(wrapped, None, next(iter(scales), None))


def _prepared(
    lm: Any, folder: Path | None, settings: Settings, options: LoadOptions, frozen: bool
) -> MlxLmModel:
    if (lora := options.lora).rank:
        body = _body(lm)
        linear = {k: x for k, x in body.named_modules() if isinstance(x, Linear | QuantizedLinear)}
        targets = resolve_targets(lora.targets, {name.rpartition(".")[2] for name in linear})
        lm.freeze()
        adapted = [
            (name, LoRALinear.from_base(layer, lora.rank, scale=lora.alpha / lora.rank))
            for name, layer in linear.items()
            if name.rpartition(".")[2] in targets
        ]
        body.update_modules(tree_unflatten(adapted))
    model = MlxLmModel(lm, folder, settings, frozen)
    if not options.headless:
        model.measure_logit_transform()
    return model


def _can_quantize(_: str, layer: Module) -> bool:
    return hasattr(layer, "to_quantized") and layer.weight.shape[-1] % _GROUP_SIZE == 0


def _body(lm: Any) -> Any:
    if (body := lm.get("model") or lm.get("transformer")) is None:
        raise ModelError(f"mlx-lm's {lm.model_type} keeps its layers where rlnn does not look")
    return body


def _recased(name: str) -> str:
    return re.sub(r"(?<=\.lora_)[abAB]$", lambda letter: letter[0].swapcase(), name)
