"""Token PPO, ReMax and reward models."""

import json
import runpy
from dataclasses import fields
from functools import cache, partial
from importlib import import_module
from pathlib import Path

import numpy as np
import plain_language
import pytest
import torch
import transformers
from folders import ROOT
from tiny_models import ROWS, grpo, settings_for, sevens, token_ppo

import rlnn_torch
from rlnn_core import LanguageConfig, TokenPPOConfig
from rlnn_core.cli.main import main

REMAX = runpy.run_path(str(ROOT / "examples/remax.py"))


@pytest.mark.one_backend
def test_token_ppo_raises_the_reward(rl, tiny):
    agent = token_ppo(rl, tiny(), {"num_generations": 8, "critic_rate_factor": 0.3})
    records = [agent.step() for _ in range(12)]
    assert records[-1]["reward_mean"] > records[0]["reward_mean"] + 2
    assert {"seconds/actorGen", "seconds/criticTrain", "critic_loss", "kl"} < records[0].keys()


@pytest.mark.one_backend
def test_remax_raises_the_reward(rl, tiny):
    config = settings_for(LanguageConfig, tiny(), {"num_generations": 8})
    agent = REMAX["learner"](rl, config, data=ROWS)
    rewards = [agent.step()["reward_mean"] for _ in range(12)]
    assert rewards[-1] > rewards[0] + 1


def test_the_first_losses_are_the_formulas(tiny):
    seen = []

    def constant(completion_ids):
        seen.extend(map(len, completion_ids))
        return [None, *[2.0] * 7]

    settings = {"gamma": 0.5, "lam": 1.0, "whiten_advantages": False, "micro_batch_tokens": 24}
    record = token_ppo(rlnn_torch, tiny(), settings, rewards=[constant]).step()
    returns = np.array([2 * 0.5**left for length in seen[1:] for left in range(length)])
    assert record["policy_reward"] == pytest.approx(returns.mean(), rel=1e-5)
    assert record["critic_loss"] == pytest.approx(0.5 * (returns**2).mean(), rel=1e-5)
    assert record["kl"] < 1e-9


def test_an_update_with_nothing_scored_is_harmless(tiny):
    agent = token_ppo(rlnn_torch, tiny(), rewards=[lambda completions: [None] * len(completions)])
    assert agent.step()["grad_norm"] == 0


CHANGES = {"gamma": 0.5, "lam": 0.5, "whiten_advantages": False, "value_clip_eps": 0.001}
CHANGES |= {"critic_rate_factor": 0.1, "kl_coeff": 1.0, "clip_eps": 0.01}


@cache
def trained(folder, **change):
    settings = {"num_iterations": 2, "learning_rate": 1e-3, **change}
    make = partial(token_ppo, rlnn_torch, folder, settings)
    return plain_language.side_by_side(make, plain_language.TokenPPO, sevens, 2)


def test_no_setting_is_forgotten():
    own, shared = ({x.name for x in fields(kind)} for kind in (TokenPPOConfig, LanguageConfig))
    assert own - shared < set(CHANGES)


@pytest.mark.parametrize("name", CHANGES)
def test_each_setting_gives_the_papers_update(tiny, name):
    usual, changed = trained(tiny()), trained(tiny(), **{name: CHANGES[name]})
    for (ours, record), (theirs, expected) in (usual, changed):
        assert plain_language.distance(ours, theirs) < 1e-3
        assert {key: record[key] for key in expected} == pytest.approx(expected, abs=1e-5)
    assert changed[1][1] != pytest.approx(usual[1][1], abs=1e-4), "the change must show"


def test_a_checkpoint_holds_the_critic_on_every_backend(tiny, tmp_path):
    straight = token_ppo(rlnn_torch, tiny(), {"num_generations": 8}).learn(1)
    straight.save(tmp_path)
    expected = straight.step()
    for backend in ("jax", "mlx"):
        agent = token_ppo(import_module(f"rlnn_{backend}"), tiny(), {"num_generations": 8})
        agent.load(tmp_path)
        record = agent.step()
        for name in ("loss", "kl", "critic_loss", "critic_grad_norm"):
            assert record[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5), name


@pytest.mark.slow_on("jax")
def test_a_reward_model_scores_as_transformers_does(rl, tiny, tmp_path):
    torch.manual_seed(0)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(tiny(), num_labels=1)
    judge.bfloat16().save_pretrained(tmp_path)
    judge = transformers.AutoModelForSequenceClassification.from_pretrained(
        tmp_path, dtype="float32"
    )
    (tokenizer := transformers.AutoTokenizer.from_pretrained(tiny())).save_pretrained(tmp_path)
    expected = []

    def by_transformers(prompts, completions):
        for texts in zip(prompts, completions, strict=True):
            ids = tokenizer("".join(f"<turn>{text}<end>" for text in texts), return_tensors="pt")
            expected.append(judge(ids.input_ids).logits.item())
        return expected

    record = grpo(rl, tiny(), {"reward_model": str(tmp_path)}, rewards=[by_transformers]).step()
    assert record["reward_mean"] == pytest.approx(2 * np.mean(expected), abs=1e-5)
    assert record["reward_std"] == pytest.approx(2 * np.std(expected), abs=1e-5)
    with pytest.raises(rl.ModelError, match="not a sequence classifier"):
        grpo(rl, tiny(), {"reward_model": tiny()})


def test_the_command_trains_and_resumes(tiny, tmp_path):
    small = [f"model_name={tiny()}", "max_new_tokens=3", "eval_max_new_tokens=3", "batch_size=1"]
    out = str(tmp_path / "run")
    assert (
        main(["train", "token-ppo", *small, "--steps", "2", "--backend", "torch", "--out", out])
        == 0
    )
    assert main(["resume", out, "--steps", "3"]) == main(["eval", out]) == 0
    assert json.loads(Path(out, "summary.json").read_text())["steps"] == 3
