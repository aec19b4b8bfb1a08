"""Sampling and rewards that run ahead of training."""

import itertools
import threading
from contextlib import closing

import numpy as np
import pytest
from post_training import gap, gradient
from stand_in_vllm import StandIn
from tiny_models import grpo, sevens

import rlnn_torch
from rlnn_core import Completions, ModelError, RewardError
from rlnn_core.language.model.policy import LanguageRole


def stale(folder, most, settings=None, rl=rlnn_torch, **parts):
    return closing(grpo(rl, folder, {"max_staleness": most, **(settings or {})}, **parts))


def prompts_of(agent, updates):
    return [(agent.step(), [x["prompt"] for x in agent.samples])[1] for _ in range(updates)]


@pytest.mark.one_backend
def test_staleness_is_bounded_and_no_prompt_is_lost_or_repeated(rl, tiny, tmp_path):
    expected = prompts_of(grpo(rlnn_torch, tiny()), 7)
    with stale(tiny(), 2, {"steps": 7}, rl) as agent:
        records = []
        for _ in range(4):
            records.append(agent.step())
            assert [x["prompt"] for x in agent.samples] == expected[len(records) - 1]
        agent.save(tmp_path)
    assert [x["staleness"] for x in records] == [0, 1, 2, 2]
    assert records[0]["sampler_gap"] < 1e-5 < 0.01 < records[1]["sampler_gap"]
    scored = []
    with stale(
        tiny(),
        2,
        {"steps": 7},
        rewards=[
            lambda completions, trainer_state: (
                scored.append(trainer_state[0]) or sevens(completions)
            )
        ],
    ) as resumed:
        resumed.load(tmp_path)
        assert prompts_of(resumed, 3) == expected[4:]
    assert scored == [4, 5, 6]


def test_the_first_update_is_that_of_no_overlap(tiny):
    with stale(tiny(), 1) as agent:
        assert gap(gradient(agent.learn(1)), gradient(grpo(rlnn_torch, tiny()).learn(1))) < 1e-6


def test_the_loss_is_the_decoupled_one(tiny, monkeypatch):
    import torch

    seen, step = [], LanguageRole.step

    def spy(role, objective, sequences, pieces, tables, *rest, **options):
        seen.append((role.replica.score(sequences)[0], tables, sequences.mask()))
        return step(role, objective, sequences, pieces, tables, *rest, **options)

    monkeypatch.setattr(LanguageRole, "step", spy)
    with stale(tiny(), 2, {"learning_rate": 0.03, "batch_size": 8}) as agent:
        loss = [agent.step() for _ in range(3)][-1]["loss"]
    now, tables, mask = seen[-1]
    assert (np.exp(now - tables["sampler_log_probs"])[mask] > 5).any()
    arrays = now, now, tables["sampler_log_probs"], tables["advantages"], mask
    expected = rlnn_torch.decoupled_policy_loss(*map(torch.tensor, arrays))
    assert loss == pytest.approx(float(expected), abs=1e-5)


@pytest.mark.parametrize("remote", [False, True])
def test_later_rounds_go_on_while_an_update_trains(tiny, monkeypatch, remote):
    """Each waits for the other, so either alone would time out."""
    meeting, step, count = threading.Barrier(2, timeout=60), LanguageRole.step, itertools.count()

    def meets(completions):
        if not remote and next(count) == 1:
            meeting.wait()
        return sevens(completions)

    def in_the_server(path, body):
        if path == "/v1/completions" and body["max_tokens"] > 1 and next(count) == 15:
            meeting.wait()

    monkeypatch.setattr(LanguageRole, "step", lambda *x, **y: (meeting.wait(), step(*x, **y))[1])
    with closing(StandIn(tiny())) as server:
        server.before = in_the_server
        settings = {"sampler_url": server.url} if remote else {}
        with stale(tiny(), 1, settings, rewards=[meets]) as agent:
            assert agent.step()["grad_norm"] > 0


def test_a_reward_that_fails_ahead_stops_its_own_update(tiny):
    calls = []

    def fails_once(completions, log_metric):
        calls.append(1)
        log_metric("call", len(calls))
        return 1 / (len(calls) != 2) and sevens(completions)

    with stale(tiny(), 1, rewards=[fails_once]) as agent:
        assert agent.step()["call"] == 1
        with pytest.raises(RewardError, match="ZeroDivisionError"):
            agent.step()
        assert (agent.updates, agent.step()["staleness"]) == (1, 0)


@pytest.mark.parametrize("rounds", [0, 2])
def test_an_environment_is_not_reused_before_its_reward(tiny, rounds):
    first_training = threading.Event()

    class Counts:
        def reset(self, answer):
            self.answer = answer

        def step(self, text):
            return "a", len(text) > 4, True

    def its_own(environments, answer):
        first_training.wait(0.3)
        assert [str(x.answer) for x in environments] == list(map(str, answer))
        return [0.0] * len(answer)

    settings = {"dynamic_sampling_rounds": rounds, "max_new_tokens": 6}
    with stale(tiny(), 2, settings, rewards=[its_own], environment_factory=Counts) as agent:
        for _ in range(3):
            agent.step()
            first_training.set()
            agent.evaluate()
        assert agent.updates == 3


def test_stale_samples_with_no_log_probs_are_refused(tiny):
    with (
        stale(
            tiny(), 1, sampler=lambda _, prompts, *__: Completions([[3]] * len(prompts))
        ) as agent,
        pytest.raises(ModelError, match="max_staleness needs your sampler's log_probs"),
    ):
        agent.step()
