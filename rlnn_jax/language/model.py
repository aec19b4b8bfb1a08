"""Between Hugging Face's safetensors and the decoder's stacked layers."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from safetensors.numpy import load_file, save_file

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LoRAConfig
from rlnn_core.errors import ModelError
from rlnn_core.language.model.architecture import Settings, text_name, text_settings
from rlnn_core.language.model.folder import (
    is_quantized,
    read_config,
    text_only_config,
    write_config,
)
from rlnn_core.language.model.loading import resolve_targets
from rlnn_core.language.protocols import LoadOptions
from rlnn_jax.engine import ENGINE
from rlnn_jax.language.architecture import (
    Architecture,
    layer_weights,
    linear_layers,
    require_family,
)
from rlnn_jax.language.decoder import EMBEDDING, HEAD, NORM, Decoder, Frozen, Weights

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")


class PretrainedDecoder(Decoder):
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
        groups = zip(("outer", "layers"), _stacked(arrays), strict=True)
        return {f"{group}.{name}": x for group, own in groups for name, x in own.items()}

    def export(self, folder: Path) -> None:
        self.export_as(folder, "float32", {})

    def export_as(self, folder: Path, dtype: str, more: Mapping[str, HostArray]) -> None:
        weights = self.to_stored(ENGINE.runtime().weights(self))
        for layer in [name.removesuffix(".lora_A") for name in weights if name.endswith(".lora_A")]:
            change = weights.pop(f"{layer}.lora_B") @ weights.pop(f"{layer}.lora_A")
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + self.shape.lora_scale * change
        weights = {
            k: x.astype(jnp.dtype(dtype), copy=False) for k, x in {**weights, **more}.items()
        }
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        write_config(text_only_config(self.folder), folder, dtype)


def load(folder: Path, options: LoadOptions, device: str) -> PretrainedDecoder:
    config, lora = read_config(folder), options.lora
    if is_quantized(config):
        raise ModelError(f"{folder} is quantised; use an unquantised model, or MLX if it is MLX's")
    require_family(config.get("model_type"))
    settings = text_settings(folder)
    products = jnp.bfloat16 if options.bfloat16 else jnp.float32
    shape = Architecture.read(settings, lora.alpha / max(lora.rank, 1), products)
    outer, layers = _stacked(_read_weights(folder, settings, options.headless))
    kind, dtype = (Frozen, products) if lora.rank or options.headless else (nnx.Param, jnp.float32)

    def held(
        arrays: Mapping[str, HostArray],
        kind: Callable[[jax.Array], nnx.Variable[jax.Array]],
        dtype: DTypeLike,
    ) -> Weights:
        return {
            k: kind(ENGINE.to_device(jax.device_put(x.astype(dtype)), device))
            for k, x in arrays.items()
        }

    adapters = held(_adapters(layers, linear_layers(settings), lora), nnx.Param, jnp.float32)
    model = PretrainedDecoder(shape, held(outer, kind, dtype), held(layers, kind, dtype) | adapters)
    model.folder = folder
    return model


def _read_weights(folder: Path, settings: Settings, headless: bool) -> dict[str, HostArray]:
    """Exactly those that transformers would use."""
    files = sorted(folder.glob("model*.safetensors"))
    found = {text_name(k): x for file in files for k, x in load_file(file).items()}
    needed = [EMBEDDING, NORM]
    # transformers unties a head that is stored and differs.
    differs = HEAD in found and not np.array_equal(found[HEAD], found.get(EMBEDDING, ()))
    if not headless and (differs or not settings["tie_word_embeddings"]):
        needed.append(HEAD)
    for index in range(settings["num_hidden_layers"]):
        needed += [f"model.layers.{index}.{name}" for name in layer_weights(settings)]
    if missing := [name for name in needed if name not in found]:
        raise ModelError(f"{folder} lacks the weight {missing[0]}")
    return {name: found[name] for name in needed}


def _stacked(arrays: Mapping[str, HostArray]) -> tuple[dict[str, HostArray], dict[str, HostArray]]:
    outer = {}
    layers: dict[str, dict[int, HostArray]] = defaultdict(dict)
    for name, array in arrays.items():
        if found := _IN_A_LAYER.fullmatch(name):
            layers[found[2]][int(found[1])] = array
        else:
            outer[name] = array
    return outer, {
        name: np.stack([own[i] for i in range(len(own))]) for name, own in layers.items()
    }


def _adapters(
    layers: Mapping[str, HostArray], names: list[str], lora: LoRAConfig
) -> dict[str, HostArray]:
    if not lora.rank:
        return {}
    linear = {name.rpartition(".")[2]: name for name in names}
    adapters = {}
    for name in (linear[target] for target in resolve_targets(lora.targets, set(linear))):
        depth, outputs, inputs = layers[f"{name}.weight"].shape
        adapters[f"{name}.lora_A"] = np.zeros((depth, lora.rank, inputs))
        adapters[f"{name}.lora_B"] = np.zeros((depth, outputs, lora.rank))
    return adapters
