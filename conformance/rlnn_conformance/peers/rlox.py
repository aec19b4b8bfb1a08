"""rlox: its Rust kernels, which take flat arrays of one dtype each, and its PPO loss."""

from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from rlnn_conformance.peers.adapter import Entry, returning


def _flat(dtype: Any, *arrays: Any) -> list[Any]:
    return [np.ascontiguousarray(x, dtype).ravel() for x in arrays]


def _stacked(pairs: list[Any], shape: tuple[int, ...]) -> list[Any]:
    return [np.array([pair[at] for pair in pairs]).reshape(shape) for at in (0, 1)]


def _gae(
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    gamma: float,
    lam: float,
) -> Any:
    rows = zip(rewards, values, terminated, next_values[:, -1], strict=True)
    pairs = [real(*_flat(np.float64, *row), float(last), gamma, lam) for *row, last in rows]
    return _stacked(pairs, rewards.shape)


def _batched_gae(
    dtype: Any,
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    gamma: float,
    lam: float,
) -> Any:
    arrays = _flat(dtype, rewards, values, terminated, next_values[:, -1])
    return [x.reshape(rewards.shape) for x in real(*arrays, rewards.shape[-1], gamma, lam)]


def _vtrace(
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    log_ratios: Any,
    terminated: Any,
    gamma: float,
    c_max: float,
) -> Any:
    rows = zip(log_ratios, rewards, values, terminated, next_values[:, -1], strict=True)
    pairs = [real(*_flat(np.float32, *row), float(last), gamma, c_bar=c_max) for *row, last in rows]
    return _stacked(pairs, rewards.shape)[::-1]


def _group(real: Any, *, rewards: Any) -> Any:
    return np.array([real(*_flat(np.float64, row)) for row in rewards]).reshape(rewards.shape)


def _groups(real: Any, *, rewards: Any) -> Any:
    return real(*_flat(np.float64, rewards), rewards.shape[-1]).reshape(rewards.shape)


def _kl(real: Any, *, log_probs: Any, ref_log_probs: Any) -> Any:
    policy, reference = _flat(np.float64, log_probs, ref_log_probs)
    return np.asarray(real(log_probs_policy=policy, log_probs_ref=reference))


def _total_loss(loss: Any, **arrays: Any) -> Any:
    """The terms whose arrays are not given are exactly 0."""
    zeros = torch.zeros(next(iter(arrays.values())).numel())
    names = ("log_probs", "values", "old_log_probs", "advantages", "returns", "old_values")
    log_probs, values, *rest = (arrays.get(name, zeros).flatten() for name in names)
    policy = SimpleNamespace(
        get_logprob_and_entropy=returning((log_probs, zeros)), get_value=returning(values)
    )
    return loss(policy, None, None, *rest)[0]


def _ppo(real: Any, *, log_probs: Any, old_log_probs: Any, advantages: Any, clip_eps: float) -> Any:
    arrays = {"log_probs": log_probs, "old_log_probs": old_log_probs, "advantages": advantages}
    return _total_loss(real(clip_eps), **arrays)


def _value_loss(real: Any, *, values: Any, old_values: Any, returns: Any, clip_eps: float) -> Any:
    loss = real(clip_eps, vf_coef=1.0)
    return _total_loss(loss, values=values, old_values=old_values, returns=returns)


def _kernel(name: str, spec: str, call: Any, convention: Any = None) -> Entry:
    return Entry(name, spec, f"rlox:{name}", call, convention, engine="numpy")


_Z_SCORE = {"ddof": 0, "eps": 0.0}

ENTRIES = (
    _kernel("compute_gae", "gae", _gae),
    _kernel("compute_gae_batched", "gae", partial(_batched_gae, np.float64)),
    _kernel("compute_gae_batched_f32", "gae", partial(_batched_gae, np.float32)),
    _kernel("compute_vtrace", "vtrace", _vtrace),
    _kernel("compute_group_advantages", "group_advantages", _group, _Z_SCORE),
    _kernel("compute_batch_group_advantages", "group_advantages", _groups, _Z_SCORE),
    _kernel("compute_token_kl_schulman", "reference_kl_penalty", _kl, "sum"),
    Entry("PPOLoss/policy", "ppo_policy_loss", "rlox.losses:PPOLoss", _ppo),
    Entry("PPOLoss/value", "clipped_value_loss", "rlox.losses:PPOLoss", _value_loss),
)
