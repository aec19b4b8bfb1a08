from dataclasses import fields, replace
from functools import cache
from importlib import import_module

import gymnasium as gym
import numpy as np
import plain_learners
import pytest
import torch
from gymnasium.spaces import Box, Discrete
from small_learners import gap
from toy_envs import Bandit

import rlnn_torch
from rlnn_core import PPOConfig
from rlnn_core.control.networks.layout import Layout, Slot

SMALL = PPOConfig(num_envs=4, rollout_steps=16, minibatch_size=32, hidden=(16,), learning_rate=0.02)


@pytest.mark.one_backend
def test_it_learns_a_choice(rl):
    def env():
        return Bandit(Discrete(3, start=5), Discrete(3, start=-1), lambda s, a: float(a == s - 6))

    agent = rl.PPO(env, SMALL).learn(1280)
    assert agent.evaluate() == 1
    assert agent.act([5, 6, 7]).tolist() == [-1, 0, 1]
    assert agent.act(7) == 1


@pytest.mark.one_backend
def test_it_learns_a_continuous_action(rl):
    def env():
        return Bandit(Box(-1, 1, (1, 1)), Box(9, 11, (1, 1)), lambda s, a: -abs(a - 10 - s).item())

    agent = rl.PPO(env, SMALL)
    assert agent.evaluate() < -0.3
    assert agent.learn(3200).evaluate() > -0.1


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
@pytest.mark.slow
def test_the_first_update_agrees_across_backends(env):
    agents = [import_module(f"rlnn_{name}").PPO(env, seed=1) for name in ("torch", "jax", "mlx")]
    first, *others = (agent.update(agent.collect()) for agent in agents)
    for other in others:
        for name in ("loss", "policy_loss", "value_loss", "entropy"):
            assert other[name] == pytest.approx(first[name], abs=1e-4), name


def weights_after(config, env="CartPole-v1", seed=0, **parts):
    agent = rlnn_torch.PPO(env, config, seed=seed, **parts).learn(128)
    return np.concatenate([w.ravel() for w in agent.runtime.weights(agent.actor).values()])


def test_a_seed_repeats():
    assert np.array_equal(weights_after(SMALL), weights_after(SMALL))
    assert not np.array_equal(weights_after(SMALL), weights_after(SMALL, seed=1))


CHANGES = {
    "num_envs": 2,
    "rollout_steps": 8,
    "epochs": 1,
    "minibatch_size": 30,
    "learning_rate": 0.01,
    "schedule": "constant",
    "gamma": 0.5,
    "lam": 0.5,
    "clip_eps": 0.01,
    "value_clip_eps": 0.01,
    "value_coef": 0.1,
    "entropy_coef": 0.1,
    "scale_rewards": False,
    "whiten_advantages": False,
    "max_grad_norm": 100,
    "adam_eps": 0.1,
    "hidden": (8,),
    "activation": "relu",
    "clip_schedule": "linear",
    "entropy_schedule": "cosine",
    "target_kl": 1e-9,
}


@cache
def updated(**change):
    config = replace(SMALL, **{"entropy_coef": 0.05, "clip_eps": 0.05, **change})
    agent = rlnn_torch.PPO(lambda: gym.make("CartPole-v1", max_episode_steps=12), config)
    rollout = agent.collect()
    assert rollout.rewards.shape == (config.num_envs, config.rollout_steps)
    plain = plain_learners.PPO(agent)
    agent.update(rollout, progress=0.25)
    plain.update(rollout, 0.25)
    return agent, plain


ELSEWHERE = (
    *("data_parallel", "env_kwargs", "wrappers", "vectorization", "action_mask"),
    *("ignore_observations", "normalize_observations", "network", "convolutions", "layer_norm"),
    *("shared_trunk", "memory_size", "sequence_length", "initial_log_std"),
)


@pytest.mark.parametrize("name", [x.name for x in fields(PPOConfig) if x.name not in ELSEWHERE])
def test_each_setting_gives_the_papers_update(name):
    usual, changed = updated(), updated(**{name: CHANGES[name]})
    assert max(gap(*usual), gap(*changed)) < 1e-5
    assert gap(usual[1], changed[1]) > 1e-4, "the change must be large enough to see"


@pytest.mark.one_backend
def test_the_kl_stop_ends_an_update_early(rl):
    steps = []
    for target_kl in (None, 1e-9):
        agent = rl.PPO("CartPole-v1", replace(SMALL, target_kl=target_kl))
        steps.append(agent.step()["optimizer_steps"])
    assert steps == [8, 2]  # The first minibatch meets an unchanged policy.


@pytest.mark.parametrize(("schedule", "share"), [("linear", 0.75), ("cosine", 0.8535534)])
def test_schedules(schedule, share):
    agent = rlnn_torch.PPO("CartPole-v1", replace(SMALL, schedule=schedule))
    assert agent.step(progress=0.25)["learning_rate"] == pytest.approx(0.02 * share)


def test_normalised_observations_forget_their_units():
    def env():
        space = Box(1000, 1010, (1,))
        return Bandit(space, Discrete(2), lambda s, a: float(a == (s.item() > 1005)))

    agent = rlnn_torch.PPO(env, replace(SMALL, normalize_observations=True)).learn(1280)
    seen = agent.weights()
    assert agent.evaluate() >= 0.95
    assert (seen["observations.count"], round(seen["observations.mean"].item())) == (1280, 1005)
    assert agent.weights()["observations.count"] == 1280, "evaluation must not move the statistics"


@pytest.mark.parametrize(
    ("part", "same_as"),
    [
        ({"estimator": rlnn_torch.GAE(lam=0.5)}, {"lam": 0.5}),
        ({"policy_loss": rlnn_torch.ClippedPolicyLoss(0.01)}, {"clip_eps": 0.01}),
        ({"value_loss": rlnn_torch.ClippedValueLoss(0.01)}, {"value_clip_eps": 0.01}),
    ],
)
def test_parts_can_be_swapped(part, same_as):
    # To rounding, as only the usual losses have a fused kernel.
    swapped, configured = weights_after(SMALL, **part), weights_after(replace(SMALL, **same_as))
    np.testing.assert_allclose(swapped, configured, atol=1e-6, rtol=0)


@pytest.mark.one_backend
def test_reset_steps_enter_no_loss(rl):
    metrics = []
    for reward in (0.0, 1000.0):
        agent = rl.PPO(gym.make_vec("CartPole-v1", 4), SMALL)
        rollout = agent.collect(length=32)
        assert not rollout.mask.all()
        rollout.rewards[~rollout.mask] = rollout.observations[~rollout.mask] = reward
        metrics.append(agent.update(rollout))
    assert metrics[0] == metrics[1]


def test_it_stops_at_the_steps_asked_for():
    seen = []
    rlnn_torch.PPO("CartPole-v1", SMALL).learn(
        150, callbacks=[lambda _, r: seen.append(r["steps"])]
    )
    assert seen == [64, 128, 152]


class Spread(torch.nn.Module):
    """A Gaussian actor whose spread ignores the observation."""

    def __init__(self):
        super().__init__()
        self.mean, self.log_std = (
            rlnn_torch.mlp(3, 2),
            torch.nn.Parameter(torch.tensor([-0.5, 0.3])),
        )

    def forward(self, observations):
        return self.mean(observations), self.log_std


@pytest.mark.parametrize("clip_value", [False, True])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("policy", ["choice", "legal choice", "gaussian", "one spread"])
def test_the_fused_loss_is_the_composed_one(policy, masked, clip_value, monkeypatch):
    rng, results, served = np.random.default_rng(0), [], []
    observations, *reals = (rng.standard_normal(shape, "f") for shape in ((99, 3), 99, 99, 99, 99))
    actions = rng.integers(5, size=99) if "choice" in policy else rng.standard_normal((99, 2), "f")
    reals[0] -= 1.5 if "choice" in policy else 3
    reals[0][:2], reals[1][1] = (30, -30), 1  # Beyond the bound on a log-ratio.
    if policy == "legal choice":
        legal = (rng.random((99, 5)) < 0.5) | (np.arange(5) == actions[:, None])
        observations = np.concatenate([observations, legal], axis=1, dtype="f")
    mask = torch.tensor(np.arange(99) % 5 < 3) if masked else None
    settings = rlnn_torch.PPOStepConfig(entropy_coef=0.3, clip_value=clip_value)
    kernel = rlnn_torch.ENGINE.fused
    for fused in (lambda *x: served.append(kernel(*x)) or served[-1], lambda *_: None):
        monkeypatch.setattr(rlnn_torch.ENGINE, "fused", fused)
        actor = Spread() if policy == "one spread" else rlnn_torch.mlp(3, 4 + ("choice" in policy))
        options = {"learning_rate": 1.0, "adam": rlnn_torch.Adam(eps=1.0)}
        network = rlnn_torch.ActorCritic(
            actor, rlnn_torch.mlp(3, 1), discrete="choice" in policy, **options
        )
        if policy == "legal choice":
            network._layout = Layout(Slot(0, (3,)), 3, choices=5)
        batch = map(torch.tensor, [observations, actions, *reals])
        results.append({**network.ppo_step(*batch, settings, mask=mask), **network.weights()})
    assert served[-1] is not None
    assert 0 < results[0]["clip_fraction"] < 1
    assert results[0].keys() == results[1].keys()
    for name, got in results[0].items():
        np.testing.assert_allclose(got, results[1][name], rtol=1e-5, atol=1e-6, err_msg=name)


def test_divergence_is_an_error():
    agent = rlnn_torch.PPO(lambda: Bandit(Discrete(2), Discrete(2), lambda s, a: 1e30), SMALL)
    with pytest.raises(rlnn_torch.DivergedError, match="step 64"):
        agent.learn(64)


@pytest.mark.filterwarnings("ignore:overflow")
def test_the_last_step_is_checked_too():
    config = replace(SMALL, learning_rate=1e39, epochs=1)
    with pytest.raises(rlnn_torch.DivergedError, match=r"actor\.weight0 is not finite"):
        rlnn_torch.PPO("CartPole-v1", config).learn(16)


def test_the_size_of_rewards_does_not_matter():
    def scaled(factor):
        return lambda: gym.wrappers.TransformReward(gym.make("Pendulum-v1"), lambda r: r * factor)

    assert np.array_equal(weights_after(SMALL, scaled(1)), weights_after(SMALL, scaled(256)))


def test_misuse_is_explained():
    env = gym.make("CartPole-v1")
    with pytest.raises(rlnn_torch.EnvError, match="same environment twice"):
        rlnn_torch.PPO(lambda: env)
    agent = rlnn_torch.PPO(env, policy_loss=rlnn_torch.ppo_policy_loss)
    with pytest.raises(TypeError, match=r"evaluate\(env="):
        agent.evaluate()
    with pytest.raises(TypeError, match="must return a Loss"):
        agent.learn(2)
    with pytest.raises(ValueError, match="observations holds nan"):
        agent.act([np.nan] * 4)
