"""The ways of making an environment, and what is logged and scored on it."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from small_learners import CONFIGS, gap, make
from toy_envs import Countdown, Forbidding

import rlnn_torch
from rlnn_core import ConfigError, EnvError, RlnnError
from rlnn_core.control.envs.vector import SyncEnvs
from rlnn_core.control.envs.wrapper_statistics import of_all_ranks, read_statistics


def logged(agent, steps):
    records = []
    agent.learn(steps, callbacks=[lambda _, record: records.append(record)])
    return records


def test_arguments_and_wrappers_reach_training_and_evaluation():
    settings = {
        "env_kwargs": {"sutton_barto_reward": True},
        "wrappers": (
            "TimeLimit(max_episode_steps=3)",
            "gymnasium.wrappers.FrameStackObservation(2)",
        ),
    }
    agent = make(rlnn_torch, "PPO", settings=settings)
    rollout = agent.collect(length=3)
    assert rollout.observations.shape == (2, 3, 8)
    assert (rollout.rewards.sum(), rollout.truncated[:, 2].all(), agent.evaluate()) == (0, True, 0)


@pytest.mark.parametrize(
    ("wrapper", "words"),
    [
        ("FrameStack(4)", "has no FrameStack.*FrameStackObservation"),
        ("no_such_module:Wrapper", "wrappers.*no_such_module"),
        ("gymnasium.wrappers:Missing", "wrappers.*Missing"),
        ("TimeLimit(steps=3)", r"TimeLimit\(steps=3\) cannot wrap"),
        ("TimeLimit(print(3))", "cannot read.*plain values"),
        ("gymnasium.wrappers.vector:ClipReward(0, 1)", "is for a vector environment"),
    ],
)
def test_a_wrapper_that_cannot_be_used_is_named(wrapper, words):
    with pytest.raises(RlnnError, match=words):
        make(rlnn_torch, "PPO", settings={"wrappers": (wrapper,)})


@pytest.mark.parametrize(
    ("env", "settings", "words"),
    [
        (Countdown, {"env_kwargs": {"size": 1}}, "env_kwargs do not fit Countdown"),
        ("CartPole-v1", {"env_kwargs": {"size": 1}}, "unexpected keyword argument 'size'"),
        (Countdown(), {"env_kwargs": {"poison": None}}, "already made"),
        (Countdown, {"vectorization": "batched"}, "needs env as an id"),
        ("Pendulum-v1", {"vectorization": "batched"}, "Pendulum-v1"),
        ("CartPole-v1", {"vectorization": "subprocess", "num_envs": 999}, "num_envs=999 is over"),
    ],
)
def test_a_setting_that_cannot_reach_the_environment_is_refused(env, settings, words):
    with pytest.raises((ConfigError, EnvError), match=words):
        make(rlnn_torch, "PPO", env, settings=settings)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("CartPole-v1", {"wrappers": ("NormalizeObservation", "TimeLimit(9)")}),
        (partial(Forbidding, "method"), {"action_mask": True}),
        (partial(Forbidding, "observation"), {"action_mask": True}),
    ],
)
def test_subprocesses_train_as_one_process_does(env, settings):
    here, apart = (
        make(rlnn_torch, "PPO", env, settings={**settings, "vectorization": how}).learn(64)
        for how in ("sync", "subprocess")
    )
    try:
        assert gap(here, apart) == 0
        assert here.evaluate(episodes=2) == apart.evaluate(episodes=2)
    finally:
        apart.close()


@pytest.mark.parametrize("name", ["PPO", "DQN"])
@pytest.mark.parametrize("made", [False, True])
def test_a_batched_environment_trains_evaluates_and_records_its_size(name, made, tmp_path):
    env = gym.make_vec("CartPole-v1", 5) if made else "CartPole-v1"
    settings = {} if made else {"vectorization": "batched", "num_envs": 5}
    agent = make(rlnn_torch, name, env, settings=settings).learn(80)
    assert 8 <= agent.evaluate(episodes=7) == agent.evaluate(episodes=7)
    agent.learn(160).save(tmp_path)
    assert type(agent).from_checkpoint(tmp_path, "CartPole-v1").config.num_envs == 5


@pytest.mark.parametrize("mode", [None, *AutoresetMode])
@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_returns_are_those_from_beneath_a_reward_wrapper(name, mode):
    def one():
        return wrappers.ClipReward(wrappers.RecordEpisodeStatistics(Countdown()), 0, 0.5)

    env = one if mode is None else SyncVectorEnv([one] * 2, autoreset_mode=mode)
    agent = make(rlnn_torch, name, env)
    (record,) = logged(agent, 32)
    assert (set(record["episode_returns"]), record["recent_return"]) == ({6}, 6)
    assert agent.evaluate(episodes=3) == 6


@pytest.mark.parametrize("name", CONFIGS)
def test_every_learner_records_its_recent_return(name):
    settings = {"wrappers": ("TimeLimit(5)",)}
    *_, record = logged(make(rlnn_torch, name, settings=settings), 32)
    assert record["recent_return"] == pytest.approx(np.mean(record["episode_returns"]))


class FarFromZero(gym.Env):
    """One step. The observation is 500 or 510, and names the right action."""

    observation_space = Box(500, 510, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.right = int(self.np_random.integers(2))
        return np.full(1, 500 + 10 * self.right, "f"), {}

    def step(self, action):
        return np.full(1, 500 + 10 * self.right, "f"), float(action == self.right), True, False, {}


@pytest.mark.parametrize(
    "env",
    [
        lambda: wrappers.NormalizeReward(wrappers.NormalizeObservation(FarFromZero())),
        lambda: wrappers.vector.NormalizeObservation(SyncVectorEnv([FarFromZero] * 2)),
    ],
)
def test_evaluation_uses_the_wrappers_statistics_from_training(env, tmp_path, caplog):
    agent = make(rlnn_torch, "PPO", env, settings={"learning_rate": 0.02}).learn(320)
    agent.save(tmp_path)
    loaded = rlnn_torch.PPO.from_checkpoint(tmp_path, env)
    assert [agent.evaluate(), loaded.evaluate()] == pytest.approx([1, 1])
    assert "NormalizeObservation" not in caplog.text
    bare = make(rlnn_torch, "PPO", env)
    bare.set_weights(agent.weights())
    bare.evaluate()
    assert "cannot use the statistics that NormalizeObservation had" in caplog.text
    make(rlnn_torch, "PPO", FarFromZero).load(tmp_path)
    assert "was trained inside NormalizeObservation" in caplog.text


def test_the_statistics_of_ranks_pool_as_those_of_their_copies():
    def stepped(*seeds):
        envs = SyncEnvs([wrappers.NormalizeObservation(gym.make("Pendulum-v1")) for _ in seeds])
        for env, seed in zip(envs.envs, seeds, strict=True):
            env.reset(seed=seed), env.step([1.0])
        return read_statistics(envs), len(seeds)

    pooled, (whole, _) = of_all_ranks([stepped(0), stepped(1, 2)]), stepped(0, 1, 2)
    for name, value in whole["obs_rms"].items():
        assert pooled["obs_rms"][name] == pytest.approx(value)


@pytest.mark.parametrize(
    "named", [("NormalizeReward",), ("RecordEpisodeStatistics", "ClipReward(0, 0.1)")]
)
def test_returns_are_those_beneath_the_wrappers_setting(named, caplog):
    agent = make(rlnn_torch, "PPO", settings={"wrappers": (*named, "TimeLimit(5)")})
    assert ({*logged(agent, 32)[0]["episode_returns"]}, agent.evaluate(episodes=2)) == ({5}, 5)
    assert not caplog.text
    agent.evaluate(episodes=1, env=gym.make("CartPole-v1"))
    assert "without the wrappers setting" in caplog.text


def test_a_reward_wrapper_of_the_users_is_named(caplog):
    logged(make(rlnn_torch, "PPO", lambda: wrappers.ClipReward(Countdown(), 0, 0.5)), 32)
    assert caplog.text.count("put RecordEpisodeStatistics inside") == 1


def test_a_vector_recorder_survives_the_reset_of_one_copy():
    def returns(*named):
        envs = SyncVectorEnv([partial(gym.make, "CartPole-v1")] * 2, autoreset_mode="Disabled")
        records = logged(make(rlnn_torch, "PPO", envs, settings={"wrappers": named}), 128)
        return [x for record in records for x in record["episode_returns"]]

    assert returns("RecordEpisodeStatistics") == returns() != []


def test_what_only_looks_like_an_environment_is_refused():
    members = {"observation_space": 0, "action_space": 0, "reset": id, "step": lambda self, x: x}
    with pytest.raises(EnvError, match=r"subclass gymnasium\.Env"):
        rlnn_torch.PPO(type("OldGym", (), members)())


def test_settings_for_rlnns_modules_are_named_if_there_are_none(caplog):
    config = rlnn_torch.DQNConfig(layer_norm=True)
    rlnn_torch.DQN("CartPole-v1", config)
    assert not caplog.text
    rlnn_torch.DQN("CartPole-v1", config, q=rlnn_torch.mlp(4, 2))
    assert "layer_norm has no effect" in caplog.text


@pytest.mark.parametrize("name", CONFIGS)
def test_sampled_evaluation_repeats_and_leaves_training_alone(name):
    settings = {"wrappers": ("TimeLimit(30)",)}
    agent, undisturbed = (make(rlnn_torch, name, settings=settings).learn(32) for _ in range(2))
    sampled = [agent.evaluate(episodes=3, sample=True) for _ in range(2)]
    assert sampled[0] == sampled[1] != agent.evaluate(episodes=3)
    assert gap(agent.learn(64), undisturbed.learn(64)) == 0
