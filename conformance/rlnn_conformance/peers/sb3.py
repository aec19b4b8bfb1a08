"""Stable-Baselines3: its buffers and distributions, and the maths inside each `train()`."""

from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch

from rlnn_conformance.peers.adapter import Entry, find, returning, stop_here, variables_of

_BUFFERS = "stable_baselines3.common.buffers:"
_DISTRIBUTIONS = "stable_baselines3.common.distributions:"
_NOTHING = returning(None)
_STOP = SimpleNamespace(zero_grad=stop_here)


def _space() -> Any:
    return find("gymnasium.spaces:Box")(-np.inf, np.inf, (1,))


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
    steps, envs = rewards.shape
    buffer = real(steps, _space(), _space(), "cpu", lam, gamma, envs)
    buffer.rewards[:], buffer.values[:] = rewards, values
    buffer.episode_starts[1:] = terminated[:-1]
    buffer.compute_returns_and_advantage(torch.tensor(next_values[-1]), terminated[-1])
    return buffer.advantages, buffer.returns


def _train(train: Any, *arguments: Any, **members: Any) -> dict[str, Any]:
    """`train` on a stand-in for the algorithm, up to its optimiser."""
    usual = {
        "policy": SimpleNamespace(set_training_mode=_NOTHING, optimizer=_STOP),
        "_update_learning_rate": _NOTHING,
        "_current_progress_remaining": 1.0,
        "_n_updates": 0,
        "_vec_normalize_env": None,
        "action_space": None,
    }
    return variables_of(train, SimpleNamespace(**usual | members), *arguments)


def _on_policy(train: Any, arrays: dict[str, Any], **settings: Any) -> dict[str, Any]:
    zeros = torch.zeros(next(iter(arrays.values())).numel())
    names = ("log_prob", "old_log_prob", "advantages", "values", "old_values", "returns")
    given = dict.fromkeys(names, zeros) | {name: x.flatten() for name, x in arrays.items()}
    data = SimpleNamespace(observations=None, actions=None, **given)
    policy = SimpleNamespace(
        set_training_mode=_NOTHING,
        optimizer=_STOP,
        evaluate_actions=returning((data.values, data.log_prob, zeros)),
    )
    usual = {"n_epochs": 1, "batch_size": None, "target_kl": None, "normalize_advantage": False}
    usual |= {"ent_coef": 0, "vf_coef": 1}
    clips = {"clip_range": returning(0.2), "clip_range_vf": None}
    buffer = SimpleNamespace(get=returning([data]))
    return _train(train, policy=policy, rollout_buffer=buffer, **usual | clips | settings)


def _ppo(real: Any, *, log_probs: Any, old_log_probs: Any, advantages: Any, clip_eps: float) -> Any:
    arrays = {"log_prob": log_probs, "old_log_prob": old_log_probs, "advantages": advantages}
    return _on_policy(real, arrays, clip_range=returning(clip_eps))["policy_loss"]


def _a2c(real: Any, *, log_probs: Any, advantages: Any) -> Any:
    return _on_policy(real, {"log_prob": log_probs, "advantages": advantages})["policy_loss"]


def _whiten(real: Any, *, x: Any) -> Any:
    variables = _on_policy(real, {"advantages": x}, normalize_advantage=True)
    return variables["advantages"].reshape(x.shape)


def _value_loss(real: Any, *, values: Any, targets: Any) -> Any:
    return _on_policy(real, {"values": values, "returns": targets})["value_loss"]


def _clipped_value_loss(
    real: Any, *, values: Any, old_values: Any, returns: Any, clip_eps: float
) -> Any:
    arrays = {"values": values, "old_values": old_values, "returns": returns}
    return _on_policy(real, arrays, clip_range_vf=returning(clip_eps))["value_loss"]


def _replayed(rewards: Any, terminated: Any, next_observations: Any = None) -> Any:
    column = rewards.reshape(-1, 1)
    return SimpleNamespace(
        observations=None,
        actions=torch.zeros(column.shape),
        next_observations=next_observations,
        rewards=column,
        dones=terminated.reshape(-1, 1).float(),
        discounts=None,
    )


def _dqn(train: Any, data: Any, gamma: float, q_values: Any = None) -> dict[str, Any]:
    """The next observations are their own Q-values."""
    return _train(
        train,
        1,
        replay_buffer=SimpleNamespace(sample=returning(data)),
        gamma=gamma,
        q_net=returning(torch.zeros(data.rewards.shape) if q_values is None else q_values),
        q_net_target=torch.nn.Identity(),
    )


def _dqn_target(
    real: Any, *, rewards: Any, next_q_values: Any, terminated: Any, gamma: float
) -> Any:
    data = _replayed(rewards, terminated, next_q_values.flatten(end_dim=-2))
    return _dqn(real, data, gamma)["target_q_values"].reshape(rewards.shape)


def _dqn_loss(real: Any, *, values: Any, targets: Any) -> Any:
    data = _replayed(targets, torch.ones(targets.shape), torch.zeros(targets.numel(), 1))
    return _dqn(real, data, 0.0, values.reshape(-1, 1))["loss"]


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
    """One buffer for each row, whose samples go through DQN's target."""
    steps, rows = rewards.shape[-1], []
    for row in range(len(rewards)):
        buffer = real(steps, _space(), _space(), "cpu", n_steps=n, gamma=gamma)
        buffer.rewards[:, 0], buffer.next_observations[:, 0, 0] = rewards[row], next_values[row]
        buffer.dones[:, 0] = np.logical_or(terminated[row], truncated[row])
        # As its vector environments report a time limit.
        buffer.timeouts[:, 0] = np.logical_and(truncated[row], np.logical_not(terminated[row]))
        data = buffer._get_samples(np.arange(steps))
        rows.append(_dqn(find("stable_baselines3:DQN.train"), data, gamma)["target_q_values"])
    return torch.stack(rows)[..., 0].numpy()


def _twin_target(train: Any, data: Any, q_values: tuple[Any, Any], **members: Any) -> Any:
    critic = mock.Mock(return_value=[torch.zeros(data.rewards.shape)], optimizer=_STOP)
    variables = _train(
        train,
        1,
        replay_buffer=SimpleNamespace(sample=returning(data)),
        critic=critic,
        critic_target=returning([x.reshape(-1, 1) for x in q_values]),
        **members,
    )
    return variables["target_q_values"].reshape(q_values[0].shape)


def _sac_target(
    real: Any,
    *,
    rewards: Any,
    next_q_values: Any,
    twin_next_q_values: Any,
    terminated: Any,
    gamma: float,
    next_log_probs: Any,
    alpha: float,
) -> Any:
    return _twin_target(
        real,
        _replayed(rewards, terminated),
        (next_q_values, twin_next_q_values),
        gamma=gamma,
        actor=SimpleNamespace(optimizer=None, action_log_prob=returning((None, next_log_probs))),
        ent_coef_optimizer=None,
        ent_coef_tensor=torch.tensor(float(alpha)),
        use_sde=False,
    )


def _td3_target(
    real: Any,
    *,
    rewards: Any,
    next_q_values: Any,
    twin_next_q_values: Any,
    terminated: Any,
    gamma: float,
) -> Any:
    return _twin_target(
        real,
        _replayed(rewards, terminated),
        (next_q_values, twin_next_q_values),
        gamma=gamma,
        actor=SimpleNamespace(optimizer=None),
        actor_target=returning(0.0),
        target_policy_noise=0.2,
        target_noise_clip=0.5,
    )


def _categorical(real: Any, logits: Any) -> Any:
    return real(logits.shape[-1]).proba_distribution(logits.flatten(end_dim=-2))


def _log_probs(real: Any, *, logits: Any, token_ids: Any) -> Any:
    return _categorical(real, logits).log_prob(token_ids.flatten()).reshape(token_ids.shape)


def _entropy(real: Any, *, logits: Any) -> Any:
    return _categorical(real, logits).entropy().reshape(logits.shape[:-1])


def _drawing(noise: Any) -> Any:
    return mock.patch("torch.distributions.normal._standard_normal", returning(noise))


def _gaussian(real: Any, *, mean: Any, log_std: Any) -> Any:
    policy = real(mean.shape[-1]).proba_distribution(mean, log_std)

    def sample(noise: Any) -> Any:
        with _drawing(noise):
            return policy.sample()

    return SimpleNamespace(
        log_prob=policy.log_prob, entropy=policy.entropy, sample=sample, mode=policy.mode
    )


def _squashed(real: Any, *, mean: Any, log_std: Any) -> Any:
    policy = real(mean.shape[-1]).proba_distribution(mean, log_std)
    squash = find(_DISTRIBUTIONS + "TanhBijector.forward")

    def sample(noise: Any) -> Any:
        with _drawing(noise):
            actions, log_probs = policy.log_prob_from_params(mean, log_std)
        return SimpleNamespace(actions=actions, log_probs=log_probs)

    return SimpleNamespace(
        log_prob_of_pre_tanh=lambda u: policy.log_prob(squash(u), u),
        sample=sample,
        mode=policy.mode,
    )


def _inside(name: str, spec: str, call: Any, convention: Any = None) -> Entry:
    return Entry(name, spec, f"stable_baselines3:{name.partition('/')[0]}.train", call, convention)


def _distribution(name: str, spec: str, call: Any, convention: Any = None) -> Entry:
    return Entry(name, spec, _DISTRIBUTIONS + name.partition("/")[0], call, convention)


_on_numpy = partial(Entry, engine="numpy")

ENTRIES = (
    _on_numpy(
        "RolloutBuffer",
        "gae",
        _BUFFERS + "RolloutBuffer",
        _gae,
        "sb3",
        note="its collector, and not this, adds a time limit's bootstrap to the reward",
    ),
    _on_numpy("NStepReplayBuffer", "n_step_returns", _BUFFERS + "NStepReplayBuffer", _n_step),
    _inside("PPO/policy_loss", "ppo_policy_loss", _ppo, "sb3"),
    # It leaves a lone advantage as it is.
    _inside("PPO/normalize_advantage", "whiten", _whiten, ["sb3", "no_singletons"]),
    _inside("PPO/value_loss", "squared_value_loss", _value_loss, "sb3"),
    _inside("PPO/clipped_value_loss", "clipped_value_loss", _clipped_value_loss, "sb3"),
    _inside("A2C/policy_loss", "reinforce_loss", _a2c),
    _inside("DQN/target", "q_learning_target", _dqn_target),
    _inside("DQN/loss", "huber_value_loss", _dqn_loss, "sb3"),
    _inside("SAC/target", "twin_q_target", _sac_target),
    _inside("TD3/target", "twin_q_target", _td3_target),
    _distribution("CategoricalDistribution/log_prob", "token_log_probs", _log_probs),
    _distribution("CategoricalDistribution/entropy", "token_entropy", _entropy, "finite_logits"),
    _distribution("DiagGaussianDistribution", "Gaussian", _gaussian),
    _distribution("SquashedDiagGaussianDistribution", "TanhGaussian", _squashed, "eps_in_log=1e-6"),
)
