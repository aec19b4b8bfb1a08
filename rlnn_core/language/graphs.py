"""The graphs that rlnn ships."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from rlnn_core.config.language import LanguageConfig
from rlnn_core.dataflow.calls import (
    ModelCall,
    ModelInterfaceAbstraction,
    ModelInterfaceType,
    ModelName,
)

GENERATE, INFERENCE = ModelInterfaceType.GENERATE, ModelInterfaceType.INFERENCE
TRAIN = ModelInterfaceType.TRAIN_STEP


def grpo_graph(config: LanguageConfig, **parts: Any) -> list[ModelCall]:
    call = _maker(config)
    reference = [_scoring(call, "refInf", "ref", "reflogp")] if config.kl_coeff else []
    inputs = ["input_ids", "sampler_logp", "rew", *["reflogp"] * len(reference)]
    return [
        call("actorGen", GENERATE, "generate", "actor", ["prompt"], ["input_ids", "sampler_logp"]),
        call("rewInf", INFERENCE, "reward", "rew", ["input_ids"], ["rew", "rew_parts"]),
        *reference,
        call("actorTrain", TRAIN, "grpo", ModelName("actor", 1), inputs, args=parts),
    ]


def token_ppo_graph(config: LanguageConfig) -> list[ModelCall]:
    call, inputs = _maker(config), ["input_ids", "oldlogp", "reflogp", "rew", "oldvalue"]
    scored = {"args": {"scored": True}, "output_key_remap": {"logp": "oldlogp"}}
    return [
        call(
            "actorGen",
            GENERATE,
            "generate",
            "actor",
            ["prompt"],
            ["input_ids", "oldlogp"],
            **scored,
        ),
        call("rewInf", INFERENCE, "reward", "rew", ["input_ids"], ["rew"]),
        _scoring(call, "refInf", "ref", "reflogp"),
        _scoring(call, "criticInf", "critic", "oldvalue"),
        call("actorTrain", TRAIN, "ppo_actor", ModelName("actor", 1), inputs),
        call("criticTrain", TRAIN, "ppo_critic", ModelName("critic", 1), inputs),
    ]


def _maker(config: LanguageConfig) -> Callable[..., ModelCall]:
    return partial(_call, config.sequences_per_update)


def _scoring(call: Callable[..., ModelCall], name: str, role: str, key: str) -> ModelCall:
    return call(
        name, INFERENCE, "score", role, ["input_ids"], [key], output_key_remap={"scores": key}
    )


def _call(
    n_seqs: int,
    name: str,
    kind: ModelInterfaceType,
    interface: str,
    model: ModelName | str,
    inputs: Sequence[str],
    outputs: Sequence[str] = (),
    args: dict[str, Any] | None = None,
    **options: Any,
) -> ModelCall:
    """A rank may get no sequences."""
    impl = ModelInterfaceAbstraction(interface, args or {})
    return ModelCall(
        name,
        n_seqs,
        kind,
        impl,
        model,
        inputs,
        output_keys=outputs,
        min_n_seqs_per_pass=0,
        **options,
    )
