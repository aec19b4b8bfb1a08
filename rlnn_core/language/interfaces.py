"""The interfaces that a user's graph may name, and the calls that rlnn's own graphs are made of."""

from collections.abc import Mapping, Sequence

from rlnn_core.config.language import LanguageConfig
from rlnn_core.dataflow.calls import (
    ModelCall,
    ModelInterfaceAbstraction,
    ModelInterfaceType,
    ModelName,
)
from rlnn_core.dataflow.worker import Batch
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.rewards.scorer import RewardScorer

Outputs = Mapping[str, Sequence[object]]
"""Under each key, a value for each sequence."""

GENERATE, INFERENCE = ModelInterfaceType.GENERATE, ModelInterfaceType.INFERENCE
TRAIN = ModelInterfaceType.TRAIN_STEP


def generate(
    model: LanguageRole[LanguageConfig], batch: Batch, *, greedy: bool = False, scored: bool = False
) -> Outputs:
    """From `prompt` to an `Episode` in `input_ids`, and to `logp` if `scored`.

    `sampler_logp` holds None for each sequence unless the sampler may differ from the model.
    """
    episodes = model.sample(batch["prompt"], batch, greedy=greedy)
    outputs: Outputs = {
        "input_ids": episodes,
        "sampler_logp": [x.sampler_log_probs for x in episodes],
    }
    return {**outputs, "logp": model.score(episodes)} if scored else outputs


def reward(model: RewardScorer, batch: Batch) -> Outputs:
    """From `input_ids` to `rew`, where NaN is unscored, and to each one's own in `rew_parts`."""
    rewards = model.score(batch["input_ids"], batch.context["trainer_state"])
    return {"rew": rewards.totals.tolist(), "rew_parts": rewards.parts_by_row()}


def score(model: LanguageRole[LanguageConfig], batch: Batch) -> Outputs:
    """From `input_ids` to `scores`: log-probs, or a critic's values."""
    return {"scores": model.score(batch["input_ids"])}


def model_call(
    config: LanguageConfig,
    name: str,
    kind: ModelInterfaceType,
    interface: str,
    role: str,
    inputs: Sequence[str],
    outputs: Sequence[str] = (),
    **arguments: object,
) -> ModelCall:
    """A call on all of an update's sequences. On Ray, a role trains in a replica of its own."""
    return ModelCall(
        name,
        config.sequences_per_update,
        kind,
        ModelInterfaceAbstraction(interface, arguments),
        ModelName(role, int(kind is TRAIN)),
        inputs,
        output_keys=outputs,
        min_n_seqs_per_pass=0,  # A rank may get no sequences.
    )
