"""An exported policy gives the actions of `act`."""

from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.vector.utils import batch_space
from small_learners import make
from toy_envs import Bandit, Forbidding

import rlnn_torch
from rlnn_core.cli.main import main

NORMAL = {"normalize_observations": True}
FIELDS = Dict(
    rest=Tuple([Discrete(3, start=1), Box(5, 9)]), view=Box(0, 255, (2, 8, 8, 3), np.uint8)
)
SETUPS = {
    "clipped": (
        "PPO",
        partial(Bandit, Box(90, 99, (3,)), Box(np.array([1, -9]), np.array([2, 9]))),
        NORMAL,
    ),
    "whole numbers": ("PPO", partial(Bandit, Box(0, 1, (2,)), Box(0, 40, (2, 2), int)), {}),
    "sac": ("SAC", "Pendulum-v1", {**NORMAL, "layer_norm": True}),
    "td3": ("TD3", "Pendulum-v1", NORMAL),
    "pixels": (
        "DQN",
        partial(Bandit, Box(0, 255, (40, 40), np.uint8), Discrete(9, start=4)),
        NORMAL,
    ),
    "masked dqn": ("DQN", Forbidding, {"action_mask": True, **NORMAL}),
    "masked lstm": ("PPO", Forbidding, {"action_mask": True, "network": "lstm", **NORMAL}),
    "fields": ("PPO", partial(Bandit, FIELDS, MultiDiscrete([2, 5])), {"network": "gru"}),
    "switches": (
        "PPO",
        partial(Bandit, MultiDiscrete([3, 4]), MultiBinary(6)),
        {"shared_trunk": True},
    ),
}


def run(path, inputs):
    if path.suffix == ".pt2":
        outputs = torch.export.load(path).module()(*map(torch.asarray, inputs.values()))
        return [x.detach().numpy() for x in (outputs if isinstance(outputs, tuple) else [outputs])]
    import onnxruntime

    return onnxruntime.InferenceSession(path).run(None, inputs)


def named(observations, name="observation"):
    if isinstance(observations, np.ndarray):
        return {name: observations}
    keyed = observations.items() if isinstance(observations, dict) else enumerate(observations)
    return {k: x for key, part in keyed for k, x in named(part, f"{name}.{key}").items()}


@pytest.mark.parametrize(
    ("setup", "kind"),
    [
        pytest.param(setup, kind, marks=[pytest.mark.slow] * ((setup, kind) != ("clipped", "pt2")))
        for setup in SETUPS
        for kind in ("pt2", "onnx")
    ],
)
def test_it_gives_the_actions_of_act(setup, kind, tmp_path):
    name, env, settings = SETUPS[setup]
    agent, rng = make(rlnn_torch, name, env, settings=settings).learn(40), np.random.default_rng(0)
    weights = agent.weights()
    spread = {
        k: x + rng.normal(0, 0.3, x.shape).astype("f") for k, x in weights.items() if "weight" in k
    }
    agent.set_weights(weights | spread)
    agent.export(path := tmp_path / f"policy.{kind}")
    for rows in (1, 50):
        space = batch_space(agent._collector.encode.space, rows)
        space.seed(0)
        inputs, mask, state = named(seen := space.sample()), None, None
        if settings.get("action_mask"):
            inputs["action_mask"] = mask = rng.permuted(np.tile([True, False], (rows, 2)), axis=1)
        if memory := agent._collector.layout.memory:
            inputs["state"] = state = rng.normal(size=(rows, memory)).astype("f")
        wanted = [x for x in agent.act_with_state(seen, state, action_mask=mask) if x is not None]
        for theirs, ours in zip(run(path, inputs), wanted, strict=True):
            np.testing.assert_allclose(theirs, ours, rtol=1e-4, atol=1e-5)
    assert len(np.unique(wanted[0], axis=0)) > 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jax", "mlx"])
def test_the_command_exports_any_backends_run(backend, tmp_path):
    words = ["--env", "Pendulum-v1", "--steps", "512", "normalize_observations=true"]
    main(["train", "ppo", *words, "eval_episodes=0", "--backend", backend, "--out", str(tmp_path)])
    assert main(["export", str(tmp_path)]) == 0
    agent = __import__(f"rlnn_{backend}").PPO.from_checkpoint(tmp_path / "checkpoint-512")
    seen = np.random.default_rng(0).normal(size=(9, 3)).astype("f")
    (actions,) = run(tmp_path / "policy.onnx", {"observation": seen})
    np.testing.assert_allclose(actions, agent.act(seen), atol=1e-5)


def test_what_cannot_be_exported_says_how(rl, tmp_path):
    words = r"\.onnx or a \.pt2" if rl is rlnn_torch else "rlnn export"
    with pytest.raises(rl.RlnnError, match=words):
        make(rl, "DQN").export(tmp_path / "policy.zip")


@pytest.mark.slow
def test_a_wide_policy_takes_any_batch(tmp_path):
    agent = make(rlnn_torch, "SAC", "Pendulum-v1", settings={"hidden": (400, 300)})
    agent.export(path := tmp_path / "policy.pt2")
    observations = np.random.default_rng(0).uniform(-1, 1, (300, 3)).astype("f")
    (actions,) = run(path, {"observation": observations})
    np.testing.assert_allclose(actions, agent.act(observations), atol=1e-5)
