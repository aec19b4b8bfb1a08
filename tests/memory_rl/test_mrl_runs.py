import json
from pathlib import Path

import pytest
from small_memory import rows

from rlnn_core.cli.main import main

TOML = """
data = "talk.jsonl"
batch_size = 4
update_epochs = 1
backend = "torch"
save_steps = 1

[model]
dim = 8

[[stages]]
epochs = 2

[[stages]]
epochs = 2
steps = 2
strategy = "LONG_RANGE"
unfreeze_epoch = [[0, 1e-5], 1, 1, 2]
reward = { bleu_factor = 0.25, cos_factor = 0.75 }
"""
TRAIN = ["train", "mrl", "--config", "run.toml"]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("run.toml").write_text(TOML)
    write(rows(10))


def write(records):
    Path("talk.jsonl").write_text("\n".join(map(json.dumps, records)))


def log(folder):
    lines = map(json.loads, Path(folder, "training_log.jsonl").read_text().splitlines())
    return [{**line, "seconds": 0} for line in lines]


def test_a_resumed_run_is_the_whole_one_and_reports_its_warm_start_apart(tiny, monkeypatch):
    train = [*TRAIN, f"tokenizer={tiny()}", "warm_start_epochs=1"]
    assert main([*train, "--out", "whole"]) == main([*train, "--out", "cut", "--steps", "3"]) == 0
    monkeypatch.chdir("cut")
    assert main(["resume", ".", "--steps", "4"]) == main(["eval", "."]) == main(["plot", "."]) == 0
    assert log(".") == log("../whole")
    assert [x["phase"] for x in log(".")] == ["all", "all", "update", "joint"]
    summary = json.loads(Path("summary.json").read_text())
    assert summary["warm_start"]["reward"] == summary["initial_score"]
    assert {"exact", "exact_with_memory_wiped"} < set(summary)
    assert "[Q]" in Path("tokenizer/tokenizer.json").read_text()


def test_without_data_it_runs_the_recall_task(capsys):
    assert main(["train", "mrl", "--steps", "1", "--backend", "torch", "--out", "run"]) == 0
    assert "the recall task" in capsys.readouterr().out


def test_changed_words_are_noticed_on_resuming(capsys):
    assert main([*TRAIN, "--out", "run", "--steps", "1"]) == 0
    write(rows(10, 1))
    assert main(["resume", "run", "--steps", "2"]) == 2
    assert "another vocabulary" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (
            "cos_factor = 0.75",
            "cos_factor = 0.5",
            "stage 2: reward.bleu_factor + cos_factor is 0.75",
        ),
        ("LONG_RANGE", "long", "stage 2: strategy cannot be 'long'"),
        ("dim = 8", 'norm_type = "batch"', "model.norm_type cannot be 'batch'"),
        ("steps = 2", "stpes = 2", "stage 2: unknown setting 'stpes'; did you mean 'steps'?"),
        ("steps = 2", "steps = 4", "line 1: steps=4 needs that many interactions, and it has 3"),
        ("steps = 2", 'data = "lost.jsonl"', "stage 2: cannot read lost.jsonl"),
        ("1, 1, 2]", "1, 2]", "stage 2: unfreeze_epoch cannot be"),
        ("[[0, 1e-5], 1, 1, 2]", '"math:atan2"', "stage 2: unfreeze_epoch's function must take"),
        ("batch_size = 4", "batch_size = 64", "stage 1: "),
    ],
)
def test_a_bad_curriculum_is_refused_before_anything_is_written(old, new, message, capsys):
    Path("run.toml").write_text(TOML.replace(old, new))
    assert main([*TRAIN, "--out", "run"]) == 2
    assert message in capsys.readouterr().err
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"answer": None}, "line 10: answer must be text"),
        ({"interactions": "none"}, "line 10: interactions must be a list"),
        (
            {"interactions": [{"query": "a"}]},
            "line 10, interaction 1: the field 'answer' is missing",
        ),
    ],
)
def test_a_bad_record_is_refused_by_its_line(change, message, capsys):
    write([*rows(9), {**rows(1)[0], **change}])
    assert main(TRAIN) == 2
    assert message in capsys.readouterr().err


def test_a_file_of_one_conversation_is_not_taken_for_its_interactions():
    Path("one.jsonl").write_text(json.dumps(rows(1, 20)[0]))
    assert main([*TRAIN, "--eval-data", "one.jsonl", "--steps", "1"]) == 0
