"""DAPO's parts, and what a learner shows of its episodes."""

import math

import numpy as np
import pytest
import torch
import transformers
from post_training import gap, gradient
from tiny_models import END, ROWS, SMALL, actor, grpo, sevens

import rlnn_torch
from rlnn_core import Completions
from rlnn_core.config import apply_recipe

LENGTHS = [2, 3, 4, 5]


def of_each_length(model, prompts, sampling, uniform):
    """The last of each four is cut."""
    rows = [[3 + n] * (n - 1) + [END if n < 5 else 4] for n in LENGTHS]
    return Completions(rows * (len(prompts) // 4))


def stepped(tiny, scores, **settings):
    agent = grpo(
        rlnn_torch, tiny(), settings, sampler=of_each_length, rewards=[lambda **_: scores * 2]
    )
    return agent.step(), gradient(agent)


def test_overlong_shaping_is_a_reward_for_the_last_tokens(tiny):
    record, shaped = stepped(tiny, [1, 0, 1, 1], overlong_buffer=2, overlong_coef=3.0)
    assert (
        gap(shaped, stepped(tiny, [1, 0, 1 - 1.5, 1 - 3])[1])
        < 1e-6
        < gap(shaped, stepped(tiny, [1, 0, 1, 1])[1])
    )
    shown = [record[f"completion_length{x}"] for x in ("_min", "", "_max")]
    assert (shown, record["truncated_fraction"], record["reward_mean"]) == ([2, 3.5, 5], 0.25, 0.75)


def test_a_cut_completion_counts_in_its_group_and_not_in_the_loss(tiny):
    settings = {"advantage": "mean", "aggregation": "dr_grpo"}
    _, masked = stepped(tiny, [1, 0, 0, 3], mask_truncated_completions=True, **settings)
    agent = grpo(
        *(rlnn_torch, tiny(), settings),
        sampler=of_each_length,
        estimator=lambda x: rlnn_torch.Estimate(
            x.mask * torch.tensor([0.0, -1, -1, 0] * 2)[:, None], None
        ),
    )
    agent.step()
    assert gap(masked, gradient(agent)) < 1e-8 < max(np.abs(x).max() for x in masked.values())


def only_on_even_answers(completions, answer):
    return [x * (int(y) % 2 == 0) for x, y in zip(sevens(completions), answer, strict=True)]


def test_dynamic_sampling_fills_the_batch_with_groups_that_differ(tiny, tmp_path):
    def made(rounds):
        settings = {"batch_size": 4, "dynamic_sampling_rounds": rounds, "kl_coeff": 0.1}
        return grpo(rlnn_torch, tiny(), settings, rewards=[only_on_even_answers])

    agent, plain, trained = made(9), made(0).step(), []
    step = actor(agent).step
    actor(agent).step = lambda *x, **k: trained.append(x[1]) or step(*x, **k)
    record = agent.step()
    assert plain["signal_fraction"] < record["signal_fraction"] == record["kept_fraction"] == 1
    assert (len(trained[0].prompts), record["sampling_rounds"] > 1) == (16, True)
    assert record["reward_mean"] == plain["reward_mean"], "it is of the prompts before any choosing"
    agent.save(tmp_path)
    (again := made(9)).load(tmp_path)
    assert gap(again.learn(2).weights(), agent.learn(2).weights()) == 0


def test_the_dapo_recipe_has_all_four_parts():
    config = apply_recipe(rlnn_torch.GRPOConfig(), "dapo")
    assert config.clip_eps_high > config.clip_eps
    assert (
        config.dynamic_sampling_rounds * config.overlong_buffer * config.mask_truncated_completions
    )


def test_the_logged_entropy_estimates_the_policys(tiny):
    settings = {"num_generations": 2000, "batch_size": 1, "max_new_tokens": 1, "temperature": 0.5}
    agent = grpo(
        rlnn_torch,
        tiny(),
        settings | {"sample_batch_size": 2000},
        data=ROWS[:1],
        eval_data=ROWS[1:2],
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny())
    logits = model(torch.tensor([agent.tokenizer.encode(ROWS[0]["prompt"])])).logits[0, -1]
    wanted = torch.distributions.Categorical(logits=logits / 0.5).entropy().item()
    assert agent.step()["entropy"] == pytest.approx(wanted, abs=0.08)


def test_pass_at_k_and_mean_at_k(tiny):
    seen = []

    def has_seven(completions):
        seen.extend(scores := [float("7" in x) for x in completions])
        return scores

    agent = grpo(rlnn_torch, tiny(), {"sample_batch_size": 6}, rewards=[has_seven], eval_data=ROWS)
    found, table = agent.evaluate_sampled(3), np.reshape(seen, (40, 3))
    assert found == pytest.approx({"mean@3": table.mean(), "pass@3": table.max(axis=1).mean()})
    assert 0 < found["mean@3"] < found["pass@3"] < 1
    agent.config = type(SMALL)(**{**vars(agent.config), "eval_generations": 3})
    assert agent.evaluate() == found["mean@3"]


@pytest.mark.parametrize(
    ("score", "settings", "words"),
    [
        (0, {"max_new_tokens": 1}, "cut short, so raise max_new_tokens"),
        (0, {"max_new_tokens": 200}, "every reward is 0, so the task may be too hard"),
        (1, {"max_new_tokens": 200}, "earns the full reward"),
        (
            0,
            {"max_new_tokens": 3, "stop_strings": (*"0123456789abc",), "top_k": 1},
            "raise temperature",
        ),
        (math.nan, {}, "because no reward scored"),
    ],
)
def test_a_run_with_no_signal_says_why(score, settings, words, tiny, caplog):
    agent = grpo(rlnn_torch, tiny(), settings, rewards=[lambda prompts: [score] * len(prompts)])
    agent.learn(2)
    assert "nothing to learn from" not in caplog.text
    agent.learn(4)
    assert (caplog.text.count("nothing to learn from"), words in caplog.text) == (1, True)


def test_masking_every_completion_is_no_signal_either(tiny, caplog):
    settings = {"mask_truncated_completions": True}
    cut = lambda model, prompts, *_: Completions([[3 + n] for n in range(len(prompts))])  # noqa: E731
    assert grpo(rlnn_torch, tiny(), settings, sampler=cut).learn(2).step()["grad_norm"] == 0
    assert "nothing to learn from; likely because most completions are cut" in caplog.text


def test_learn_shows_a_bar_if_asked(tiny, capsys):
    agent = grpo(rlnn_torch, tiny()).learn(1)
    assert "update" not in capsys.readouterr().err
    agent.learn(2, progress=True)
    assert "2/2" in capsys.readouterr().err


def test_trls_length_setting_alone_is_named(tiny, caplog):
    grpo(rlnn_torch, tiny(), {"max_new_tokens": 512})
    assert "TRL" not in caplog.text
    grpo(rlnn_torch, tiny(), {"max_new_tokens": 512, "max_completion_length": 64})
    assert "TRL's max_completion_length is max_new_tokens" in caplog.text
