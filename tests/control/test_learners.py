"""SAC, TD3 and DQN, and what all four learners share."""

import gc
import tracemalloc
from dataclasses import fields
from functools import cache, partial
from importlib import import_module

import gymnasium as gym
import numpy as np
import plain_learners
import pytest
import torch
from gymnasium.spaces import Box, Discrete, MultiDiscrete
from small_learners import CONFIGS, ENVS, fixed_batches, gap, make
from toy_envs import Bandit, BrightSide, Countdown

import rlnn_core
import rlnn_torch
from rlnn_core import Transitions

QUICK = {"learning_rate": 0.02, "batch_size": 32}
each_learner = pytest.mark.parametrize("name", CONFIGS)


@pytest.mark.parametrize("name", ["SAC", "TD3"])
@pytest.mark.one_backend
def test_it_learns_a_continuous_action(rl, name):
    def env():
        return Bandit(Box(-0.8, 0.8, (1,)), Box(9, 11, (1,)), lambda s, a: -abs(a - 10 - s).item())

    settings = {**QUICK, **({"alpha": 0.05} if name == "SAC" else {"exploration_noise": 0.3})}
    agent = make(rl, name, env, settings=settings)
    assert agent.evaluate() < -0.25
    assert agent.learn(500).evaluate() > -0.1


@pytest.mark.parametrize(
    "settings", [{"n_step": 1, "double_dqn": False}, {"n_step": 2, "prioritized": True}], ids=str
)
@pytest.mark.one_backend
def test_dqn_finds_the_true_values(rl, settings):
    class Ending(Countdown):
        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            return observation, reward - action, terminated or truncated, False, info

    settings = {**QUICK, **settings, "gamma": 0.5, "train_every": 1, "final_epsilon": 0.0}

    def env():
        return gym.wrappers.TransformObservation(Ending(), lambda x: int(x[0]), Discrete(4))

    agent = make(rl, "DQN", env, settings={**settings, "buffer_size": 150}).learn(400)
    best = agent.network.q_values(rl.TensorData(np.eye(3, 4))).numpy().max(axis=1)
    assert best == pytest.approx([1 + 2 / 2 + 3 / 4, 2 + 3 / 2, 3], abs=0.05)


@pytest.mark.parametrize("shape", [(8, 8, 1), (3, 8, 8)])
@pytest.mark.one_backend
def test_images_get_convolutions(rl, shape):
    agent = make(rl, "DQN", lambda: BrightSide(shape), settings={"learning_rate": 0.003})
    assert agent.weights()["q.kernel0"].shape == (16, 3, 3, min(shape))
    assert agent.learn(200).evaluate() == 1


@each_learner
@pytest.mark.parametrize("network", ["auto", "mlp"])
def test_every_learner_takes_images(name, network):
    env = partial(Bandit, Box(0, 255, (40, 36, 2), np.uint8), gym.make(ENVS[name]).action_space)
    agent = make(rlnn_torch, name, env, settings={"network": network}).learn(36)
    assert agent.updates > 0
    assert any("kernel2" in weight for weight in agent.weights()) == (network == "auto")


@each_learner
@pytest.mark.parametrize("size", ["small", pytest.param("default", marks=pytest.mark.slow)])
def test_twenty_updates_agree_across_backends(name, size):
    config = CONFIGS[name] if size == "small" else getattr(rlnn_core, f"{name}Config")()
    agents = [
        getattr(import_module(f"rlnn_{backend}"), name)(ENVS[name], config, seed=1)
        for backend in ("torch", "jax", "mlx", "torch")
    ]
    *trained, untrained = agents
    for batch in fixed_batches(name, config, 20):
        for agent in trained:
            agent.update(batch)
    assert gap(trained[0], untrained) > 1e-2
    assert max(gap(trained[0], other) for other in trained[1:]) < 1e-3


CHANGES = {
    "learning_rate": 0.01,
    "schedule": "cosine",
    "gamma": 0.5,
    "activation": "tanh",
    "max_grad_norm": 1e-5,
    "tau": 0.5,
    "alpha": 0.1,
    "auto_entropy": False,
    "target_entropy": 3.0,
    "policy_delay": 3,
    "target_noise": 0.0,
    "noise_clip": 0.01,
    "double_dqn": False,
    "target_update_every": 2,
}
# Each has a test of its own.
OF_THE_LOOP = {
    *("network", "log_steps", "num_envs", "buffer_size", "batch_size", "learning_starts"),
    *("train_every", "gradient_steps", "exploration_noise", "final_epsilon", "exploration_steps"),
    *("hidden", "n_step", "prioritized", "priority_alpha", "priority_beta"),
    *("env_kwargs", "wrappers", "vectorization", "action_mask", "ignore_observations"),
    *("normalize_observations", "convolutions", "layer_norm"),
}


@cache
def experience(name):
    """Made up, so that the rewards are small beside the values and some episodes end."""
    rng, shape = np.random.default_rng(0), (16, 4 if name == "DQN" else 3)
    return [
        Transitions(
            rng.normal(size=shape),
            rng.integers(2, size=16) if name == "DQN" else rng.uniform(-1, 1, (16, 1)),
            rng.normal(size=16) / 10,
            rng.normal(size=shape),
            rng.random(16) < 0.2,
        )
        for _ in range(6)
    ]


@cache
def trained(name, **settings):
    agent = make(rlnn_torch, name, settings={"learning_rate": 0.02, **settings})
    plain = getattr(plain_learners, name)(agent)
    for at, batch in enumerate(experience(name)):
        agent.update(batch, progress=at / 8)
        plain.update(batch, at / 8)
    return agent, plain


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        (name, setting.name)
        for name in ("SAC", "TD3", "DQN")
        for setting in fields(CONFIGS[name])
        if setting.name not in OF_THE_LOOP
    ],
)
def test_each_setting_gives_the_papers_update(name, setting):
    usual, changed = trained(name), trained(name, **{setting: CHANGES[setting]})
    assert max(gap(*usual), gap(*changed)) < 1e-5
    assert gap(usual[1], changed[1]) > 1e-4, "the change must be large enough to see"


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_the_loops_settings_set_its_counts(name):
    settings = {"num_envs": 2, "train_every": 3, "gradient_steps": 4, "learning_starts": 25}
    settings |= {"buffer_size": 20, "batch_size": 7}
    agent = make(rlnn_torch, name, settings=settings).learn(48)
    assert agent.updates == 4 * len([30, 36, 42, 48])
    assert (len(agent._replay), len(agent.sample().rewards)) == (20, 7)
    assert agent.collect().rewards.shape == (2, 3)


@each_learner
def test_hidden_sets_the_layers_of_every_network(name):
    weights = make(rlnn_torch, name, settings={"hidden": (8, 5)}).weights()
    assert {x.shape for key, x in weights.items() if key.endswith("weight1")} == {(5, 8)}
    assert {x.shape[1] for key, x in weights.items() if key.endswith("weight2")} == {5}


def test_td3_explores_with_its_noise():
    agent = make(rlnn_torch, "TD3", settings={"learning_starts": 0, "exploration_noise": 0.25})
    observations = np.zeros((4000, 3))
    noise = (agent.explore(observations) - agent.act(observations)) / 2  # Half of the range.
    assert (noise.mean(), noise.std()) == pytest.approx((0, 0.25), abs=0.01)


@pytest.mark.parametrize(("steps", "epsilon"), [(0, 1.0), (10, 0.8), (40, 0.2), (60, 0.2)])
def test_dqn_explores_less_and_less(steps, epsilon):
    settings = {"learning_starts": 0, "final_epsilon": 0.2, "exploration_steps": 40}
    agent, observations = (
        make(rlnn_torch, "DQN", settings=settings).learn(steps),
        np.ones((4000, 4)),
    )
    strays = agent.explore(observations) != agent.act(observations)
    assert strays.mean() == pytest.approx(epsilon / 2, abs=0.02)


def test_dqn_sums_n_steps():
    agent = make(rlnn_torch, "DQN", Countdown, settings={"n_step": 2, "gamma": 0.5})
    agent.remember(agent.collect(length=30))
    batch = agent.sample()
    windows = zip(batch.observations[:, 0], batch.rewards, batch.discounts, strict=True)
    assert set(windows) == {(0, 1 + 2 / 2, 0.5), (1, 2 + 3 / 2, 0.5), (2, 3, 1)}


@pytest.mark.parametrize(("alpha", "beta"), [(1.0, 0.0), (0.5, 0.6)])
def test_dqn_draws_by_priority_and_weighs_it_back(alpha, beta):
    seen = []

    def noting(values, old_values, targets, mask, weights):
        seen.append(((targets - values).detach().abs().numpy(), weights.numpy()))
        return rlnn_torch.ClippedValueLoss()(values, old_values, targets)

    settings = {"prioritized": True, "priority_alpha": alpha, "priority_beta": beta}
    settings |= {"learning_rate": 0.0, "batch_size": 3000, "n_step": 1}
    agent = make(rlnn_torch, "DQN", Countdown, settings=settings, value_loss=noting)
    agent.remember(agent.collect(length=3))
    for _ in range(2):
        agent.update(progress=0.25)
    errors, weights = seen[1]
    sizes, counts = np.unique(errors.round(4), return_counts=True)
    assert counts == pytest.approx(3000 * sizes**alpha / (sizes**alpha).sum(), abs=2)
    exponent = alpha * (beta + (1 - beta) * 0.25)
    assert (len(sizes), weights) == (3, pytest.approx((errors.min() / errors) ** exponent, 1e-4))


def halved(target):
    return lambda *arrays, gamma, **options: target(*arrays, gamma=gamma / 2, **options)


@pytest.mark.parametrize(
    ("name", "part", "same_as"),
    [
        ("SAC", {"target": halved(rlnn_core.twin_q_target)}, {"gamma": 0.495}),
        ("TD3", {"target": halved(rlnn_core.twin_q_target)}, {"gamma": 0.495}),
        ("DQN", {"target": halved(rlnn_core.q_learning_target)}, {"gamma": 0.495}),
        ("SAC", {"tuner": rlnn_torch.EntropyTuner(1e-3, initial_alpha=0.5)}, {"alpha": 0.5}),
        ("DQN", {"value_loss": rlnn_torch.ClippedValueLoss(scale=1.0)}, {}),
    ],
)
def test_a_swapped_part_does_what_the_setting_does(name, part, same_as):
    base = {"n_step": 1, "prioritized": True} if name == "DQN" else {}
    swapped = make(rlnn_torch, name, settings=base, **part).learn(64)
    assert gap(swapped, make(rlnn_torch, name, settings={**base, **same_as}).learn(64)) < 1e-6


@pytest.mark.parametrize(
    ("name", "part", "trains"),
    [
        *((name, "actor_loss", ["actor"]) for name in ("SAC", "TD3")),
        *((name, "value_loss", ["q1", "q2"]) for name in ("SAC", "TD3")),
        ("DQN", "value_loss", ["q"]),
    ],
)
def test_a_swapped_loss_alone_trains_its_networks(name, part, trains):
    flat = {
        "actor_loss": lambda x, *_, **__: 0 * x.sum(),
        "value_loss": lambda x, *_: rlnn_core.Loss(0 * x.sum(), {}),
    }
    agent = make(rlnn_torch, name, **{part: flat[part]})
    before, after = agent.weights(), agent.learn(40).weights()
    moved = {k.partition(".")[0] for k, x in after.items() if (x != before[k]).any()}
    online = {"q"} if name == "DQN" else {"actor", "q1", "q2"}
    assert online - moved == set(trains)


@each_learner
def test_the_users_own_loop_trains_as_learn_does(name):
    settings = {"num_envs": 1, "schedule": "constant", "normalize_observations": True}
    space = gym.make(ENVS[name]).action_space
    env = type("Steady", (Countdown,), {"action_space": space})
    agent, own = make(rlnn_torch, name, env, settings=settings), env()
    observation, _ = own.reset()
    for _ in range(64):
        observation, reward, terminated, truncated, _ = own.step(agent.explore(observation))
        metrics = agent.observe(reward, observation, terminated=terminated, truncated=truncated)
        if terminated or truncated:
            observation, _ = own.reset()
    assert (agent.steps, "learning_rate" in metrics) == (64, True)
    assert gap(agent, make(rlnn_torch, name, env, settings=settings).learn(64)) == 0


def test_a_callback_sees_records_and_can_stop():
    seen = []

    def watch(agent, record):
        seen.append(record["steps"])
        if "loss" in record:
            agent.stop()

    agent = make(rlnn_torch, "DQN", settings={"log_steps": 20}).learn(1000, callbacks=[watch])
    assert seen == [20, 40]
    assert agent.learn(48).steps == 48


@each_learner
@pytest.mark.slow
def test_python_memory_is_flat_once_the_buffer_is_full(name):
    settings = {"epochs": 1} if name == "PPO" else {"buffer_size": 50, "train_every": 16}
    agent = make(rlnn_torch, name, settings=settings).learn(200)
    tracemalloc.start()
    try:
        held = []
        for steps in (400, 1400):
            agent.learn(steps)
            gc.collect()
            ours = tracemalloc.take_snapshot().filter_traces([tracemalloc.Filter(True, "*/rlnn_*")])
            held.append(sum(trace.size for trace in ours.traces))
    finally:
        tracemalloc.stop()
    assert 0 < held[1] < held[0] + 4_000


@pytest.mark.parametrize(
    ("name", "space", "words"),
    [
        ("SAC", Discrete(2), "sac needs a Box of bounded actions"),
        ("TD3", Box(-np.inf, np.inf, (1,)), "td3 needs a Box of bounded actions"),
        ("DQN", Box(-1, 1, (1,)), "dqn needs a Discrete"),
        ("DQN", MultiDiscrete([2, 2]), "dqn needs a Discrete .* use ppo"),
    ],
)
def test_an_unsupported_space_is_refused(name, space, words):
    with pytest.raises(rlnn_core.EnvError, match=words):
        make(rlnn_torch, name, lambda: Bandit(Discrete(2), space))


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
@pytest.mark.one_backend
def test_divergence_names_its_step_and_is_never_saved(rl, name, tmp_path):
    space = gym.make(ENVS[name]).action_space
    env = partial(Bandit, Discrete(2), space, lambda s, a: 1e38)
    agent = make(rl, name, env, settings={"max_grad_norm": None})
    agent.save(tmp_path)
    with pytest.raises(rl.DivergedError, match="diverged at step 32"):
        agent.learn(64)
    with pytest.raises(rl.DivergedError, match="nothing was saved"):
        agent.save(tmp_path)
    agent.load(tmp_path)
    assert agent.steps == 0


GOOD = Transitions(np.zeros((2, 4)), [0, 1], np.ones(2), np.zeros((2, 4)), [0, 1])


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"actions": [0, 2]}, "actions holds 2"),
        ({"rewards": [0, np.nan]}, "rewards holds nan"),
        ({"rewards": np.ones((2, 1))}, "rewards must be a non-empty"),
        ({"terminated": [0, 0.5]}, "0 or 1"),
        ({"observations": np.zeros((2, 3))}, r"observations has shape \(2, 3\)"),
    ],
)
def test_a_bad_batch_changes_nothing(change, words):
    agent = make(rlnn_torch, "DQN")
    with pytest.raises(ValueError, match=words):
        agent.update(GOOD._replace(**change))
    assert (agent.updates, gap(agent, make(rlnn_torch, "DQN"))) == (0, 0)
    assert agent.update(GOOD)["loss"] == pytest.approx(1)


@pytest.mark.parametrize(
    ("name", "part", "words"),
    [
        ("DQN", {"q": torch.nn.Linear(4, 3)}, "q is for 3 actions, but the environment has 2"),
        ("DQN", {"q": torch.nn.Linear(5, 2)}, r"q failed on inputs of shape \(3, 4\)"),
        ("DQN", {"q": lambda x: x}, "q must be a torch.nn.Module"),
        ("PPO", {"critic": torch.nn.Linear(4, 2)}, r"critic must return \(3,\) or \(3, 1\)"),
        ("SAC", {"actor": torch.nn.Linear(3, 1)}, r"must return \(mean, log_std\)"),
        ("SAC", {"critics": torch.nn.Linear(4, 1)}, "a pair of modules"),
        ("TD3", {"critics": [rlnn_torch.mlp(4, 1), rlnn_torch.mlp(4, 1)]}, "the same weights"),
    ],
)
def test_a_module_that_does_not_fit_is_refused_at_once(name, part, words):
    with pytest.raises(rlnn_core.RlnnError, match=words):
        make(rlnn_torch, name, **part)


def test_steps_out_of_order_are_explained():
    agent = make(rlnn_torch, "DQN")
    with pytest.raises(ValueError, match="replay buffer is empty"):
        agent.update()
    with pytest.raises(ValueError, match="call that first"):
        agent.observe(0, np.zeros(4), terminated=False, truncated=False)
    agent.explore(np.zeros((2, 4)))
    with pytest.raises(ValueError, match=r"rewards has shape \(\)"):
        agent.observe(0, np.zeros((2, 4)), terminated=[0, 0], truncated=[0, 0])


def test_an_actor_may_not_share_weights_with_a_critic(rl):
    shared = rl.mlp(4, 1)
    with pytest.raises(ValueError, match="shares trained weights"):
        rl.DeterministicPolicy(shared).actor_step(
            None, rl.ContinuousQFunction(shared, rl.mlp(4, 1, seed=1))
        )


def test_an_n_step_target_is_given_the_true_q_values():
    def constant(rewards, next_q_values, *, gamma, **_):
        return rewards + gamma * torch.ones_like(next_q_values[:, 0])

    batch = GOOD._replace(discounts=np.full(2, 0.5))
    loss = make(rlnn_torch, "DQN", settings={"gamma": 0.5}, target=constant).update(batch)["loss"]
    assert loss == pytest.approx((1 + 0.5 * 0.5) ** 2)


def test_experience_in_the_environments_own_units_is_refused():
    zeros = np.zeros((1, 3))
    with pytest.raises(ValueError, match="before it is stretched"):
        make(rlnn_torch, "SAC").update(Transitions(zeros, [[2.0]], [0], zeros, [0]))
    agent = make(rlnn_torch, "DQN", BrightSide)
    rollout = agent.collect()
    with pytest.raises(ValueError, match="divide bytes by 255"):
        agent.remember(rollout._replace(observations=rollout.observations * 255))


def test_an_action_mask_is_no_divergence(tmp_path):
    class Masked(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + self.mask

    actor = Masked(4, 2)
    actor.register_buffer("mask", torch.tensor([0, -np.inf]))
    make(rlnn_torch, "PPO", actor=actor).learn(32).save(tmp_path)
    with pytest.raises(ValueError, match="made with your own actor; pass actor="):
        rlnn_torch.PPO.from_checkpoint(tmp_path)
    assert rlnn_torch.PPO.from_checkpoint(tmp_path, actor=actor).act(np.ones(4)) == 0
