import json
import os
import signal
from pathlib import Path

import pytest
from tiny_models import ROWS

from rlnn_core.cli.main import main

TOML = """
model_name = "{model}"
output_dir = "out"
run_name = "first"
data = "rows.jsonl"
rewards = ["numeric", "tiny_models:sevens"]
num_generations = 4
gradient_accumulation_steps = 2
max_new_tokens = 4
eval_max_new_tokens = 4
learning_rate = 1e-3
max_updates = 4
backend = "torch"
"""
RUN = Path("out/first")


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch, tiny):
    monkeypatch.chdir(tmp_path)
    Path("a.toml").write_text(TOML.format(model=tiny()))
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))


def train(*extra):
    return main(["train", "grpo", "--config", "a.toml", *extra])


def read(name):
    return json.loads((RUN / name).read_text())


def log():
    return list(map(json.loads, (RUN / "training_log.jsonl").read_text().splitlines()))


def test_steps_and_updates_pace_the_run(capsys):
    paces = ["save_steps=4", "logging_steps=4", "eval_steps=6", "eval_every_updates=2"]
    assert train(*paces, "eval_subset_size=3", "eval_samples=2", "keep_checkpoints=9") == 0
    updates, subsets = ([x for x in log() if key in x] for key in ("loss", "em"))
    assert [(x["update"], x["batch_step"], "score" in x) for x in updates] == [
        *((1, 2, False), (2, 4, False), (3, 6, True), (4, 8, False))
    ]
    assert {"lr", "grad_norm", "policy_reward", "kl", "reward_mean", "reward_std"} < updates[
        0
    ].keys()
    assert [(x["update"], x["em_subset"]) for x in subsets] == [(2, 3), (4, 3)]
    assert sorted(path.name for path in RUN.glob("checkpoint-*")) == [
        "checkpoint-4",
        "checkpoint-8",
    ]
    out = capsys.readouterr().out
    assert (out.count("\nupdate "), out.count("(on 2 prompts)")) == (2, 2)
    assert (read("summary.json")["steps"], (RUN / "model/model.safetensors").exists()) == (4, True)
    assert main(["plot", str(RUN)]) == 0


def test_zero_turns_each_off(capsys):
    zeros = [
        f"{key}=0" for key in ("save_steps", "logging_steps", "eval_steps", "eval_every_updates")
    ]
    assert train(*zeros, "log_jsonl=false") == 0
    assert "\nupdate " not in capsys.readouterr().out
    assert not (RUN / "training_log.jsonl").exists()
    assert [path.name for path in RUN.glob("checkpoint-*")] == ["checkpoint-8"]


def interrupt(agent, record):
    if record["update"] == 2:
        os.kill(os.getpid(), signal.SIGINT)


def test_an_interrupted_run_ends_where_an_unbroken_one_does(monkeypatch, tmp_path):
    assert train("--out", "unbroken") == 0
    assert train(f"callbacks={__name__}:interrupt") == 130
    monkeypatch.chdir("out")
    assert main(["resume", "first"]) == 0
    models = [
        (tmp_path / run / "model/model.safetensors").read_bytes() for run in ("unbroken", RUN)
    ]
    assert models[0] == models[1]


@pytest.mark.slow
def test_trained_on_torch_resumed_on_jax_scored_on_mlx(capsys):
    assert train("rewards=tiny_models:sevens") == 0
    assert main(["resume", str(RUN), "--backend", "jax", "--steps", "5"]) == 0
    assert main(["eval", str(RUN), "--backend", "mlx"]) == 0
    assert [x["update"] for x in log()] == [1, 2, 3, 4, 5]
    score = read("summary.json")["final_score"]
    assert capsys.readouterr().out.splitlines()[-1].startswith(f"Held-out reward: {score:.3f}")


def test_flags_replace_the_files_task(capsys):
    Path("b.csv").write_text("Question;Answer\n" + "abcabc1;1\n" * 2 + "2;2\n3;3\n")
    Path("b.toml").write_text(Path("a.toml").read_text() + 'eval_data = "gone.jsonl"')
    assert train("--config", "b.toml", "--data", "b.csv", "max_prompt_length=6") == 0
    assert read("config.resolved.json")["eval_data"] is None
    assert (
        "1 prompts repeat an earlier one, and are kept (b.csv, line 3)" in capsys.readouterr().err
    )
    assert train("--eval-data", "b.csv", "max_prompt_length=4", "--out", "other") == 0
    out, err = capsys.readouterr()
    assert "(on 4 prompts)" in out
    assert "prompts are over max_prompt_length=4" in err


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["--data", "none.jsonl"], "cannot read none.jsonl"),
        (["--data", "a.toml", "model_name=/no/model"], "a.toml, line"),
        (["model_name=/no/model"], "'/no/model' is neither a folder"),
        (["model_name=."], "config.json"),
        (["--env", "CartPole-v1"], "--env does not apply to grpo"),
        (["rewards=none:such"], "cannot load 'none:such'"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(extra, words, capsys):
    assert train(*extra) == 2
    assert words in capsys.readouterr().err
    assert not Path("out").exists()


def test_a_reward_that_raises_loses_nothing(capsys, monkeypatch):
    reward = "def fn(completions, trainer_state):\n    return [len(c) / ({}) for c in completions]"
    Path("mine.py").write_text(reward.format("trainer_state.global_step - 2"))
    assert train("rewards=mine.py:fn") == 2
    assert "reward fn raised ZeroDivisionError" in capsys.readouterr().err
    assert (RUN / "checkpoint-4").exists()
    Path("mine.py").write_text(reward.format(1))
    monkeypatch.chdir("out")
    assert main(["resume", "first", "batch_size=2"]) == 2, "it would repeat or skip prompts"
    assert main(["resume", "first"]) == 0
