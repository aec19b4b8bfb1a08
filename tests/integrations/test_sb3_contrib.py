import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import torch
from sb3_contrib import MaskablePPO
from stable_baselines3.common.env_util import make_vec_env

import rlnn_torch as rl
from rlnn_torch.integrations.sb3_contrib import (
    MaskableDictRolloutBuffer,
    MaskableRolloutBuffer,
    RecurrentPPO,
)

SMALL_LSTM = {"policy_kwargs": {"lstm_hidden_size": 16, "net_arch": [32]}}


class WithForbiddenAction(gym.Wrapper):
    """CartPole has no third action, and raises if the mask lets one through."""

    def __init__(self, env):
        super().__init__(env)
        self.action_space = gym.spaces.Discrete(3)

    def action_masks(self):
        return np.array([True, True, False])


def cartpoles(count, *, masked=False, as_dict=False, limit=18):
    def make():
        env = gym.make("CartPole-v1", max_episode_steps=limit)
        if as_dict:
            space = gym.spaces.Dict(state=env.observation_space)
            env = gym.wrappers.TransformObservation(env, lambda x: {"state": x}, space)
        return WithForbiddenAction(env) if masked else env

    return make_vec_env(make, count, seed=0)


def maskable(envs, estimator=None, *, stock=False, **settings):
    as_dict = isinstance(envs.observation_space, gym.spaces.Dict)
    if not stock:
        kind = MaskableDictRolloutBuffer if as_dict else MaskableRolloutBuffer
        settings |= {
            "rollout_buffer_class": kind,
            "rollout_buffer_kwargs": {"estimator": estimator},
        }
    return MaskablePPO("MultiInputPolicy" if as_dict else "MlpPolicy", envs, seed=0, **settings)


def recurrent(envs, estimator=None, *, stock=False, **settings):
    as_dict = isinstance(envs.observation_space, gym.spaces.Dict)
    policy = "MultiInputLstmPolicy" if as_dict else "MlpLstmPolicy"
    if stock:
        return sb3_contrib.RecurrentPPO(policy, envs, seed=0, **SMALL_LSTM, **settings)
    return RecurrentPPO(policy, envs, seed=0, estimator=estimator, **SMALL_LSTM, **settings)


def one_update(build, as_dict=False, **options):
    envs = cartpoles(2, masked=build is maskable, as_dict=as_dict)
    settings = {"n_steps": 64, "n_epochs": 1, "gamma": 0.9, "gae_lambda": 0.8, **options}
    return build(envs, **settings).learn(1)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("build", [maskable, recurrent])
def test_the_advantages_and_the_update_are_sb3_contribs(build, as_dict):
    stock, ours = one_update(build, as_dict, stock=True), one_update(build, as_dict)
    got, expected = ours.rollout_buffer, stock.rollout_buffer
    assert 0 < (expected.rewards != 1).sum() < expected.episode_starts.sum() - 2  # Both ends.
    np.testing.assert_allclose(got.advantages, expected.advantages, atol=1e-5, rtol=0)
    np.testing.assert_allclose(got.returns, expected.returns, atol=1e-5, rtol=0)
    weights = (x.policy.state_dict() for x in (ours, stock))
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize("build", [maskable, recurrent])
def test_the_estimator_is_the_one_that_runs(build):
    ours = one_update(build, estimator=rl.NStep(1, gamma=0.9), gae_lambda=0.95)
    stock = one_update(build, stock=True, gae_lambda=0.0)
    got, expected = (x.rollout_buffer.advantages for x in (ours, stock))
    np.testing.assert_allclose(got, expected, atol=1e-5, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("build", [maskable, recurrent])
def test_it_learns_cartpole_with_another_estimator_and_loads_again(build, tmp_path):
    envs, estimator = cartpoles(8, masked=build is maskable, limit=200), rl.NStep(16, gamma=0.98)
    settings = {"n_steps": 32, "batch_size": 256, "learning_rate": 5e-3, "gamma": 0.98}
    model = build(envs, estimator, **settings).learn(6000)
    # A random policy lasts about 22 steps.
    assert np.mean([x["l"] for x in model.ep_info_buffer][-20:]) > 60
    model.save(tmp_path / "model")
    loaded = type(model).load(tmp_path / "model", envs).learn(1)
    assert loaded.rollout_buffer.estimator == estimator


@pytest.mark.parametrize("build", [maskable, recurrent])
def test_what_it_cannot_honour_is_refused_when_the_model_is_built(build):
    envs = cartpoles(1)
    for estimator, settings, message in [
        (rl.GAE(), {"gae_lambda": 0.5}, "gae_lambda has no effect"),
        (rl.GAE(), {"gamma": 0.5}, r"with gamma=0\.5"),
        (rl.VTrace(), {}, "needs log_ratios"),
    ]:
        with pytest.raises(rl.ArgumentValueError, match=message):
            build(envs, estimator, **settings)
    assert build(envs, rl.GAE(lam=0.5), gae_lambda=0.5).rollout_buffer.estimator.lam == 0.5


def test_dict_observations_name_the_buffer_that_they_need():
    envs = cartpoles(1, as_dict=True)
    with pytest.raises(rl.ArgumentValueError, match="need rlnn's MaskableDictRolloutBuffer"):
        MaskablePPO("MultiInputPolicy", envs, rollout_buffer_class=MaskableRolloutBuffer)
