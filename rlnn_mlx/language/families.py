"""Loading through mlx-lm, and mending each place where it would differ from transformers."""

import inspect
import logging
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.nn.layers.positional_encoding import RoPE
from mlx.utils import tree_flatten
from mlx_lm import utils
from mlx_lm.models.cache import make_prompt_cache

from rlnn_core.errors import ModelError
from rlnn_core.language.model.architecture import (
    Settings,
    has_recurrent_layers,
    layer_kinds,
    layer_windows,
    older_keys,
    text_name,
    text_settings,
)
from rlnn_core.language.model.folder import read_config
from rlnn_core.language.model.rotary import rope_parameters, rotation
from rlnn_mlx.language import mended_layers
from rlnn_mlx.language.layout import require_exportable, with_stacked_experts
from rlnn_mlx.language.mended_layers import mix_in

CHECKED = (
    *("llama", "mistral", "smollm3", "qwen2", "qwen3", "phi3", "gpt2", "olmo2"),
    *("gemma", "gemma2", "gemma3", "gemma3_text", "granite", "cohere", "starcoder2"),
    *("mixtral", "qwen2_moe", "qwen3_moe", "olmoe", "qwen3_next", "lfm2"),
    *("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
)
"""The families whose logits the tests compare with transformers'."""
_USUAL: dict[str, dict[str, tuple[object, ...]]] = {
    "gemma": {"hidden_act": ("gelu", "gelu_pytorch_tanh")},
    "gemma2": {"hidden_activation": ("gelu_pytorch_tanh",)},
    "gemma3_text": {
        "hidden_activation": ("gelu_pytorch_tanh",),
        "final_logit_softcapping": (None,),
    },
    "gpt2": {
        "activation_function": ("gelu_new", "gelu_pytorch_tanh"),
        "scale_attn_weights": (True,),
        "scale_attn_by_inverse_layer_idx": (False,),
    },
    "starcoder2": {"hidden_act": ("gelu_pytorch_tanh",)},
    "qwen2_moe": {"norm_topk_prob": (False,)},
    "olmoe": {"clip_qkv": (None,)},
}
"""Settings that mlx-lm does not read, with the values that it assumes."""
_ALWAYS: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu",),
    "use_bidirectional_attention": (None, False),
}
_UNUSED = ("vision_tower.", "multi_modal_projector.", "visual.", "mtp.")
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_log = logging.getLogger("rlnn")


def load_family(folder: Path, headless: bool) -> tuple[Any, Settings]:
    """mlx-lm's text model, with every weight from the folder, and its settings."""
    settings = read_config(folder)
    if checked := settings.get("model_type") in CHECKED:
        settings = text_settings(folder)
        _require_usual_settings(settings)
    family, source = settings.get("model_type", ""), dict[str, mx.array]()
    has_recurrent_layers(settings)
    given = _unstretched(settings) if checked else {"rope_scaling": None, **settings}
    given |= {"tie_word_embeddings": True} if headless else {}

    def classes(config: dict[str, Any]) -> tuple[type, type]:
        model, arguments = _classes(config)
        if not checked:
            _require_rotary_is_read(settings, arguments)
        return _loader(
            model, lambda x: _renamed(x, settings, headless, source), headless
        ), arguments

    try:
        lm, _ = utils.load_model(folder, model_config=given, get_model_classes=classes)
    except ModelError:
        raise
    except SystemExit as error:  # As its OLMo does.
        raise ModelError(f"mlx-lm's {family} needs a package that is not installed") from error
    except (ValueError, TypeError, KeyError) as error:
        reason = " ".join(str(error).split())
        raise ModelError(f"mlx-lm cannot load the {family} in {folder}: {reason:.300}") from error
    lm.__class__ = type(lm).__base__
    if checked:
        _mend(lm, settings)
    else:
        _vet(lm, settings, None if headless else source)
    return lm, settings


def _classes(config: dict[str, Any]) -> tuple[type, type]:
    if config["model_type"] in ("qwen3_5_text", "qwen3_5_moe_text"):
        module = import_module("mlx_lm.models.qwen3_5")
        return module.TextModel, module.TextModelArgs
    found: tuple[type, type] = utils._get_classes(config)
    return found


def _loader(
    model: Any, rename: Callable[[dict[str, mx.array]], dict[str, mx.array]], headless: bool
) -> type:
    """`sanitize` is the one place between mlx-lm's reading of the files and its strict loading."""

    def sanitize(self: Any, weights: dict[str, mx.array]) -> dict[str, mx.array]:
        weights = rename(weights)
        if hasattr(model, "sanitize"):
            weights = model.sanitize(self, weights)
        if headless:
            self.pop("lm_head", None)
        return weights

    return type(model.__name__, (model,), {"sanitize": sanitize})


def _renamed(
    weights: dict[str, mx.array], settings: Settings, headless: bool, source: dict[str, mx.array]
) -> dict[str, mx.array]:
    """The text model's weights under the names that mlx-lm expects. `source` gets the originals."""
    weights = {k: x for k, x in weights.items() if k != "score.weight"}  # A reward model's head.
    source |= weights
    family = settings["model_type"]
    if family in CHECKED:
        weights = {
            text_name(name).removeprefix("transformer."): x
            for name, x in weights.items()
            if not name.removeprefix("model.").startswith(_UNUSED)
        }
    if headless:
        weights = {k: x for k, x in weights.items() if not k.startswith(("score.", "lm_head."))}
    elif settings.get("tie_word_embeddings") and _HEAD in weights:
        embedding = weights.get(_EMBEDDING, weights.get("wte.weight"))
        if embedding is not None and not mx.array_equal(weights.pop(_HEAD), embedding):
            raise ValueError(f"tie_word_embeddings is true, but its {_HEAD} is not its embedding")
    elif family in CHECKED and not settings.get("tie_word_embeddings") and _HEAD not in weights:
        raise ValueError(f"it lacks the weight {_HEAD}")
    # mlx-lm's own class for this family would rename the rest too.
    return with_stacked_experts(weights) if family == "qwen3_5_moe_text" else weights


def _require_usual_settings(settings: Settings) -> None:
    family = settings["model_type"]
    usual = {**_ALWAYS, **_USUAL.get(family, {})}
    if "hidden_activation" in usual:
        del usual["hidden_act"]
    for key, values in usual.items():
        if key in settings and settings[key] not in values:
            raise ModelError(f"mlx-lm's {family} ignores {key}={settings[key]}; use Torch")


def _unstretched(settings: Settings) -> dict[str, Any]:
    """For mlx-lm, with plain rotations and no windows, since `_mend` brings both."""
    given = {**settings, **older_keys(settings), "rope_scaling": None}
    if "rope_theta" in given:
        share = given.get("partial_rotary_factor", 1.0)
        given["rope_parameters"] = {
            "rope_theta": given["rope_theta"],
            "partial_rotary_factor": share,
        }
    if "head_dim" not in given and "num_attention_heads" in given:
        given["head_dim"] = given["hidden_size"] // given["num_attention_heads"]
    if "conv" in (given.get("layer_types") or ()):
        given |= {"block_ff_dim": given["intermediate_size"], "block_dim": given["hidden_size"]}
    else:
        given |= {"layer_types": None, "sliding_window_pattern": 1}
    return given


def _mend(lm: Any, settings: Settings) -> None:
    family, depth = settings["model_type"], len(lm.layers)
    for layer, kind in zip(lm.layers, layer_kinds(settings, depth), strict=True):
        attention = layer.get("self_attn")
        if attention is not None and isinstance(plain := attention.get("rope"), RoPE):
            rope = rope_parameters(settings, kind)
            if (rope.get("rope_type", "default"), rope["rope_theta"]) != ("default", plain.base):
                attention.rope = mended_layers.Rotary(
                    rotation(settings, kind, plain.dims), plain.traditional
                )
        if "linear_attn" in layer:
            mix_in(layer.linear_attn, mended_layers.Differentiable)
        if family in ("gemma", "starcoder2") and settings["hidden_act"] == "gelu_pytorch_tanh":
            mix_in(
                layer.mlp, mended_layers.TanhGated if family == "gemma" else mended_layers.TanhPlain
            )
    if family == "gemma2" or any(layer_windows(settings, depth)):
        _give_windows(lm, settings)
    if family == "gemma3_text":
        mix_in(lm.model, mended_layers.ExactEmbeddingScale)


def _give_windows(lm: Any, settings: Settings) -> None:
    for layer, window in zip(lm.layers, layer_windows(settings, len(lm.layers)), strict=True):
        mix_in(layer, mended_layers.OwnMask)
        layer.window, layer.gemma2 = window, settings["model_type"] == "gemma2"


def _require_rotary_is_read(settings: Settings, arguments: type) -> None:
    read = inspect.signature(arguments).parameters
    rope = settings.get("rope_parameters") or {}
    if not rope or "rope_parameters" in read:
        return
    lost = ["rope_parameters"] * ("rope_theta" not in rope and not settings.get("rope_theta"))
    if settings.get("partial_rotary_factor", 1) != 1 and "partial_rotary_factor" not in read:
        lost.append("partial_rotary_factor")
    if lost:
        raise ModelError(f"mlx-lm's {settings['model_type']} ignores {lost[0]}; use Torch")


def _vet(lm: Any, settings: Settings, source: dict[str, mx.array] | None) -> None:
    """What can be checked of any other family without transformers' own model."""
    family = settings["model_type"]
    ropes = [x["rope"] for x in lm.modules() if "rope" in x]
    scaling = settings.get("rope_scaling") or {}
    stretched = scaling.get("rope_type", scaling.get("type", "default")) != "default"
    if stretched and ropes and all(isinstance(x, RoPE) and x.scale == 1 for x in ropes):
        raise ModelError(f"mlx-lm's {family} ignores rope_scaling; use Torch")
    if scaling.get("short_factor") != scaling.get("long_factor"):
        raise ModelError(f"mlx-lm's {family} ignores LongRoPE's short_factor; use Torch")
    if any(layer_windows(settings, len(lm.layers))):
        if list(inspect.signature(lm.layers[0].__call__).parameters)[1:] == ["mask", "cache"]:
            _give_windows(lm, settings)
        elif not any(hasattr(x, "max_size") for x in make_prompt_cache(lm)):
            raise ModelError(f"mlx-lm's {family} ignores its sliding window; use Torch")
    if source is not None:
        require_exportable(family, dict(tree_flatten(lm.parameters())), source)
    _log.warning(
        "rlnn has not compared mlx-lm's %s with transformers', so its logits and its export may "
        "differ; see docs/models.md",
        family,
    )
