"""Tianshou: its returns over a real buffer, and the maths inside each `_update_with_batch`."""

from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from rlnn_conformance.peers.adapter import Entry, find, returning, stop_here, variables_of

_BASE = "tianshou.algorithm.algorithm_base:"
_NOTHING = returning(None)


def _buffer(rewards: Any, terminated: Any, truncated: Any) -> Any:
    """The rows in turn, all but the last cut by a time limit. It keeps rewards in float64."""
    ended, cut = terminated.astype(bool), truncated.astype(bool)
    cut[:-1, -1] = True
    blank = np.zeros(rewards.size)
    steps = (x.ravel() for x in (rewards.astype(float), ended, cut, ended | cut))
    buffer = find("tianshou.data:ReplayBuffer").from_data(blank, blank, *steps, blank)
    buffer.last_index[0] = rewards.size - 1  # As `add` would leave it.
    return buffer


def _gae(
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    gamma: float,
    lam: float,
) -> Any:
    buffer = _buffer(rewards, terminated, truncated)
    batch, indices = buffer.sample(0)
    arguments = (next_values.ravel(), values.ravel(), float(gamma), float(lam))
    return [x.reshape(rewards.shape) for x in real(batch, buffer, indices, *arguments)][::-1]


def _n_step(
    real: Any,
    *,
    rewards: Any,
    next_values: Any,
    terminated: Any,
    truncated: Any,
    n: int,
    gamma: float,
) -> Any:
    def target(_: Any, at: Any) -> Any:
        return torch.from_numpy(next_values.ravel()[at])

    def of_sample(at: Any) -> Any:
        return real(buffer[at], buffer, at, target, float(gamma), n).returns.numpy()

    buffer = _buffer(rewards, terminated, truncated)
    # It keeps n indices for each step of a sample.
    samples = np.array_split(np.arange(rewards.size), 1 + n * rewards.size // 2**24)
    return np.concatenate([of_sample(at) for at in samples]).reshape(rewards.shape)


def _to_go(real: Any, *, token_rewards: Any, gamma: float) -> Any:
    rows = [real(row.astype(float), float(gamma)) for row in token_rewards]
    return np.array(rows).reshape(token_rewards.shape)


def _update(method: Any, batch: dict[str, Any], *arguments: Any, **members: Any) -> dict[str, Any]:
    """`method` on a stand-in for the algorithm, up to its optimiser."""
    algorithm = SimpleNamespace(
        optim=SimpleNamespace(step=stop_here),
        _periodically_update_lagged_network_weights=_NOTHING,
        **members,
    )
    return variables_of(method, algorithm, find("tianshou.data:Batch")(**batch), *arguments)


def _on_policy(method: Any, arrays: dict[str, Any], **settings: Any) -> dict[str, Any]:
    """One minibatch, left unshuffled so that a seed always gives the same rounding."""
    at = torch.arange(next(iter(arrays.values())).numel())
    zeros = torch.zeros(len(at))
    names = ("log_probs", "logp_old", "adv", "values", "v_s", "returns")
    given = dict.fromkeys(names, zeros) | {name: x.flatten() for name, x in arrays.items()}
    dist = SimpleNamespace(log_prob=given.pop("log_probs").__getitem__, entropy=returning(zeros))
    usual = {
        "policy": returning(SimpleNamespace(dist=dist)),
        "critic": given.pop("values").__getitem__,
        **dict.fromkeys(("recompute_adv", "advantage_normalization", "value_clip"), False),
        "eps_clip": 0.2,
        "dual_clip": None,
        "vf_coef": 1.0,
        "ent_coef": 0.0,
        "_eps": 1e-8,
    }
    with mock.patch("numpy.random.permutation", np.arange):
        return _update(method, {"obs": at, "act": at, **given}, None, 1, **usual | settings)


def _ppo(
    real: Any,
    *,
    log_probs: Any,
    old_log_probs: Any,
    advantages: Any,
    clip_eps: float,
    dual_clip: float | None = None,
) -> Any:
    arrays = {"log_probs": log_probs, "logp_old": old_log_probs, "adv": advantages}
    return _on_policy(real, arrays, eps_clip=clip_eps, dual_clip=dual_clip)["clip_loss"]


def _a2c(real: Any, *, log_probs: Any, advantages: Any) -> Any:
    return _on_policy(real, {"log_probs": log_probs, "adv": advantages})["actor_loss"]


def _whiten(real: Any, *, x: Any) -> Any:
    variables = _on_policy(real, {"adv": x}, advantage_normalization=True)
    return variables["advantages"].reshape(x.shape)


def _value_loss(real: Any, *, values: Any, targets: Any) -> Any:
    return _on_policy(real, {"values": values, "returns": targets})["vf_loss"]


def _clipped_value_loss(
    real: Any, *, values: Any, old_values: Any, returns: Any, clip_eps: float
) -> Any:
    arrays = {"values": values, "v_s": old_values, "returns": returns}
    return _on_policy(real, arrays, value_clip=True, eps_clip=clip_eps)["vf_loss"]


def _dqn_loss(real: Any, *, values: Any, targets: Any, delta: float, weights: Any = None) -> Any:
    batch = {"act": np.zeros(values.numel(), int), "returns": targets.flatten()}
    batch |= {} if weights is None else {"weight": weights.flatten()}
    policy = returning(SimpleNamespace(logits=values.reshape(-1, 1)))
    return _update(real, batch, policy=policy, huber_loss_delta=delta)["loss"]


def _c51_loss(real: Any, *, logits: Any, target_probs: Any) -> Any:
    probs = logits.flatten(end_dim=-2).softmax(-1)  # As its networks do, with softmax=True.
    members = {
        "policy": returning(SimpleNamespace(logits=probs[:, None])),
        "_target_dist": returning(target_probs.flatten(end_dim=-2)),
    }
    return _update(real, {"act": np.zeros(len(probs), int)}, **members)["loss"]


def _inside(name: str, spec: str, call: Any, convention: Any = None) -> Entry:
    address = f"tianshou.algorithm:{name.partition('/')[0]}._update_with_batch"
    return Entry(name, spec, address, call, convention)


def _returns(name: str, spec: str, call: Any) -> Entry:
    return Entry(name.rpartition(".")[2], spec, _BASE + name, call, engine="numpy")


ENTRIES = (
    _returns("Algorithm.compute_episodic_return", "gae", _gae),
    _returns("Algorithm.compute_nstep_return", "n_step_returns", _n_step),
    _returns("episode_mc_return_to_go", "rewards_to_go", _to_go),
    _inside("PPO/clip_loss", "ppo_policy_loss", _ppo),
    _inside("PPO/advantage_normalization", "whiten", _whiten, ["ddof=1", "eps_on_std"]),
    _inside("PPO/value_loss", "squared_value_loss", _value_loss, "no_half"),
    _inside("PPO/clipped_value_loss", "clipped_value_loss", _clipped_value_loss, "no_half"),
    _inside("A2C/actor_loss", "reinforce_loss", _a2c),
    _inside("DQN/huber_loss", "huber_value_loss", _dqn_loss),
    _inside("C51/loss", "categorical_value_loss", _c51_loss, "eps_in_log=1e-8"),
)
