"""TorchRL: its functional estimators, and its PPO, GRPO and reward model losses."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import torch

from rlnn_conformance.peers.adapter import Entry, find, returning

_VALUES, _UTILS = "torchrl.objectives.value.functional:", "torchrl.objectives.utils:"
_LLM = "torchrl.objectives.llm.grpo:"


def _columns(*arrays: Any) -> list[Any]:
    return [x[..., None] for x in arrays]


def _flags(terminated: Any, truncated: Any) -> list[Any]:
    """Its `done` and `terminated`."""
    done = terminated if truncated is None else torch.logical_or(terminated, truncated)
    return _columns(done.bool(), terminated.bool())


def _gae(
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any = None,
    gamma: float,
    lam: float,
) -> Any:
    arrays = (*_columns(values, next_values, rewards), *_flags(terminated, truncated))
    return [x[..., 0] for x in real(gamma, lam, *arrays)]


def _td_lambda(
    real: Any,
    *,
    rewards: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any = None,
    gamma: float,
    lam: float,
) -> Any:
    return real(gamma, lam, *_columns(next_values, rewards), *_flags(terminated, truncated))[..., 0]


def _td1(
    real: Any,
    *,
    rewards: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any = None,
    gamma: float,
) -> Any:
    return real(gamma, *_columns(next_values, rewards), *_flags(terminated, truncated))[..., 0]


def _td0(real: Any, *, rewards: Any, next_values: Any, terminated: Any, gamma: float) -> Any:
    return real(gamma, *_columns(next_values, rewards, terminated.bool()))[..., 0]


def _vtrace(
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    log_ratios: Any,
    terminated: Any,
    truncated: Any = None,
    gamma: float,
    c_max: float,
) -> Any:
    arrays = _columns(log_ratios, torch.zeros_like(log_ratios), values, next_values, rewards)
    outputs = real(gamma, *arrays, *_flags(terminated, truncated), c_thresh=c_max)
    return [x[..., 0] for x in outputs]


def _reward_to_go(real: Any, *, token_rewards: Any, gamma: float) -> Any:
    done = torch.zeros(token_rewards.shape, dtype=torch.bool)
    return real(*_columns(token_rewards, done), gamma)[..., 0]


def _distance(kind: str, real: Any, *, values: Any, targets: Any) -> Any:
    return real(values, targets, kind)


def _clipped_value_loss(
    real: Any, *, values: Any, old_values: Any, returns: Any, clip_eps: float
) -> Any:
    unclipped = find(_UTILS + "distance_loss")(returns, values, "l2")
    return real(old_values, values, clip_eps, returns, unclipped, "l2")[0]


def _whiten(real: Any, *, x: Any) -> Any:
    return real(x)


def _actor(log_probs: Any, mask: Any = None) -> Any:
    actor = find("tensordict.nn:TensorDictModule")(torch.nn.Identity(), ["observation"], ["action"])
    actor.get_dist = returning(SimpleNamespace(log_prob=returning(log_probs), mask=mask))
    return actor


def _evaluate(loss: Any, old_log_probs: Any, advantages: Any, **more: Any) -> Any:
    keys, shape = loss.tensor_keys, old_log_probs.shape
    batch = {
        keys.action: torch.zeros(shape, dtype=torch.long),
        keys.sample_log_prob: old_log_probs,
        keys.advantage: advantages[..., None],
    }
    batch |= {getattr(keys, name): x for name, x in more.items()}
    return loss(find("tensordict:TensorDict")(batch, shape[:1]))


def _ppo(real: Any, *, log_probs: Any, old_log_probs: Any, advantages: Any, clip_eps: float) -> Any:
    options = {"clip_epsilon": clip_eps, "entropy_bonus": False, "functional": False}
    critic = _actor(None)
    loss = real(_actor(log_probs.flatten()), critic, critic_coeff=None, **options)
    loss._has_critic = False
    return _evaluate(loss, old_log_probs.flatten(), advantages.flatten())["loss_objective"]


def _grpo(
    aggregation: str,
    real: Any,
    *,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    mask: Any,
    clip_eps: float,
    clip_eps_high: float | None = None,
) -> Any:
    clips = clip_eps if clip_eps_high is None else (clip_eps, clip_eps_high)
    actor = _actor(log_probs, mask.bool())
    loss = real(actor, clip_epsilon=clips, aggregation=aggregation, entropy_bonus=False)
    return _evaluate(loss, old_log_probs, advantages).loss_objective.reshape(())


def _cispo(real: Any, *, log_probs: Any, old_log_probs: Any, advantages: Any, mask: Any) -> Any:
    loss = real(_actor(log_probs, mask.bool()), entropy_bonus=False)
    return _evaluate(loss, old_log_probs, advantages).loss_objective


def _kl(real: Any, *, log_probs: Any, ref_log_probs: Any, mask: Any) -> Any:
    loss = real(_actor(log_probs, mask.bool()), entropy_bonus=False, kl_to_ref_coeff=1.0)
    zeros = torch.zeros_like(log_probs)
    return _evaluate(loss, zeros, zeros, ref_log_probs=ref_log_probs).loss_kl_to_ref


def _bradley_terry(real: Any, *, chosen: Any, rejected: Any) -> Any:
    return real(chosen, rejected, "mean")


def _named(address: str, spec: str, call: Any, convention: Any = None, mode: str = "") -> Entry:
    name = "/".join(filter(None, (address.partition(":")[2], mode)))
    return Entry(name, spec, address, call, convention)


_DISTANCE, _GRPO = _UTILS + "distance_loss", _LLM + "GRPOLoss"
_SQUARED = ["no_half", "unreduced"]
# Its losses do not standardize a lone advantage.
_STANDARDIZED = ["ddof=1", "eps_on_std", {"eps": 1e-6}, "eps_as_floor", "no_singletons"]
_CISPO = {"surrogate": ("CISPO", {"min_ratio": 0.8, "max_ratio": 1.2})}

ENTRIES = (
    _named(_VALUES + "generalized_advantage_estimate", "gae", _gae),
    _named(_VALUES + "vec_generalized_advantage_estimate", "gae", _gae),
    _named(_VALUES + "td0_return_estimate", "td_target", _td0),
    _named(_VALUES + "td1_return_estimate", "lambda_returns", _td1, "lam=1"),
    _named(_VALUES + "td_lambda_return_estimate", "lambda_returns", _td_lambda),
    _named(_VALUES + "vec_td_lambda_return_estimate", "lambda_returns", _td_lambda),
    _named(_VALUES + "vtrace_advantage_estimate", "vtrace", _vtrace),
    _named(_VALUES + "reward2go", "rewards_to_go", _reward_to_go),
    _named(_DISTANCE, "squared_value_loss", partial(_distance, "l2"), _SQUARED, "l2"),
    _named(
        _DISTANCE, "huber_value_loss", partial(_distance, "smooth_l1"), "unreduced", "smooth_l1"
    ),
    _named(_UTILS + "_clip_value_loss", "clipped_value_loss", _clipped_value_loss, _SQUARED),
    _named("torchrl._utils:_standardize", "whiten", _whiten, _STANDARDIZED),
    _named("torchrl.objectives:ClipPPOLoss", "ppo_policy_loss", _ppo),
    _named(_GRPO, "ppo_policy_loss", partial(_grpo, "token_mean"), None, "token_mean"),
    _named(
        _GRPO,
        "ppo_policy_loss",
        partial(_grpo, "prompt_mean"),
        "row_mean_with_empty_rows",
        "prompt_mean",
    ),
    _named(_GRPO, "reference_kl_penalty", _kl, None, "kl_to_ref"),
    _named("torchrl.objectives.llm:reward_model_loss", "bradley_terry_loss", _bradley_terry),
    Entry(
        "CISPOLoss",
        "policy_loss",
        _LLM + "CISPOLoss",
        _cispo,
        _CISPO,
        note="it is held to the paper that it cites, where a clipped token keeps its gradient",
    ),
)
