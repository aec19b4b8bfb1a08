"""The families that JAX's decoder computes, and how they differ."""

import math
from dataclasses import dataclass

from jax.typing import DTypeLike

from rlnn_core.errors import ModelError
from rlnn_core.language.model.architecture import Settings, layer_kinds, layer_windows
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.model.rotary import Rotation, rope_parameters, rotation

_GEMMAS = ("gemma2", "gemma3_text")
FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3", "phi3", "granite", *_GEMMAS)


def require_family(family: object) -> None:
    if family not in (*FAMILIES, "gemma3"):
        raise ModelError(
            f"on JAX rlnn's own decoder computes {', '.join(FAMILIES)}, and not {family}; "
            "use Torch or MLX, or pass a LanguageModel of your own"
        )


@dataclass(frozen=True)
class Architecture:
    head_dim: int
    heads: int
    eps: float
    rotations: tuple[Rotation, ...]
    """For each layer, as are `windows`."""
    windows: tuple[int | None, ...]
    gemma: bool
    """Norms multiply by 1 + weight and also follow each block, and the activation is GELU."""
    embedding_scale: float
    residual_scale: float
    query_divisor: float
    attention_cap: float | None
    logits: LogitTransform
    lora_scale: float
    dtype: DTypeLike

    @classmethod
    def read(cls, settings: Settings, lora_scale: float, dtype: DTypeLike) -> "Architecture":
        family, heads = settings["model_type"], settings["num_attention_heads"]
        _require_usual_layers(settings)
        head_dim = settings.get("head_dim") or settings["hidden_size"] // heads
        embedding, residual, divisor, logits = 1.0, 1.0, math.sqrt(head_dim), LogitTransform()
        if family in _GEMMAS:
            embedding = math.sqrt(settings["hidden_size"])
            divisor = math.sqrt(settings["query_pre_attn_scalar"])
            logits = LogitTransform(cap=settings["final_logit_softcapping"])
        elif family == "granite":
            embedding, residual = settings["embedding_multiplier"], settings["residual_multiplier"]
            divisor = 1 / settings["attention_multiplier"]
            logits = LogitTransform(1 / settings["logits_scaling"])
        return cls(
            head_dim=head_dim,
            heads=heads,
            eps=settings["rms_norm_eps"],
            rotations=_rotations(settings, head_dim),
            windows=tuple(layer_windows(settings, settings["num_hidden_layers"])),
            gemma=family in _GEMMAS,
            embedding_scale=embedding,
            residual_scale=residual,
            query_divisor=divisor,
            attention_cap=settings["attn_logit_softcapping"] if family == "gemma2" else None,
            logits=logits,
            lora_scale=lora_scale,
            dtype=dtype,
        )


def _require_usual_layers(settings: Settings) -> None:
    family = settings["model_type"]
    require_family(family)
    key, usual = ("hidden_act", "silu")
    if family in _GEMMAS:
        key, usual = "hidden_activation", "gelu_pytorch_tanh"
    odd = [key] * (settings[key] != usual)
    odd += filter(settings.get, ("rope_interleaved", "use_bidirectional_attention"))
    if odd:
        raise ModelError(f"on JAX rlnn has no {family} with {odd[0]}={settings[odd[0]]}; use Torch")


def _rotations(settings: Settings, head_dim: int) -> tuple[Rotation, ...]:
    family, depth = settings["model_type"], settings["num_hidden_layers"]
    turning = settings["no_rope_layers"] if family == "smollm3" else [1] * depth
    rotations = []
    for kind, turns in zip(layer_kinds(settings, depth), turning[:depth], strict=True):
        share = rope_parameters(settings, kind).get("partial_rotary_factor", 1.0)
        own = rotation(settings, kind, int(head_dim * share) if family == "phi3" else head_dim)
        rotations.append(own if turns else Rotation((0.0,) * len(own.frequencies)))
    return tuple(rotations)


def linear_layers(settings: Settings) -> list[str]:
    """Their names within a layer."""
    if settings["model_type"] == "phi3":
        return ["self_attn.qkv_proj", "self_attn.o_proj", "mlp.gate_up_proj", "mlp.down_proj"]
    attention = [f"self_attn.{name}_proj" for name in "qkvo"]
    return attention + [f"mlp.{name}_proj" for name in ("gate", "up", "down")]


def layer_weights(settings: Settings) -> list[str]:
    """The names, within a layer, of all the weights that transformers gives it."""
    family, linear = settings["model_type"], linear_layers(settings)
    norms = ["input_layernorm", "post_attention_layernorm"]
    if family in _GEMMAS:
        norms += ["pre_feedforward_layernorm", "post_feedforward_layernorm"]
    if family in ("qwen3", "gemma3_text"):
        norms += ["self_attn.q_norm", "self_attn.k_norm"]
    biased = linear[:3] if family == "qwen2" else []
    if family not in ("qwen2", "mistral", "phi3") and settings.get("attention_bias"):
        biased += linear[:4]
    if family in ("llama", "smollm3", "granite") and settings.get("mlp_bias"):
        biased += linear[4:]
    return [f"{name}.weight" for name in norms + linear] + [f"{name}.bias" for name in biased]
