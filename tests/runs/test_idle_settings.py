"""A setting or a call that has no effect says so, as does a score that a limit has spoilt."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import small_learners
import small_memory
import small_runs
from tiny_models import grpo

import rlnn_torch
from rlnn_core import Completions
from rlnn_core.cli.main import main

pytestmark = pytest.mark.usefixtures("scratch")


def test_a_step_past_the_plan_says_that_its_rate_is_0(tiny, caplog):
    agent = grpo(rlnn_torch, tiny(), {"steps": 1, "lr_scheduler_type": "linear"})
    assert (agent.step()["lr"] > 0, "schedule ended" in caplog.text) == (True, False)
    assert (agent.step()["lr"], agent.step()["lr"]) == (0, 0)
    assert caplog.text.count("schedule ended after 1 updates, so the learning rate is now 0") == 1
    agent.config = replace(agent.config, steps=6, learning_rate=0.5)
    assert agent.step()["lr"] == 0.25


def test_settings_of_the_command_line_are_named_from_python(tiny, caplog):
    grpo(rlnn_torch, tiny(), {"backend": "torch"}).learn(1)
    assert small_runs.grpo(tiny(), "save_steps=1") == 0
    assert "only `rlnn train`" not in caplog.text
    grpo(rlnn_torch, tiny(), {"save_steps": 1, "callbacks": ("a:b",)}).learn(2)
    assert caplog.text.count("only `rlnn train` acts on callbacks, save_steps;") == 1
    small_memory.recall(rlnn_torch, {"save_steps": 1}).step()
    assert "only `rlnn train` acts on save_steps;" in caplog.text


CHANGES = {
    "learning_rate": 0.01,
    "schedule": "cosine",
    "gamma": 0.5,
    "tau": 0.5,
    "batch_size": 8,
    "learning_starts": 90,
    "gradient_steps": 2,
    "alpha": 0.7,
    "auto_entropy": False,
    "exploration_noise": 0.9,
    "policy_delay": 3,
    "target_noise": 0.9,
    "noise_clip": 0.01,
    "exploration_steps": 500,
    "final_epsilon": 0.9,
    "priority_beta": 0.0,
    "double_dqn": False,
    "target_update_every": 1,
    "clip_eps": 1e-3,
    "clip_schedule": "cosine",
    "epochs": 1,
    "entropy_coef": 0.5,
    "entropy_schedule": "linear",
    "minibatch_size": 8,
    "target_kl": 1e-9,
    "scale_rewards": False,
    "value_coef": 9.0,
    "max_grad_norm": 1e-3,
    "whiten_advantages": False,
}


@pytest.mark.parametrize("name", small_learners.CONFIGS)
def test_a_reassigned_config_acts_as_if_the_learner_were_made_with_it(name, caplog):
    usual = {"DQN": {"prioritized": True}}.get(name, {})
    agent = small_learners.make(rlnn_torch, name, settings=usual)
    free = {x: CHANGES[x] for x in (*agent._adjustable, *agent._traced)}
    agent.config = replace(agent.config, **free)
    assert not caplog.text
    twin = small_learners.make(rlnn_torch, name, settings=usual | free)
    assert small_learners.gap(agent.learn(128), twin.learn(128)) == 0
    agent.config = replace(agent.config, hidden=(3,), num_envs=5, learning_rate=0.125)
    assert (
        "num_envs, hidden cannot change" in caplog.text or "hidden, num_envs cannot" in caplog.text
    )
    assert (agent.config.hidden, agent.config.learning_rate) == ((16,), 0.125)


def test_a_new_length_acts_on_resume_or_says_why_not(tiny, capsys):
    def steps():
        return json.loads(Path("run/summary.json").read_text())["steps"]

    assert small_runs.grpo(tiny(), "max_train_samples=4") == 0
    assert (main(["resume", "run", "max_updates=3"]), steps()) == (0, 3)
    assert (main(["resume", "run", "max_updates=9"]), steps()) == (0, 4)
    assert "nothing is trained" not in capsys.readouterr().err
    assert (main(["resume", "run", "max_updates=10"]), steps()) == (0, 4)
    assert "already has 4 updates, and its settings ask for no more" in capsys.readouterr().err
    assert (main(["resume", "run", "max_updates=11", "--steps", "5"]), steps()) == (0, 5)
    assert "steps=5 is the total, whatever max_updates" in capsys.readouterr().err


@pytest.mark.parametrize(("starts", "trains"), [(96, True), (97, False)])
def test_learning_that_never_starts_says_so(starts, trains, capsys):
    assert small_runs.dqn(f"learning_starts={starts}") == 0
    assert ("loss" in Path("run/training_log.jsonl").read_text()) == trains
    assert ("so nothing is trained" in capsys.readouterr().err) != trains


@pytest.mark.parametrize(("last", "share"), [(2, 0.0), (5, 1.0)])
def test_completions_cut_in_training_are_counted(last, share, tiny, caplog):
    def sampler(model, prompts, sampling, uniform):
        return Completions([[4] * 4 + [last] for _ in prompts])

    agent = grpo(rlnn_torch, tiny(), sampler=sampler)
    assert [agent.step()["truncated_fraction"] for _ in range(2)] == [share] * 2
    assert caplog.text.count("100% of the completions of update 1 were cut at max_new_t") == share


@pytest.mark.parametrize(("last", "warned"), [(2, False), (5, True)])
def test_replies_cut_in_evaluation_are_counted(last, warned, tiny, caplog, monkeypatch):
    agent = grpo(rlnn_torch, tiny())
    monkeypatch.setattr(agent, "_greedy", lambda prompts: [[4] * 4 + [last] for _ in prompts])
    agent.evaluate()
    assert ("100% of the replies in evaluation were cut at eval_max_new" in caplog.text) == warned
