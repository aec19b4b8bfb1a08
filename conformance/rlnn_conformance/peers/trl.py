"""TRL: its helpers, and the real advantages and loss of a `GRPOTrainer` around a tiny model."""

from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest import mock

import torch

from rlnn_conformance.peers import trl_post_training
from rlnn_conformance.peers.adapter import Entry, NotAuditable, find, returning

_UTILS, _TRAINER = "trl.trainer.utils:", "trl:GRPOTrainer"


@cache
def _trainer(address: str, **settings: Any) -> Any:
    """Its model never runs: the checks supply the log-probs and the rewards."""
    find(address)
    try:
        words = find("tokenizers:models.WordLevel")({"<pad>": 0, "<eos>": 1}, unk_token="<pad>")
        tokenizer = find("transformers:PreTrainedTokenizerFast")(
            tokenizer_object=find("tokenizers:Tokenizer")(words),
            pad_token="<pad>",
            eos_token="<eos>",
        )
        sizes = {"hidden_size": 2, "intermediate_size": 2, "vocab_size": 2}
        config = find("transformers:LlamaConfig")(
            num_hidden_layers=1, num_attention_heads=1, bos_token_id=0, eos_token_id=1, **sizes
        )
        with TemporaryDirectory() as folder:
            quiet = {"report_to": [], "use_cpu": True, "bf16": False}
            trainer = find(_TRAINER)(
                find("transformers:LlamaForCausalLM")(config),
                reward_funcs=returning([]),
                args=find("trl:GRPOConfig")(
                    folder, gradient_checkpointing=False, **quiet, **settings
                ),
                train_dataset=find("datasets:Dataset").from_dict({"prompt": [""] * 8}),
                processing_class=tokenizer,
            )
    except Exception as error:
        raise NotAuditable(f"its trainer could not be made ({error!r})") from error
    trainer.model.train()
    trainer.current_gradient_accumulation_steps = 1
    return trainer


def _log_probs(
    real: Any, *, logits: Any, token_ids: Any, mask: Any = None, temperature: float = 1.0
) -> Any:
    return real(logits, token_ids, temperature=temperature, row_mask=mask)


def _entropy(real: Any, *, logits: Any) -> Any:
    return real(logits)


def _fused_log_probs(
    real: Any, *, logits: Any, token_ids: Any, mask: Any = None, temperature: float = 1.0
) -> Any:
    return real(logits, token_ids, temperature=temperature, row_mask=mask)[0]


def _fused_entropy(real: Any, *, logits: Any, mask: Any = None, temperature: float = 1.0) -> Any:
    any_ids = torch.zeros(logits.shape[:-1], dtype=torch.long)
    return real(logits, any_ids, temperature=temperature, row_mask=mask)[1]


def _high_entropy(trainer: Any, *, entropy: Any, mask: Any, quantile: float) -> Any:
    return trainer.get_high_entropy_mask(entropy, mask.long(), quantile).to(entropy.dtype)


def _scored(trainer: Any, rewards: Any, weights: Any = None) -> Any:
    """`rewards` is [groups, samples, reward functions]."""
    groups, samples, kinds = rewards.shape
    rows = groups * samples
    generated: Any = ([[0]] * rows, [[1]] * rows, None, [""] * rows, None, None, {}, None, [])
    with mock.patch.multiple(
        trainer,
        num_generations=samples,
        reward_funcs=trainer.reward_funcs * kinds,
        reward_weights=torch.tensor(weights or [1.0] * kinds),
        _generate=returning(generated),
        _calculate_rewards=returning(rewards.reshape(rows, kinds)),
    ):
        scored = trainer._generate_and_score_completions([{"prompt": ""}] * rows)
    return scored["advantages"].reshape(groups, samples)


def _advantages(trainer: Any, *, rewards: Any) -> Any:
    return _scored(trainer, rewards[..., None])


def _several_rewards(trainer: Any, *, rewards: Any, weights: Any = None) -> Any:
    return _scored(trainer, rewards, weights)


def _compute_loss(
    trainer: Any, arrays: tuple[Any, ...], inputs: dict[str, Any], **settings: Any
) -> Any:
    log_probs, old_log_probs, advantages, mask = arrays
    ids = torch.zeros(log_probs.shape, dtype=torch.long)
    inputs = {
        "prompt_ids": ids[:, :1],
        "prompt_mask": torch.ones_like(ids[:, :1]),
        "completion_ids": ids,
        "completion_mask": mask.long(),
        "advantages": advantages,
        "old_per_token_logps": old_log_probs,
        "num_items_in_batch": mask.long().sum(),
        **inputs,
    }
    scores = returning((log_probs, torch.zeros_like(log_probs), None))
    with mock.patch.multiple(trainer, _get_per_token_logps_and_entropies=scores, **settings):
        return trainer.compute_loss(trainer.model, inputs)


def _loss(trainer: Any, log_probs: Any, old_log_probs: Any, advantages: Any, mask: Any) -> Any:
    return _compute_loss(trainer, (log_probs, old_log_probs, advantages, mask), {})


def _clipped_loss(
    trainer: Any,
    *,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    mask: Any,
    clip_eps: float,
    clip_eps_high: float | None = None,
) -> Any:
    high = clip_eps if clip_eps_high is None else clip_eps_high
    arrays = (log_probs, old_log_probs, advantages, mask)
    return _compute_loss(trainer, arrays, {}, epsilon_low=clip_eps, epsilon_high=high)


def _loss_with_kl(
    trainer: Any,
    *,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    mask: Any,
    ref_log_probs: Any,
    kl_coef: float,
) -> Any:
    arrays = (log_probs, old_log_probs, advantages, mask)
    return _compute_loss(trainer, arrays, {"ref_per_token_logps": ref_log_probs}, beta=kl_coef)


def _of_trainer(
    name: str, spec: str, call: Any, convention: Any, note: str = "", **settings: Any
) -> Entry:
    scoring = call in (_advantages, _several_rewards)
    method = "_generate_and_score_completions" if scoring else "_compute_loss"
    address, load = f"{_TRAINER}.{method}", partial(_trainer, **settings)
    return Entry(f"GRPOTrainer/{name}", spec, address, call, convention, note=note, load=load)


def _loss_type(name: str, spec: str, call: Any, convention: Any, **rest: Any) -> Entry:
    return _of_trainer(name, spec, call, convention, loss_type=name, **rest)


_BOTH = _UTILS + "selective_log_softmax_and_entropy"

ENTRIES = (
    Entry("selective_log_softmax", "token_log_probs", _UTILS + "selective_log_softmax", _log_probs),
    Entry("entropy_from_logits", "token_entropy", _UTILS + "entropy_from_logits", _entropy),
    Entry(
        "selective_log_softmax_and_entropy/log_probs", "token_log_probs", _BOTH, _fused_log_probs
    ),
    Entry("selective_log_softmax_and_entropy/entropy", "token_entropy", _BOTH, _fused_entropy),
    Entry(
        "GRPOTrainer/high_entropy_mask",
        "high_entropy_mask",
        f"{_TRAINER}.get_high_entropy_mask",
        _high_entropy,
        load=_trainer,
    ),
    *(
        _of_trainer(
            f"scale_rewards={scale}",
            "group_advantages",
            _advantages,
            ["trl", {"scale": scale}],
            scale_rewards=scale,
        )
        for scale in ("group", "batch", "none")
    ),
    _of_trainer(
        "normalize_then_sum",
        "multi_reward_advantages",
        _several_rewards,
        "trl",
        multi_objective_aggregation="normalize_then_sum",
    ),
    _loss_type("dapo", "ppo_policy_loss", _clipped_loss, "trl"),
    _loss_type("bnpo", "ppo_policy_loss", _clipped_loss, "trl"),
    _loss_type("grpo", "ppo_policy_loss", _clipped_loss, ["trl", "row_mean"]),
    _loss_type(
        "dr_grpo",
        "ppo_policy_loss",
        _clipped_loss,
        ["trl", "dr_grpo(300)"],
        max_completion_length=300,
    ),
    _loss_type(
        "cispo", "policy_loss", _loss, ["trl", {"surrogate": ("CISPO", {})}], epsilon_high=5.0
    ),
    _loss_type("sapo", "policy_loss", _loss, ["trl", "sapo"]),
    _loss_type(
        "luspo",
        "policy_loss",
        _loss,
        ["trl", "gspo", "row_sum"],
        importance_sampling_level="sequence",
    ),
    _loss_type(
        "vespo",
        "PolicyLoss",
        _loss,
        None,
        note="rlnn has no formula for it, so it is held only to the PolicyLoss protocol",
    ),
    _of_trainer(
        "gspo",
        "policy_loss",
        _loss,
        ["trl", "gspo"],
        loss_type="grpo",
        importance_sampling_level="sequence",
    ),
    _of_trainer("dapo+kl", "policy_loss", _loss_with_kl, "trl"),
    *trl_post_training.ENTRIES,
)
