"""LoRA adapters as peft and mlx-lm store them."""

import json
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LoRAConfig
from rlnn_core.errors import ModelError
from rlnn_core.language.model.folder import ADAPTER_CONFIG, read_json
from rlnn_core.storage.tensors import as_float32, mapped, write_tensors

SCORE = "score.weight"
_FILES = {"peft": "adapter_model.safetensors", "mlx-lm": "adapters.safetensors"}
_PEFT_PREFIX = "base_model.model."
_LORA = re.compile(r"(.+\.lora_)(?:([AB])\.weight|([ab]))")
_NOT_PLAIN = (
    *("use_dora", "rank_pattern", "alpha_pattern", "lora_bias", "layer_replication"),
    *("target_parameters", "trainable_token_indices", "alora_invocation_tokens", "use_qalora"),
)
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class Adapter(NamedTuple):
    weights: dict[str, HostArray]
    """`LAYER.lora_A`, [rank, inputs], and `LAYER.lora_B`, [outputs, rank]."""
    scale: float
    base: str | None
    revision: str | None = None
    score: HostArray | None = None
    """A reward model's head, [1, features]."""

    @property
    def lora(self) -> LoRAConfig:
        rank = next(len(x) for name, x in self.weights.items() if name.endswith("lora_A"))
        targets = sorted({name.split(".")[-2] for name in self.weights})
        return LoRAConfig(rank=rank, alpha=self.scale * rank, targets=tuple(targets))

    def placed(self, own: Mapping[str, HostArray]) -> dict[str, HostArray]:
        """Under the names of a model's `own` adapters, where a library's prefix may differ."""
        names = {_from_its_layer(name): name for name in own}
        for name, x in self.weights.items():
            if (mine := names.get(_from_its_layer(name))) is None or own[mine].shape != x.shape:
                raise ModelError(f"the adapter's {name}, of {x.shape}, does not fit {self.base}")
        placed = {names[_from_its_layer(name)]: x for name, x in self.weights.items()}
        if len(placed) < len(self.weights):
            raise ModelError(f"the adapter is for more than the language model of {self.base}")
        return placed


def read_adapter(folder: Path) -> Adapter:
    config = read_json(folder / ADAPTER_CONFIG)
    of_mlx = "lora_parameters" in config
    if odd := odd_setting(config):
        raise ModelError(
            f"the adapter in {folder} has {odd}, and rlnn loads only plain LoRA; merge it into its "
            "base with the library that made it"
        )
    _, stored = mapped(folder / _FILES["mlx-lm" if of_mlx else "peft"], ModelError)
    weights, score = {}, None
    for name, x in stored.items():
        if found := _LORA.fullmatch(name := name.removeprefix(_PEFT_PREFIX)):
            weights[found[1] + (found[2] or found[3].upper())] = as_float32(x.T if found[3] else x)
        elif name == SCORE:
            score = as_float32(x)
        else:
            raise ModelError(f"{folder} holds {name}, which is no LoRA weight; merge it with peft")
    try:
        if not weights:
            raise KeyError("any LoRA weights")
        if of_mlx:
            scale, base = config["lora_parameters"]["scale"], config.get("model")
        else:
            rank, base = config["r"], config.get("base_model_name_or_path")
            scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise ModelError(f"the adapter in {folder} lacks {error}") from None
    if not base:
        raise ModelError(f"{folder / ADAPTER_CONFIG} does not name the adapter's base model")
    return Adapter(weights, scale, base, config.get("revision"), score)


def write_adapter(adapter: Adapter, folder: Path, library: str) -> None:
    lora, config = adapter.lora, dict[str, Any]()
    if library == "peft":
        # mlx-lm calls GPT-2's trunk `model`.
        weights = {
            _PEFT_PREFIX + re.sub(r"^model\.h\.", "transformer.h.", name) + ".weight": x
            for name, x in adapter.weights.items()
        }
        transposed = any(".c_" in name and ".h." in name for name in weights)  # GPT-2's layers.
        config |= {"peft_type": "LORA", "task_type": "CAUSAL_LM", "fan_in_fan_out": transposed}
        config |= {"base_model_name_or_path": adapter.base, "revision": adapter.revision}
        config |= {"r": lora.rank, "lora_alpha": lora.alpha, "target_modules": lora.targets}
        if adapter.score is not None:
            weights[_PEFT_PREFIX + SCORE] = adapter.score
            config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
    elif adapter.score is not None:
        raise ModelError("mlx-lm loads no reward models; set adapter_format=peft")
    else:
        weights = {
            re.sub(r"^transformer\.", "model.", name[:-1]) + name[-1].lower(): x.T
            for name, x in adapter.weights.items()
        }
        places = [_from_its_layer(name).split(".") for name in weights]
        keys = sorted({".".join(place[1:-1]) for place in places})
        settings = {"rank": lora.rank, "scale": adapter.scale, "dropout": 0.0, "keys": keys}
        config |= {"fine_tune_type": "lora", "model": adapter.base, "lora_parameters": settings}
        config["num_layers"] = 1 + max(int(place[0]) for place in places)
    write_tensors(folder / _FILES[library], {k: np.asarray(x) for k, x in weights.items()})
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2))


def _from_its_layer(name: str) -> str:
    return re.sub(r"^.*?\.(?=\d+\.)", "", name)


def odd_setting(config: Mapping[str, Any]) -> str | None:
    """The first that makes an adapter more than plain LoRA, with its value."""
    odd = [name for name in _NOT_PLAIN if config.get(name)]
    odd += [
        x for x in ("peft_type", "fine_tune_type") if str(config.get(x, "lora")).lower() != "lora"
    ]
    odd += ["init_lora_weights"] * str(config.get("init_lora_weights")).startswith(
        _CHANGES_THE_BASE
    )
    return f"{odd[0]}={config[odd[0]]!r}" if odd else None
