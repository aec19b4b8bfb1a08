"""verl: its registered estimators and losses, and the helpers beneath them."""

from functools import partial
from typing import Any

import numpy as np
import torch

from rlnn_conformance.peers.adapter import Entry, find

_CORE, _HELPERS = "verl.trainer.ppo.core_algos:", "verl.utils.torch_functional:"
_MODES = {
    "token_mean": "token-mean",
    "row_mean": "seq-mean-token-mean",
    "row_sum": "seq-mean-token-sum",
    "sum": "token-sum",
}


def _algorithm(**settings: Any) -> Any:
    return find("verl.trainer.config:AlgoConfig")(**settings)


def _actor(**settings: Any) -> Any:
    needed = {"strategy": "fsdp", "rollout_n": 1, "use_dynamic_bsz": True}
    return find("verl.workers.config:ActorConfig")(**needed, **settings)


def _gae(real: Any, *, token_rewards: Any, values: Any, mask: Any, gamma: float, lam: float) -> Any:
    return real(token_rewards, values, mask.long(), gamma, lam)


def _by_group(real: Any, rewards: Any, group_ids: Any, **options: Any) -> Any:
    """Each sample is a response of one token, and its group a string, as verl's uids are."""
    ids = np.indices(rewards.shape)[0] if group_ids is None else group_ids.numpy()
    uids = np.array([f"prompt {each}" for each in ids.flat], dtype=object)
    column = rewards.reshape(-1, 1)
    advantages, _ = real(column, torch.ones(column.shape, dtype=torch.long), uids, **options)
    return advantages.reshape(rewards.shape)


def _grpo(real: Any, *, rewards: Any, group_ids: Any = None, eps: float = 1e-6) -> Any:
    return _by_group(real, rewards, group_ids, epsilon=eps)


def _dr_grpo(real: Any, *, rewards: Any, group_ids: Any = None) -> Any:
    return _by_group(real, rewards, group_ids, norm_adv_by_std_in_grpo=False)


def _rloo(real: Any, *, rewards: Any, group_ids: Any = None) -> Any:
    return _by_group(real, rewards, group_ids)


def _reinforce_pp(real: Any, *, token_rewards: Any, mask: Any, gamma: float) -> Any:
    return real(token_rewards, mask.long(), config=_algorithm(gamma=gamma))


def _remax(real: Any, *, token_rewards: Any, baselines: Any, mask: Any) -> Any:
    return real(token_rewards, baselines, mask.long())


def _whiten(real: Any, *, x: Any, mask: Any) -> Any:
    return real(x, mask.long())


def _masked_mean(real: Any, *, x: Any, mask: Any) -> Any:
    return real(x, mask)


def _aggregate(reduce: str, real: Any, *, x: Any, mask: Any, denominator: Any = None) -> Any:
    return real(x, mask, _MODES[reduce], **_totals(denominator))


def _sum(real: Any, *, x: Any, mask: Any) -> Any:
    return real(x, mask, _MODES["sum"])


def _totals(denominator: Any) -> dict[str, Any]:
    return {"batch_num_tokens": denominator, "global_batch_size": denominator}


def _vanilla(
    real: Any,
    *,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    mask: Any,
    clip_eps: float,
    clip_eps_high: float | None = None,
    denominator: Any = None,
) -> Any:
    config = _actor(
        clip_ratio=clip_eps,
        clip_ratio_low=None,
        clip_ratio_high=clip_eps_high,
        global_batch_info=_totals(denominator),
    )
    return real(old_log_probs, log_probs, advantages, mask, config=config)[0]


def _surrogate(
    real: Any,
    *,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    mask: Any,
    weights: Any = None,
) -> Any:
    arrays = (old_log_probs, log_probs, advantages, mask)
    return real(*arrays, config=_actor(), rollout_is_weights=weights)[0]


def _any_loss(real: Any, log_probs: Any, old_log_probs: Any, advantages: Any, mask: Any) -> Any:
    return real(old_log_probs, log_probs, advantages, mask, "token-mean", config=_actor())[0]


def _gpg(real: Any, *, log_probs: Any, advantages: Any, mask: Any) -> Any:
    return real(None, log_probs, advantages, mask, config=_actor())[0]


def _value_loss(
    real: Any,
    *,
    values: Any,
    old_values: Any,
    returns: Any,
    mask: Any,
    clip_eps: float,
    denominator: Any = None,
) -> Any:
    return real(values, returns, old_values, mask, clip_eps, **_totals(denominator))[0]


def _kl(estimator: str, real: Any, *, log_probs: Any, ref_log_probs: Any) -> Any:
    return real(log_probs, ref_log_probs, estimator)


def _sampler_weights(
    level: str, real: Any, *, old_log_probs: Any, sampler_log_probs: Any, mask: Any, high: float
) -> Any:
    options = {"rollout_is": level, "rollout_is_threshold": high}
    weights, *_ = real(old_log_probs, sampler_log_probs, mask.long(), **options)
    return weights.batch["rollout_is_weights"]


def _log_probs(real: Any, *, logits: Any, token_ids: Any) -> Any:
    return real(logits, token_ids)


def _linear_log_probs(
    real: Any, *, hidden: Any, weight: Any, token_ids: Any, temperature: float
) -> Any:
    return real()(hidden, weight, token_ids, temperature)[0]


def _entropy(real: Any, *, logits: Any) -> Any:
    return real(logits)


def _chunked_entropy(real: Any, *, logits: Any) -> Any:
    return real(logits.flatten(end_dim=-2)).reshape(logits.shape[:-1])


def _estimator(name: str, function: str, spec: str, call: Any, convention: Any = None) -> Entry:
    return Entry(f"adv_estimator/{name}", spec, f"{_CORE}compute_{function}", call, convention)


def _loss(name: str, spec: str, call: Any, convention: Any = None, note: str = "") -> Entry:
    address = f"{_CORE}compute_policy_loss_{name}"
    return Entry(f"policy_loss/{name}", spec, address, call, convention, note=note)


def _named(address: str, spec: str, call: Any, convention: Any = None, mode: str = "") -> Entry:
    name = "/".join(filter(None, (address.partition(":")[2], mode)))
    return Entry(name, spec, address, call, convention)


_GROUPS = "group_advantages"
_RLOO = ["leave_one_out", "unscaled"]
_CORRECTION = "verl.trainer.ppo.rollout_corr_helper:compute_rollout_correction_and_rejection_mask"
_NO_FORMULA = "rlnn has no formula for it, so it is held only to the PolicyLoss protocol"

ENTRIES = (
    _estimator("gae", "gae_advantage_return", "masked_gae", _gae, "verl"),
    _estimator("grpo", "grpo_outcome_advantage", _GROUPS, _grpo, "verl"),
    _estimator("grpo_vectorized", "grpo_vectorized_outcome_advantage", _GROUPS, _grpo, "verl"),
    _estimator("dr_grpo", "grpo_outcome_advantage", _GROUPS, _dr_grpo, ["verl", "dr_grpo"]),
    _estimator("rloo", "rloo_outcome_advantage", _GROUPS, _rloo, ["verl", *_RLOO]),
    _estimator("rloo_vectorized", "rloo_vectorized_outcome_advantage", _GROUPS, _rloo, _RLOO),
    _estimator(
        "reinforce_plus_plus",
        "reinforce_plus_plus_outcome_advantage",
        "reinforce_pp_advantages",
        _reinforce_pp,
        "verl",
    ),
    _estimator("remax", "remax_outcome_advantage", "remax_advantages", _remax, "verl"),
    _named(_HELPERS + "masked_whiten", "whiten", _whiten, "verl"),
    _named(_HELPERS + "masked_mean", "aggregate", _masked_mean),
    *(
        _named(_CORE + "agg_loss", "aggregate", partial(_aggregate, key), {"reduce": key}, mode)
        for key, mode in _MODES.items()
        if key != "sum"
    ),
    _named(_CORE + "agg_loss", "aggregate", _sum, "sum", _MODES["sum"]),
    _loss("vanilla", "ppo_policy_loss", _vanilla, "verl"),
    _loss("gspo", "policy_loss", _surrogate, ["gspo_token", "cap(log_ratio, 10)"]),
    _loss("sapo", "policy_loss", _surrogate, ["verl", "sapo"]),
    _loss(
        "cispo",
        "policy_loss",
        _surrogate,
        {"surrogate": ("CISPO", {"min_ratio": 0.8, "max_ratio": 1.2})},
    ),
    _loss("gpg", "reinforce_loss", _gpg),
    _loss("geo_mean", "PolicyLoss", _any_loss, note=_NO_FORMULA),
    _named(_CORE + "compute_value_loss", "clipped_value_loss", _value_loss, "verl"),
    *(
        _named(
            _CORE + "kl_penalty",
            "reference_kl_penalty",
            partial(_kl, name),
            ["verl", {"estimator": name, "cap": cap}, "unreduced"],
            name,
        )
        for name, cap in (("k1", None), ("k2", None), ("k3", 10.0))
    ),
    *(
        Entry(
            f"rollout_is/{theirs}",
            "sampler_weights",
            _CORRECTION,
            partial(_sampler_weights, theirs),
            ["verl", {"level": level}],
        )
        for level, theirs in (("token", "token"), ("row", "sequence"))
    ),
    _named(_HELPERS + "logprobs_from_logits", "token_log_probs", _log_probs),
    _named(
        "verl.utils.experimental.torch_functional:FusedLinearForPPO",
        "linear_log_probs",
        _linear_log_probs,
    ),
    _named(_HELPERS + "entropy_from_logits", "token_entropy", _entropy),
    _named(_HELPERS + "entropy_from_logits_with_chunking", "token_entropy", _chunked_entropy),
)
