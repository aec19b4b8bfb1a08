from functools import partial
from importlib import import_module

import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from small_learners import gap, make
from toy_envs import Bandit, Forbidding, Recall

import rlnn_torch
from rlnn_core.nn.recurrent import GRU, LSTM

SMALL = {"memory_size": 8, "sequence_length": 6}


class Elman(torch.nn.RNNCell):
    def forward(self, inputs, state):
        return (state := super().forward(inputs, state)), state


@pytest.mark.parametrize(("ours", "theirs"), [(GRU, torch.nn.GRUCell), (LSTM, torch.nn.LSTMCell)])
def test_the_cells_are_torchs(ours, theirs):
    cell, inputs, state = theirs(5, 5), torch.randn(3, 5), torch.randn(3, ours(5).state_size)
    weights = {
        f"{source}_{kind}": getattr(cell, f"{kind}_{letters}")
        for source, letters in [("input", "ih"), ("state", "hh")]
        for kind in ("weight", "bias")
    }
    wanted = cell(inputs, state) if ours is GRU else torch.cat(cell(inputs, state.chunk(2, 1)), 1)
    outputs, after = ours(5)(rlnn_torch.ENGINE, weights, inputs, state)
    torch.testing.assert_close((outputs, after), (wanted[:, :5], wanted))


@pytest.mark.parametrize(
    "network", ["gru", *(pytest.param(x, marks=pytest.mark.slow) for x in ("lstm", "own"))]
)
def test_memory_solves_what_an_mlp_cannot(network):
    torch.manual_seed(0)
    settings = {"learning_rate": 0.02, "num_envs": 16, "rollout_steps": 12, "minibatch_size": 192}
    own = {"cell": Elman(8, 8)} if network == "own" else {}
    chosen = {**settings, **SMALL, "network": "auto" if own else network}
    agent = make(rlnn_torch, "PPO", Recall, settings=chosen, **own).learn(2000)
    assert agent.evaluate() == 1
    assert make(rlnn_torch, "PPO", Recall, settings=settings).learn(2000).evaluate() < 0.75
    for cue in (0, 1):
        state = None
        for observation in (cue, 2, 2):
            action, state = agent.act_with_state(observation, state)
        assert action == cue


@pytest.mark.parametrize("mode", AutoresetMode)
@pytest.mark.parametrize("length", [1, 5, 40])
def test_training_replays_the_states_that_acted(mode, length):
    """Sequences start in mid-episode, span episodes' ends, and the last is short."""
    settings = {
        "network": "lstm",
        "memory_size": 8,
        "sequence_length": length,
        "learning_rate": 0.0,
    }
    seen = []

    def noting(log_probs, old_log_probs, advantages, mask):
        seen.append((log_probs - old_log_probs)[mask].detach())
        return rlnn_torch.Loss(0 * log_probs.sum(), {})

    envs = SyncVectorEnv([Recall] * 2, autoreset_mode=mode)
    agent = make(rlnn_torch, "PPO", envs, settings={**settings, "epochs": 1}, policy_loss=noting)
    agent.set_weights({k: x * 100 if "actor" in k else x for k, x in agent.weights().items()})
    agent.collect()
    agent.update(rollout := agent.collect())
    assert len(torch.cat(seen)) == (32 if rollout.mask is None else rollout.mask.sum())
    assert torch.cat(seen).abs().max() < 1e-5
    starts, blank = rollout.observations[..., 2] == 0, ~rollout.observations[..., 3:].any(axis=-1)
    real = True if rollout.mask is None else rollout.mask
    assert np.array_equal(starts & real, blank & real)


@pytest.mark.parametrize(("length", "reaches"), [(1, False), (3, True)])
def test_the_gradient_reaches_back_through_a_sequence(length, reaches):
    """Only an episode's last step has a loss here, and only its first shows the cue."""

    def at_the_end(trajectory):
        return rlnn_torch.Estimate(trajectory.terminated.float(), trajectory.values)

    settings = {**SMALL, "network": "gru", "sequence_length": length, "rollout_steps": 6}
    settings |= {"whiten_advantages": False, "value_coef": 0.0}
    agent = make(rlnn_torch, "PPO", Recall, settings=settings, estimator=at_the_end)
    before, after = (x["trunk.weight0"] for x in (agent.weights(), agent.learn(12).weights()))
    assert (before != after)[:, :2].any() == reaches


def test_act_needs_the_state_and_a_cell_must_fit():
    agent = make(rlnn_torch, "PPO", Recall, settings={**SMALL, "network": "gru"})
    with pytest.raises(ValueError, match="act_with_state"):
        agent.act(0)
    with pytest.raises(ValueError, match="state has shape"):
        agent.act_with_state(0, np.zeros(3))
    with pytest.raises(ValueError, match=r"cell must return \(outputs, state\)"):
        make(rlnn_torch, "PPO", Recall, settings=SMALL, cell=torch.nn.GRUCell(8, 8))


FIELDS = Dict(view=Box(0, 255, (8, 8), np.uint8), place=Discrete(3))
BY_FIELD = partial(Bandit, FIELDS, pay=lambda seen, action: float(np.sum(action) * seen["place"]))
MASKED = {"action_mask": True}
SETUPS = {
    "gru, masked, dict": (
        "PPO",
        partial(Forbidding, "observation"),
        {**SMALL, **MASKED, "network": "gru"},
    ),
    "lstm": ("PPO", "Pendulum-v1", {**SMALL, "network": "lstm", "layer_norm": True}),
    "masked dqn": ("DQN", Forbidding, {**MASKED, "normalize_observations": True}),
    "parts": ("PPO", partial(BY_FIELD, MultiDiscrete([2, 3])), {"shared_trunk": True}),
    "dict sac": ("SAC", partial(BY_FIELD, Box(-1, 1, (2,))), {"train_every": 4}),
}


@pytest.mark.parametrize(
    "setup", [pytest.param(x, marks=[pytest.mark.slow] * bool(at)) for at, x in enumerate(SETUPS)]
)
def test_the_backends_agree_and_each_resumes_anothers(setup, tmp_path):
    name, env, settings = SETUPS[setup]
    backends = [import_module(f"rlnn_{x}") for x in ("torch", "jax", "mlx")]
    agents = [make(rl, name, env, settings=settings).learn(64) for rl in backends]
    assert gap(agents[0], make(rlnn_torch, name, env, settings=settings)) > 5e-3
    assert max(gap(agents[0], other) for other in agents[1:]) < 2e-4
    for at, agent in enumerate(agents):
        agent.save(tmp_path / str(at))
    for at, agent in enumerate(agents):
        agent.load(tmp_path / str(at - 1 if at else 2))
        agent.learn(96)
    assert max(gap(agents[0], other) for other in agents[1:]) < 4e-4
