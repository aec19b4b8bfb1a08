"""The interfaces that every language model's graph may name."""

from typing import Any

from rlnn_core.dataflow.worker import Batch
from rlnn_core.language.episodes import Reply
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.rewards.scorer import Judge


def generate(
    model: LanguageRole, batch: Batch, *, greedy: bool = False, scored: bool = False
) -> dict[str, Any]:
    """From `prompt` to `input_ids`, and to `logp` if `scored`.

    `sampler_logp` holds None for each sequence unless the sampler may differ from the model.
    """
    prompts = batch["prompt"]
    drawn = model.generate(prompts, batch, greedy=greedy)
    replies = [Reply(*pair) for pair in zip(prompts, drawn.token_ids, strict=True)]
    outputs: dict[str, Any] = {
        "input_ids": replies,
        "sampler_logp": drawn.log_probs or [None] * len(replies),
    }
    return {**outputs, "logp": model.score(replies)} if scored else outputs


def reward(model: Judge, batch: Batch) -> dict[str, Any]:
    """From `input_ids` to `rew`, where NaN is unscored, and to each one's own in `rew_parts`."""
    replies = batch["input_ids"]
    examples, token_ids = [x.prompt.example for x in replies], [x.token_ids for x in replies]
    totals, parts = model.score(examples, token_ids, batch.context["trainer_state"])
    by_row = [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]
    return {"rew": totals.tolist(), "rew_parts": by_row}


def score(model: LanguageRole, batch: Batch) -> dict[str, Any]:
    """From `input_ids` to `scores`: log-probs, or a critic's values."""
    return {"scores": model.score(batch["input_ids"])}
