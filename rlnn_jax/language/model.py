"""Between Hugging Face's safetensors and the decoder's stacked layers."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from safetensors.numpy import load_file, save_file

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LoRAConfig
from rlnn_core.errors import ModelError
from rlnn_core.language.model.folder import is_quantized, read_config, write_config
from rlnn_core.language.model.loading import require_targets
from rlnn_core.language.protocols import LoadOptions
from rlnn_jax.engine import ENGINE
from rlnn_jax.language.decoder import EMBEDDING, HEAD, Architecture, Decoder, Frozen, Weights

_IN_A_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_IN_EVERY_LAYER = (
    *("input_layernorm", "post_attention_layernorm"),
    *(f"self_attn.{name}_proj" for name in "qkvo"),
    *(f"mlp.{name}_proj" for name in ("gate", "up", "down")),
)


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
        weights = self.to_stored(ENGINE.runtime().weights(self))
        for layer in [name.removesuffix(".lora_A") for name in weights if name.endswith(".lora_A")]:
            change = weights.pop(f"{layer}.lora_B") @ weights.pop(f"{layer}.lora_A")
            weights[f"{layer}.weight"] = weights[f"{layer}.weight"] + self.shape.lora_scale * change
        save_file(weights, folder / "model.safetensors", {"format": "pt"})
        write_config(read_config(self.folder), folder)


def load(folder: Path, options: LoadOptions, device: str) -> PretrainedDecoder:
    config, lora = read_config(folder), options.lora
    if is_quantized(config):
        raise ModelError(f"{folder} is quantised; use an unquantised model, or MLX if it is MLX's")
    if options.headless:
        config["tie_word_embeddings"] = True
    products = jnp.bfloat16 if options.bfloat16 else jnp.float32
    shape = Architecture.read(config, lora.alpha / max(lora.rank, 1), products)
    outer, layers = _stacked(_read_weights(folder, config))
    kind, dtype = (Frozen, products) if lora.rank else (nnx.Param, jnp.float32)

    def held(
        arrays: Mapping[str, HostArray],
        kind: Callable[[jax.Array], nnx.Variable[jax.Array]],
        dtype: DTypeLike,
    ) -> Weights:
        return {
            k: kind(ENGINE.to_device(jax.device_put(x.astype(dtype)), device))
            for k, x in arrays.items()
        }

    adapters = held(_adapters(layers, lora), nnx.Param, jnp.float32)
    model = PretrainedDecoder(shape, held(outer, kind, dtype), held(layers, kind, dtype) | adapters)
    model.folder = folder
    return model


def _read_weights(folder: Path, config: Mapping[str, Any]) -> dict[str, HostArray]:
    files = sorted(folder.glob("model*.safetensors"))
    found = {k: x for file in files for k, x in load_file(file).items() if "rotary_emb" not in k}
    needed = [EMBEDDING, "model.norm.weight", HEAD]
    if config.get("tie_word_embeddings", False):
        found.pop(needed.pop(), None)
    for index in range(config["num_hidden_layers"]):
        needed += [f"model.layers.{index}.{name}.weight" for name in _IN_EVERY_LAYER]
    if missing := [name for name in needed if name not in found]:
        raise ModelError(f"{folder} lacks the weight {missing[0]}")
    return found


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


def _adapters(layers: Mapping[str, HostArray], lora: LoRAConfig) -> dict[str, HostArray]:
    if not lora.rank:
        return {}
    linear = {name.rpartition(".")[2]: name for name in _IN_EVERY_LAYER if name.endswith("_proj")}
    require_targets(lora.targets, set(linear))
    adapters = {}
    for name in (linear[target] for target in lora.targets):
        depth, outputs, inputs = layers[f"{name}.weight"].shape
        adapters[f"{name}.lora_A"] = np.zeros((depth, lora.rank, inputs))
        adapters[f"{name}.lora_B"] = np.zeros((depth, outputs, lora.rank))
    return adapters
