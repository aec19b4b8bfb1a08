"""Between Hugging Face's safetensors and the decoder's stacked layers."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import chain, product
from pathlib import Path
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from safetensors.numpy import save_file

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.language import LoRAConfig
from rlnn_core.errors import ConfigError, ModelError
from rlnn_core.language.model.architecture import Settings, text_name, text_settings
from rlnn_core.language.model.folder import (
    is_quantized,
    read_config,
    text_only_config,
    write_config,
)
from rlnn_core.language.model.loading import resolve_targets
from rlnn_core.language.model.weight_files import weights_on_disk, write_weights
from rlnn_core.language.protocols import LoadOptions
from rlnn_core.storage.tensors import OnDisk
from rlnn_jax.engine import ENGINE
from rlnn_jax.language.architecture import (
    Architecture,
    layer_weights,
    linear_layers,
    require_family,
)
from rlnn_jax.language.decoder import EMBEDDING, HEAD, NORM, Decoder, Frozen, Weights

T = TypeVar("T")
_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")


class PretrainedDecoder(Decoder):
    stores_separately = True
    folder: Path

    def to_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        stored: dict[str, HostArray] = {}
        for path, array in arrays.items():
            group, _, name = path.partition(".")
            if group == "layers":
                stored |= {f"model.layers.{index}.{name}": x for index, x in enumerate(array)}
            else:
                stored[name] = array
        return stored

    def from_stored(self, arrays: Mapping[str, HostArray]) -> dict[str, HostArray]:
        outer, layers = _by_layer(arrays)
        stacked = {f"layers.{name}": np.stack(own) for name, own in layers.items()}
        return {f"outer.{name}": x for name, x in outer.items()} | stacked

    def export(self, folder: Path) -> None:
        self.export_as(folder, "float32", {})

    def export_as(self, folder: Path, dtype: str, more: Mapping[str, HostArray]) -> None:
        added = {name: x.astype(jnp.dtype(dtype)) for name, x in more.items()}
        save = partial(save_file, metadata={"format": "pt"})
        write_weights(folder, chain(self.exported(dtype), added.items()), save)
        write_config(text_only_config(self.folder), folder, dtype)

    def exported(self, dtype: str) -> Iterator[tuple[str, HostArray]]:
        def of_layer(name: str, index: int) -> HostArray:
            return ENGINE.to_numpy(self.layers[name].get_value()[index])

        kind = jnp.dtype(dtype)
        for name, weight in self.outer.items():
            yield name, ENGINE.to_numpy(weight.get_value()).astype(kind, copy=False)
        own = [name for name in self.layers if ".lora_" not in name]
        for index, name in product(range(len(self.shape.windows)), own):
            x, layer = of_layer(name, index), name.removesuffix(".weight")
            if f"{layer}.lora_A" in self.layers:
                change = of_layer(f"{layer}.lora_B", index) @ of_layer(f"{layer}.lora_A", index)
                x = x + self.shape.lora_scale * change
            yield f"model.layers.{index}.{name}", x.astype(kind, copy=False)


def load(folder: Path, options: LoadOptions, device: str) -> PretrainedDecoder:
    config, lora = read_config(folder), options.lora
    if is_quantized(config):
        raise ModelError(f"{folder} is quantised; use an unquantised model, or MLX if it is MLX's")
    if options.four_bit:
        raise ConfigError("JAX has no load_in_4bit; use Torch or MLX, or dtype=bfloat16")
    require_family(config.get("model_type"))
    settings = text_settings(folder)
    products = jnp.bfloat16 if options.bfloat16 else jnp.float32
    shape = Architecture.read(settings, lora.alpha / max(lora.rank, 1), products)
    outer, layers = _by_layer(_find_weights(folder, settings, options.headless))
    kind, dtype = (Frozen, products) if options.frozen else (nnx.Param, jnp.float32)

    def placed(array: HostArray) -> Array:
        return ENGINE.to_device(array, device)

    outside: Weights = {k: kind(placed(_read([x], dtype)[0])) for k, x in outer.items()}
    inside: Weights = {k: kind(placed(_read(x, dtype))) for k, x in layers.items()}
    adapters = _adapters({k: x.shape for k, x in inside.items()}, linear_layers(settings), lora)
    inside |= {name: nnx.Param(placed(x)) for name, x in adapters.items()}
    model = PretrainedDecoder(shape, outside, inside)
    model.folder = folder
    return model


def _read(layers: Sequence[OnDisk], dtype: DTypeLike) -> HostArray:
    """Stacked, with only one layer's part of the file in memory at a time."""
    stack = np.empty((len(layers), *layers[0].shape), dtype)
    for index, each in enumerate(layers):
        x = each.view()
        stack[index] = x.view(jnp.bfloat16) if x.dtype == np.uint16 else x
    return stack


def _find_weights(folder: Path, settings: Settings, headless: bool) -> dict[str, OnDisk]:
    """Exactly those that transformers would use."""
    found = {text_name(name): x for name, x in weights_on_disk(folder).items()}
    needed = [EMBEDDING, NORM]
    # transformers unties a head that is stored and differs.
    both = [found[name].view() for name in (HEAD, EMBEDDING) if name in found]
    differs = len(both) == 2 and not np.array_equal(both[0], both[1])
    if not headless and (differs or not settings["tie_word_embeddings"]):
        needed.append(HEAD)
    for index in range(settings["num_hidden_layers"]):
        needed += [f"model.layers.{index}.{name}" for name in layer_weights(settings)]
    if missing := [name for name in needed if name not in found]:
        raise ModelError(f"{folder} lacks the weight {missing[0]}")
    return {name: found[name] for name in needed}


def _by_layer(arrays: Mapping[str, T]) -> tuple[dict[str, T], dict[str, list[T]]]:
    outer = {}
    layers: dict[str, dict[int, T]] = defaultdict(dict)
    for name, array in arrays.items():
        if found := _IN_A_LAYER.fullmatch(name):
            layers[found[2]][int(found[1])] = array
        else:
            outer[name] = array
    return outer, {name: [own[i] for i in range(len(own))] for name, own in layers.items()}


def _adapters(
    shapes: Mapping[str, tuple[int, ...]], names: list[str], lora: LoRAConfig
) -> dict[str, HostArray]:
    if not lora.rank:
        return {}
    linear = {name.rpartition(".")[2]: name for name in names}
    adapters = {}
    for name in (linear[target] for target in resolve_targets(lora.targets, set(linear))):
        depth, outputs, inputs = shapes[f"{name}.weight"]
        adapters[f"{name}.lora_A"] = np.zeros((depth, lora.rank, inputs), np.float32)
        adapters[f"{name}.lora_B"] = np.zeros((depth, outputs, lora.rank), np.float32)
    return adapters
