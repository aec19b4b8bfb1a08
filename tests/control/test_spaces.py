"""Composite observations, images, actions of several parts, and the networks made for them."""

import json
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from folders import ROOT
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from small_learners import CONFIGS, ENVS, gap, make
from toy_envs import Bandit, BrightSide

import rlnn_torch
from rlnn_core import ConfigError, EnvError
from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.observations import ObservationEncoder

each_learner = pytest.mark.parametrize("name", CONFIGS)
NESTED = Dict(
    body=Tuple([Box(-1, 1, (2,)), Discrete(3, start=1)]),
    parts=MultiDiscrete([2, 3]),
    switches=MultiBinary(2),
    view=Box(0, 255, (16, 16), np.uint8),
    words=Text(5),
)
WORDLESS = {"ignore_observations": ("words",)}


def bandit(name, space):
    return partial(Bandit, space, gym.make(ENVS[name]).action_space)


def test_fields_lie_side_by_side():
    encode = ObservationEncoder(NESTED, ignore=["words", "view"])
    batch = {"body": ([[0.5, -1]], [3]), "parts": [[1, 0]], "switches": [[0, 1]]}
    assert encode(batch).tolist() == [[0.5, -1, *(0, 0, 1), *(0, 1), *(1, 0, 0), 0, 1]]


@each_learner
def test_every_learner_trains_on_a_nested_observation_and_resumes(name, tmp_path):
    settings = {**WORDLESS, "normalize_observations": True, "layer_norm": True}
    agent = make(rlnn_torch, name, bandit(name, NESTED), settings=settings)
    before, after = agent.weights(), agent.learn(40).weights()
    online = [key for key in after if "target" not in key and "kernel" in key]
    assert online
    assert all((before[key] != after[key]).any() for key in online)
    agent.save(tmp_path)
    again = getattr(rlnn_torch, name).from_checkpoint(tmp_path, bandit(name, NESTED))
    seen = [NESTED.sample() for _ in range(3)]
    assert np.array_equal([again.act(x) for x in seen], [agent.act(x) for x in seen])
    if name != "PPO":
        assert all(map(np.array_equal, agent.sample()[:5], again.sample()[:5]))


@pytest.mark.parametrize("name", ["PPO", "DQN"])
def test_it_learns_from_the_one_field_that_matters(name):
    space = Dict(noise=Box(-1, 1, (2,)), inner=Tuple([Discrete(2), Discrete(2)]))
    env = partial(
        Bandit, space, Discrete(2), lambda seen, action: float(action == seen["inner"][1])
    )
    agent = make(rlnn_torch, name, env, settings={"learning_rate": 0.02})
    assert agent.learn(320).evaluate() == 1


def test_your_own_module_is_given_the_fields_as_they_are_nested():
    class Reader(torch.nn.Linear):
        def forward(self, fields):
            shapes.append((fields["view"].shape[1:], fields["body"][1].shape[1:], *fields))
            return super().forward(fields["body"][0])

    shapes = []
    make(rlnn_torch, "DQN", bandit("DQN", NESTED), settings=WORDLESS, q=Reader(2, 2)).learn(40)
    assert set(shapes) == {((16, 16), (3,), "body", "parts", "switches", "view")}


@pytest.mark.parametrize(
    ("space", "best"),
    [(MultiDiscrete([3, 2, 4], start=[1, 0, -2]), [3, 0, -1]), (MultiBinary([2, 2]), np.eye(2))],
)
def test_ppo_learns_each_part_of_an_action(space, best):
    env = partial(Bandit, Discrete(1), space, lambda _, action: np.mean(action == best))
    agent = make(rlnn_torch, "PPO", env, settings={"learning_rate": 0.03}).learn(256)
    assert np.array_equal(agent.act(0), best)


@pytest.mark.parametrize(
    ("shape", "channels"), [((8, 8), 1), ((2, 8, 8, 3), 6), ((2, 3, 8, 8), 6), ((4, 8, 8), 4)]
)
def test_grey_and_stacked_images_get_convolutions(shape, channels):
    settings = {"convolutions": ((5, 3, 1),)}
    agent = make(rlnn_torch, "DQN", partial(BrightSide, shape), settings=settings).learn(36)
    kernels = {x.shape for key, x in agent.weights().items() if "kernel" in key and x.ndim > 1}
    assert kernels == {(5, 3, 3, channels)}


def test_a_table_that_may_be_an_image_is_not_flattened_in_silence(caplog):
    make(rlnn_torch, "DQN", bandit("DQN", Box(-5, 5, (20, 20))))
    assert "is flattened" in caplog.text
    agent = make(
        rlnn_torch, "DQN", bandit("DQN", Box(-5, 5, (20, 20))), settings={"network": "cnn"}
    )
    assert any("kernel" in key for key in agent.weights())


def test_a_shared_trunk_is_trained_by_the_critic_too():
    def no_policy_loss(log_probs, *_):
        return rlnn_torch.Loss(0 * log_probs.sum(), {})

    agent = make(rlnn_torch, "PPO", settings={"shared_trunk": True}, policy_loss=no_policy_loss)
    before, after = agent.weights(), agent.learn(32).weights()
    moved = {key.partition(".")[0] for key in after if (before[key] != after[key]).any()}
    assert moved == {"trunk", "critic"}


def test_layer_norm_is_torchs():
    ours, x = rlnn_torch.mlp(3, 2, hidden=(5,), layer_norm=True), torch.randn(4, 3)
    with torch.no_grad():
        for weight in ours.parameters():
            weight += torch.randn_like(weight)
    w = dict(ours.named_parameters())
    scale, shift = (x for key, x in w.items() if "norm" in key)
    hidden = torch.nn.functional.layer_norm(x @ w["weight0"].T + w["bias0"], (5,), scale, shift)
    torch.testing.assert_close(ours(x), hidden.tanh() @ w["weight1"].T + w["bias1"])


@pytest.mark.parametrize("name", ["SAC", "TD3", "DQN"])
def test_a_replayed_batch_is_normalised_by_the_latest_statistics(name):
    settings = {"normalize_observations": True, "batch_size": 2000, "learning_starts": 1000}
    agent = make(rlnn_torch, name, bandit(name, Box(500, 510, (1,))), settings=settings)
    agent.remember(agent.collect(length=300))
    seen = agent.sample().observations
    assert (seen.mean(), seen.std()) == pytest.approx((0, 1), abs=0.08)
    assert (
        gap(agent, make(rlnn_torch, name, bandit(name, Box(0, 1, (1,))), settings=settings)) > 500
    )


@pytest.mark.parametrize(
    ("observations", "actions", "settings", "error", "words"),
    [
        (NESTED, Discrete(2), {}, EnvError, "'words' is a Text.* ignore_observations=words"),
        (Text(3), Discrete(2), {}, EnvError, "is a Text.* name it in wrappers="),
        (Discrete(2), Tuple([Discrete(2)]), {}, EnvError, "ActionWrapper"),
        (NESTED, Discrete(2), {"ignore_observations": ("word",)}, ConfigError, "mean 'words'"),
        (Dict(words=Text(3)), Discrete(2), WORDLESS, EnvError, "no field .* is left"),
        (Discrete(2), Discrete(2), {"convolutions": ((4, 3, 1),)}, EnvError, "needs images"),
        (Discrete(2), Box(0, 1), {"action_mask": True}, ConfigError, "needs discrete actions"),
        (Discrete(2), Discrete(2), {"memory_size": 8}, ConfigError, "needs network=gru"),
        (Discrete(2), Discrete(2), {"initial_log_std": -1}, ConfigError, "needs a Box"),
    ],
)
def test_what_does_not_fit_is_refused_with_advice(observations, actions, settings, error, words):
    with pytest.raises(error, match=words):
        make(rlnn_torch, "PPO", partial(Bandit, observations, actions), settings=settings)


def test_initial_log_std_sets_the_first_spread():
    agent = make(rlnn_torch, "PPO", "Pendulum-v1", settings={"initial_log_std": -2.0})
    assert agent.collect(length=400).actions.std() == pytest.approx(np.exp(-2), rel=0.1)


@pytest.mark.parametrize(
    ("name", "shape"), [("grey", (8, 8)), ("colour", (16, 16, 3)), ("stacked", (2, 8, 8, 3))]
)
def test_a_released_checkpoint_keeps_its_networks_and_its_images(name, shape, tmp_path):
    stored, env = ROOT / "tests/released/0.1.0-images" / name, partial(BrightSide, shape)
    expected = json.loads((stored / "next_update.json").read_text())
    rlnn_torch.DQN.from_checkpoint(stored, env).save(tmp_path)
    for path in (stored, tmp_path):
        agent = rlnn_torch.DQN.from_checkpoint(path, env)
        batch = agent.sample()
        sums = {x: getattr(batch, x).sum(dtype=float) for x in expected.keys() - {"loss"}}
        assert {**sums, "loss": agent.update(batch)["loss"]} == pytest.approx(expected, rel=1e-5)
        assert any("kernel" in key for key in agent.learn(30).weights()) == (name == "colour")


def test_whole_actions_are_rounded_as_numpy_rounds():
    actions = np.arange(-16, 17)[:, None] / 16
    assert np.array_equal(ActionDecoder(Box(-4, 4, (1,), int))(actions), np.round(4 * actions))
