"""A run knows its base model and its held-out rows."""

import json
import shutil
from pathlib import Path

import pytest
import small_memory
import tiny_models
from small_runs import grpo, write_rows

import rlnn_torch
from rlnn_core import CheckpointError, LoRAConfig, MRLConfig
from rlnn_core.cli.main import main
from rlnn_core.config.references import anchored
from rlnn_core.config.sources import merge
from rlnn_core.language.language_learner import LanguageLearner
from rlnn_core.runs.run_folder import RunFolder
from rlnn_core.storage.checkpoint import open_checkpoint

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]


def change_a_weight(folder):
    path = Path(folder, "model.safetensors")
    content = bytearray(path.read_bytes())
    content[len(content) // 2 // 4 * 4] ^= 1
    path.write_bytes(content)


def change_the_config(folder):
    path = Path(folder, "config.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "rms_norm_eps": 0.1}))


@pytest.mark.parametrize("change", [change_a_weight, change_the_config])
def test_a_changed_base_is_refused_and_a_moved_one_is_taken(change, tiny, capsys):
    assert grpo(shutil.copytree(tiny(), "base")) == 0
    exported = Path("run/model/model.safetensors").read_bytes()
    shutil.copytree("base", "moved")
    change("base")
    for command in ("eval", "resume"):
        assert main([command, "run"]) == 2
        assert "the base model has changed" in capsys.readouterr().err
    assert Path("run/model/model.safetensors").read_bytes() == exported
    shutil.rmtree("base")
    assert main(["eval", "run"]) == 2
    assert "if it has moved, add model_name=" in capsys.readouterr().err
    assert main(["resume", "run", "model_name=moved", "--steps", "3"]) == main(["eval", "run"]) == 0


def test_from_python_another_base_is_refused_only_if_some_of_it_would_stay(tiny, caplog):
    change_a_weight(other := str(shutil.copytree(tiny(), "other")))
    adapters = {"lora": LoRAConfig(2)}
    tiny_models.grpo(rlnn_torch, tiny(), adapters).save("adapters")
    with pytest.raises(CheckpointError, match="base model has changed"):
        tiny_models.grpo(rlnn_torch, other, adapters).load("adapters")
    tiny_models.grpo(rlnn_torch, tiny()).save("whole")
    tiny_models.grpo(rlnn_torch, other).load("whole")
    assert "base model has changed" in caplog.text


RELEASED = {"algorithm", "backend", "config", "data"}
SEEN = []


def watching(prompts):
    SEEN.extend(prompts)
    return [0.0] * len(prompts)


def scored_by(*command):
    SEEN.clear()
    assert main(command) == 0
    return set(SEEN)


def test_changed_data_is_reported_and_the_held_out_rows_stay_held_out(tiny, capsys):
    assert grpo(tiny(), f"rewards={__name__}:watching", "eval_fraction=0.25") == 0
    held_out = scored_by("eval", "run")
    assert (len(held_out), "has changed" in capsys.readouterr().err) == (10, False)
    gone = min(held_out)
    write_rows([{"prompt": "cab"}, *(x for x in tiny_models.ROWS[::-1] if x["prompt"] != gone)])
    assert scored_by("eval", "run") == held_out - {gone}
    assert "9 of its 10 held-out rows are still there" in capsys.readouterr().err
    scored_by("resume", "run", "--steps", "33")
    assert "has changed" in capsys.readouterr().err
    assert [SEEN.count(prompt) for prompt in held_out - {gone}] == [1] * 9, "in the last score"
    write_rows([{"prompt": f"c{n}"} for n in range(9)])
    assert scored_by("eval", "run")
    assert "may now include rows that it trained on" in capsys.readouterr().err


def test_a_split_of_a_folder_is_stored_by_its_whole_path():
    Path("sums").mkdir()
    assert anchored("sums::test") == f"{Path('sums').absolute()}::test"
    assert anchored("owner/name:main") == "owner/name:main"


def test_from_python_a_load_holds_the_same_rows_out(tiny, caplog):
    first = tiny_models.grpo(rlnn_torch, tiny())
    first.save("saved")
    second = tiny_models.grpo(rlnn_torch, tiny(), data=tiny_models.ROWS[::-1])
    held_out = [[x.prompt for x in agent._task.held_out] for agent in (first, second)]
    second.load("saved")
    assert [x.prompt for x in second._task.held_out] == held_out[0] != held_out[1]
    assert len({x.prompt for x in second._task.train} - set(held_out[0])) == 36
    assert "4 of its 4 held-out rows" in caplog.text


def test_a_run_of_the_first_release_keeps_the_reward_that_it_chose(tiny, monkeypatch):
    def rewards():
        latest = RunFolder(Path("run")).checkpoints()[-1]
        return open_checkpoint(latest).about.get("judge")

    rows = [{**row, "answer": rf"\sqrt{{{row['answer']}}} x"} for row in tiny_models.ROWS]
    about = LanguageLearner._about
    with monkeypatch.context() as patch:
        patch.setattr(
            LanguageLearner,
            "_about",
            lambda x: {k: about(x)[k] for k in about(x).keys() & RELEASED},
        )
        assert grpo(tiny(), "rewards=[]", rows=rows) == 0
    assert grpo(tiny(), "rewards=[]", "--out", "new", rows=rows) == 0
    assert open_checkpoint("new/checkpoint-2").about["judge"] == "math"
    for total in ("3", "4"):
        assert (main(["resume", "run", "--steps", total]), rewards()) == (0, "exact_match")


def test_memory_rl_keeps_its_held_out_rows_too(caplog):
    def make(rows):
        settings = {**small_memory.SETTINGS, "eval_fraction": 0.25, "stages": [{"steps": 1}]}
        config = merge(merge(MRLConfig(), settings), {"eval_data": None}, nulls=True)
        return rlnn_torch.MRL(config, datasets={"rows": rows})

    rows = small_memory.rows(12)
    (first := make(rows)).save("saved")
    make(rows).load("saved")
    assert not caplog.text
    second = make([*rows, *({**row, "answer": "oak elm"} for row in rows)])
    (before,), (drawn,) = first._curriculum.stages, second._curriculum.stages
    second.load("saved")
    assert second._curriculum.stages[0].held_out == before.held_out != drawn.held_out
    assert "3 of its 3 held-out rows" in caplog.text
