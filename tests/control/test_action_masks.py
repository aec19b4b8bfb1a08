from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.spaces import Discrete, MultiDiscrete
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from small_learners import make
from toy_envs import Bandit, Forbidding

import rlnn_torch
from rlnn_core import EnvError, Transitions

MASKED = {"action_mask": True}
each_learner = pytest.mark.parametrize("name", ["PPO", "DQN"])


@each_learner
@pytest.mark.parametrize("source", ["info", "observation", "method"])
@pytest.mark.parametrize("mode", [None, *AutoresetMode])
def test_no_illegal_action_is_ever_taken(name, source, mode):
    """The environment asserts it. Its mask is empty once an episode is over."""
    one = partial(Forbidding, source)
    env = one if mode is None else SyncVectorEnv([one] * 2, autoreset_mode=mode)
    agent = make(rlnn_torch, name, env, settings=MASKED).learn(40)
    assert agent.updates
    assert 0 < agent.evaluate(episodes=3, sample=True) <= 15


@each_learner
def test_it_learns_the_best_legal_action(name):
    agent = make(
        rlnn_torch, name, Forbidding, settings={**MASKED, "learning_rate": 0.02, "gamma": 0}
    )
    masks = [[1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 1, 1], [1, 0, 0, 0]]
    assert agent.learn(400).act(np.ones((4, 1)), action_mask=masks).tolist() == [1, 2, 3, 0]


@pytest.mark.parametrize("double", [False, True])
def test_dqn_bootstraps_from_legal_actions_only(double):
    q = torch.nn.Linear(1, 4)
    q.load_state_dict({"weight": torch.zeros(4, 1), "bias": torch.tensor([0.0, 2, 4, 50])})
    settings = {**MASKED, "gamma": 0.5, "n_step": 1, "double_dqn": double}
    agent = make(rlnn_torch, "DQN", Forbidding, settings=settings, q=q)
    batch = Transitions([[0, 1, 1, 1, 1]], [0], [1.0], [[0, 1, 0, 1, 0]], [0])
    assert agent.update(batch)["loss"] == pytest.approx((1 + 0.5 * 4) ** 2)


def test_ppos_entropy_is_over_the_legal_actions():
    agent = make(rlnn_torch, "PPO", Forbidding, settings={**MASKED, "learning_rate": 0.0})
    assert agent.step()["entropy"] == pytest.approx(np.log(2), abs=1e-3)


@pytest.mark.parametrize(
    "mask", [np.array([0, 1, 1, 0, 1]), (np.array([0, 1]), np.array([1, 0, 1]))]
)
def test_a_mask_may_cover_several_parts(mask):
    class Parted(Bandit):
        def action_masks(self):
            return mask

    env = partial(Parted, Discrete(1), MultiDiscrete([2, 3]))
    actions = make(rlnn_torch, "PPO", env, settings=MASKED).collect().actions.reshape(-1, 2)
    assert set(map(tuple, actions.tolist())) == {(1, 0), (1, 2)}


@each_learner
def test_the_users_own_loop_obeys_a_mask(name):
    agent, env = make(rlnn_torch, name, Forbidding, settings=MASKED), Forbidding()
    seen, info = env.reset(seed=0)
    for _ in range(40):
        seen, reward, over, _, info = env.step(agent.explore(seen, action_mask=info["action_mask"]))
        mask = info["action_mask"]
        agent.observe(reward, seen, terminated=over, truncated=False, next_action_mask=mask)
        if over:
            seen, info = env.reset()
    assert agent.updates


@each_learner
def test_a_mask_with_no_legal_action_is_refused(name):
    agent = make(rlnn_torch, name, partial(Forbidding, stuck_at=2), settings=MASKED)
    with pytest.raises(EnvError, match="copy 0 of the environment leaves no legal action"):
        agent.learn(40)
    with pytest.raises(ValueError, match=r"action_mask.*no legal action"):
        agent.act(np.ones(1), action_mask=[0, 0, 0, 0])
    with pytest.raises(ValueError, match="action_mask"):
        agent.act(np.ones(1))


def test_a_mask_that_is_missing_or_unused_is_reported(caplog):
    with pytest.raises(EnvError, match="the environment gave no mask"):
        make(rlnn_torch, "PPO", settings=MASKED).learn(32)
    with pytest.raises(ValueError, match="action_mask"):
        make(rlnn_torch, "PPO").act(np.ones(4), action_mask=[1, 0])
    make(rlnn_torch, "PPO", "Taxi-v4").collect(length=1)
    assert "set action_mask=true" in caplog.text
