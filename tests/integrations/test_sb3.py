import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import rlnn_jax
import rlnn_torch as rl
from rlnn_torch.integrations.sb3 import DictRolloutBuffer, RolloutBuffer


def short_episodes(as_dict):
    """Both terminations and time limits."""
    env = gym.make("CartPole-v1", max_episode_steps=18)
    if not as_dict:
        return env
    space = gym.spaces.Dict(state=env.observation_space)
    return gym.wrappers.TransformObservation(env, lambda x: {"state": x}, space)


def first_rollout(as_dict, **options):
    envs = make_vec_env(lambda: short_episodes(as_dict), 3, seed=0)
    policy = "MultiInputPolicy" if as_dict else "MlpPolicy"
    settings = {"n_steps": 64, "n_epochs": 1, "gamma": 0.9, "gae_lambda": 0.8, "seed": 0}
    return PPO(policy, envs, **settings, **options).learn(1).rollout_buffer


@pytest.mark.parametrize("kind", [RolloutBuffer, DictRolloutBuffer])
def test_the_advantages_are_sb3s_own(kind):
    as_dict = kind is DictRolloutBuffer
    stock, ours = first_rollout(as_dict), first_rollout(as_dict, rollout_buffer_class=kind)
    assert 0 < (stock.rewards != 1).sum() < stock.episode_starts[1:].sum()
    np.testing.assert_allclose(ours.advantages, stock.advantages, atol=1e-5, rtol=0)
    np.testing.assert_allclose(ours.returns, stock.returns, atol=1e-5, rtol=0)


def test_gamma_and_lambda_may_change_between_rollouts():
    def annealed(**options):
        model = PPO("MlpPolicy", short_episodes(False), n_steps=64, seed=0, **options)
        model.gamma = model.rollout_buffer.gamma = model.rollout_buffer.gae_lambda = 0.5
        return model.learn(1).rollout_buffer.advantages

    ours = {"rollout_buffer_class": RolloutBuffer}
    np.testing.assert_allclose(annealed(**ours), annealed(), atol=1e-5, rtol=0)
    with pytest.raises(rl.ArgumentValueError, match=r"with gamma=0\.5"):
        annealed(**ours, rollout_buffer_kwargs={"estimator": rl.GAE()})


def test_a_lambda_that_an_estimator_replaces_is_named():
    options = {"rollout_buffer_class": RolloutBuffer, "gae_lambda": 0.5}
    with pytest.warns(UserWarning, match="gae_lambda has no effect"):
        PPO("MlpPolicy", "CartPole-v1", rollout_buffer_kwargs={"estimator": rl.GAE()}, **options)


@pytest.mark.slow
def test_it_learns_cartpole_with_another_estimator_and_loads_again(tmp_path):
    buffer = {"rollout_buffer_class": RolloutBuffer}
    buffer["rollout_buffer_kwargs"] = {"estimator": rl.NStep(16, gamma=0.98)}
    settings = {"n_steps": 64, "batch_size": 256, "learning_rate": 2e-3, "gamma": 0.98, "seed": 0}
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 8, seed=0), **settings, **buffer)
    model.learn(20_000).save(tmp_path / "model")
    loaded = PPO.load(tmp_path / "model")
    assert loaded.rollout_buffer.estimator == rl.NStep(16, gamma=0.98)
    assert evaluate_policy(loaded, make_vec_env("CartPole-v1", 5, seed=1), 5)[0] > 250


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (rl.VTrace(), "needs log_ratios, which Stable-Baselines3 cannot give"),
        (rl.ReinforcePlusPlus(), "across episodes"),
        (rl.GAE(0.9), "gamma=0.9"),
        (rl.GAE, "an instance"),
        (rl.gae, "an instance"),
        (rlnn_jax.GAE(), "from rlnn_torch"),
    ],
)
def test_an_unfit_estimator_is_refused_when_the_model_is_built(estimator, message):
    options = {"rollout_buffer_kwargs": {"estimator": estimator}}
    with pytest.raises(rl.RlnnError, match=message):
        PPO("MlpPolicy", "CartPole-v1", rollout_buffer_class=RolloutBuffer, **options)
