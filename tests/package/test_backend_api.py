"""A fourth engine gets the whole API, and trains on the default runtime."""

import pickle
import sys
from importlib import import_module

import numpy as np
import pytest
import small_learners
from folders import ROOT

import rlnn_core
import rlnn_torch
from rlnn_core import bound_learners, learner_api
from rlnn_core.engine import registry

NAMES = list(small_learners.CONFIGS)


@pytest.fixture
def mine(monkeypatch):
    """Its arrays are NumPy's, so it must not stay registered."""
    monkeypatch.setattr(registry, "_engines", list(registry._engines))
    monkeypatch.syspath_prepend(ROOT / "examples/autograd_backend")
    module = import_module("rlnn_autograd")
    rlnn_core.register_backend(module.ENGINE)
    return module


def test_it_has_every_name_of_a_built_in_backend(mine):
    assert mine.__all__ == rlnn_torch.__all__
    assert {*bound_learners.__all__, *learner_api.__all__} < set(mine.__all__) <= set(dir(mine))
    assert (mine.GAE.engine, mine.PPO.engine) == (mine.ENGINE, mine.ENGINE)
    assert pickle.loads(pickle.dumps(mine.GAE(0.5))) == mine.GAE(0.5) != rlnn_torch.GAE(0.5)
    assert rlnn_core.backend_api(mine.ENGINE) is mine
    with pytest.raises(AttributeError, match="rlnn_autograd' has no attribute 'PPPO'"):
        mine.PPPO  # noqa: B018


def test_six_members_give_the_maths_and_a_clear_refusal_to_train(monkeypatch):
    class Plain:
        name, xp = "plain", np
        from_numpy = to_numpy = stop_gradient = staticmethod(np.array)

        def owns(self, value):
            return isinstance(value, np.ndarray | np.generic)

    monkeypatch.setattr(registry, "_engines", list(registry._engines))
    rl = rlnn_core.backend_api(engine := Plain())
    assert rlnn_core.backend_api(engine) is rl
    assert sys.modules.pop(rl.__name__) is rl
    assert rl.ClippedValueLoss()(*np.array([[0.0], [0.0], [2.0]])).value == 2
    with pytest.raises(rlnn_core.BackendError, match="plain backend cannot train"):
        rl.PPO("CartPole-v1")
    with pytest.raises(rlnn_core.ArgumentValueError, match="module='absent'"):
        rlnn_core.backend_api(Plain(), module="absent")


def test_an_xp_that_loses_a_gradient_cannot_train_and_is_told_why(mine):
    class Lossy(mine.Namespace):
        def mean(self, x):
            return np.mean(mine.getval(x))

    engine = type("Engine", (mine.AutogradEngine,), {"name": "lossy", "xp": Lossy()})()
    with pytest.raises(rlnn_core.BackendError, match=r"no gradient flows through its xp\.mean$"):
        rlnn_core.backend_api(engine).SAC("Pendulum-v1")


@pytest.mark.parametrize("name", NAMES)
def test_the_default_runtime_learns_as_torch_does_and_torch_goes_on(mine, name, tmp_path):
    ours, theirs = (small_learners.make(rl, name, seed=3) for rl in (mine, rlnn_torch))
    untrained = small_learners.make(mine, name, seed=3)
    ours.learn(64), theirs.learn(64)
    assert small_learners.gap(ours, theirs) < 2e-5 < 1e-3 < small_learners.gap(ours, untrained)

    ours.save(tmp_path)
    copies = [small_learners.make(rl, name, seed=4) for rl in (mine, rlnn_torch)]
    for copy in copies:
        copy.load(tmp_path)
        assert small_learners.gap(copy, ours) == 0
        copy.learn(128)
    assert small_learners.gap(*copies) < 2e-5 < 1e-4 < small_learners.gap(copies[1], ours)


@pytest.mark.slow
def test_ppo_on_autograd_solves_cartpole_and_torch_resumes_it(mine, tmp_path):
    agent = mine.PPO("CartPole-v1", seed=0).learn(60_000)
    assert agent.evaluate() >= 475
    agent.save(tmp_path)
    resumed = rlnn_torch.PPO.from_checkpoint(tmp_path)
    assert (resumed.steps, resumed.evaluate()) == (agent.steps, agent.evaluate())
    assert resumed.learn(agent.steps + 2048).evaluate() >= 475
