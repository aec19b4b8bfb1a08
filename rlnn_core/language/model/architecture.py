"""What a model's configuration says of its layers, read as transformers reads it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from rlnn_core.errors import ModelError, require_extra

Settings: TypeAlias = Mapping[str, Any]

RECURRENT_FAMILIES = ("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "lfm2")
"""Those whose recurrent layers are known to skip padding, and to go on from a stored state."""
RECURRENT_LAYERS = ("linear_attention", "conv")
_OTHER_STATEFUL_LAYERS = ("hybrid", "hybrid_sliding", "mamba")
_SLIDING_THROUGHOUT = ("mistral", "mixtral", "phi3", "phimoe", "qwen3_moe", "starcoder2")
_PERIODS = {
    **dict.fromkeys(("gemma3_text", "cohere2"), "sliding_window_pattern"),
    **dict.fromkeys(("qwen3_5_text", "qwen3_5_moe_text", "qwen3_next"), "full_attention_interval"),
}
"""The key for how often a layer attends to every token."""


def text_settings(folder: Path) -> dict[str, Any]:
    """The text model's settings with every default filled in, which a file may leave out."""
    require_extra("llm", "transformers")
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        settings: dict[str, Any] = config.get_text_config(decoder=True).to_dict()
    except Exception as error:
        raise ModelError(f"transformers cannot read {folder / 'config.json'}: {error}") from error
    settings.pop("_name_or_path", None)
    if hasattr(config, "tie_word_embeddings") and config.model_type == "gemma3":
        # The outer model owns the head. Qwen3.5 is loaded as its text model, which owns its own.
        settings["tie_word_embeddings"] = bool(config.tie_word_embeddings)
    return settings


def text_name(name: str) -> str:
    """A weight's name within the text model, if it is stored beside a vision tower."""
    return re.sub(r"^model\.language_model\.", "model.", name).removeprefix("language_model.")


def layer_kinds(settings: Settings, depth: int) -> list[str]:
    """Each layer's kind, under transformers' names."""
    family = settings.get("model_type")
    if family in _SLIDING_THROUGHOUT:
        return ["sliding_attention" if settings.get("sliding_window") else "full_attention"] * depth
    kinds = None if family == "llama" else settings.get("layer_types")
    return list(kinds or ["full_attention"] * depth)


def layer_windows(settings: Settings, depth: int) -> list[int | None]:
    """How many tokens each layer sees, its own included. None is all of them."""
    window = settings.get("sliding_window")
    return [window if x == "sliding_attention" else None for x in layer_kinds(settings, depth)]


def has_recurrent_layers(settings: Settings) -> bool:
    """Refuses the families whose state rlnn cannot share between the completions of a prompt."""
    kinds = set(settings.get("layer_types") or settings.get("layers_block_type") or ())
    if kinds.isdisjoint(RECURRENT_LAYERS + _OTHER_STATEFUL_LAYERS):
        return False
    require_known_recurrence(settings)
    return True


def require_known_recurrence(settings: Settings) -> None:
    if (family := settings.get("model_type")) not in RECURRENT_FAMILIES:
        raise ModelError(
            f"{family} has recurrent layers, whose state rlnn keeps only for "
            f"{', '.join(RECURRENT_FAMILIES)}; wrap it in a LanguageModel of your own"
        )


def older_keys(settings: Settings) -> dict[str, Any]:
    """The settings that transformers 5 moved or renamed, where mlx-lm still looks for them.

    mlx-lm would otherwise take its own defaults without a word.
    """
    rope, family = dict(settings.get("rope_parameters") or {}), settings.get("model_type")
    keys: dict[str, Any] = {}
    if family == "gemma3_text" and "full_attention" in rope:
        keys["rope_local_base_freq"] = rope.get("sliding_attention", {}).get("rope_theta", 1e4)
        rope = dict(rope["full_attention"])
    if family in _PERIODS and (kinds := settings.get("layer_types")):
        keys[_PERIODS[family]] = [*kinds, "full_attention"].index("full_attention") + 1
    if family == "gpt2" and "n_positions" in settings:
        keys["n_ctx"] = settings["n_positions"]
    if family == "qwen3_moe" and "num_local_experts" in settings:
        keys["num_experts"] = settings["num_local_experts"]
    if "rope_theta" not in rope:
        return keys
    keys["rope_theta"] = rope.pop("rope_theta")
    if "partial_rotary_factor" in rope:
        keys["partial_rotary_factor"] = rope.pop("partial_rotary_factor")
    if (kind := rope.get("rope_type", rope.get("type", "default"))) != "default":
        keys["rope_scaling"] = rope | {"type": kind}
    return keys
