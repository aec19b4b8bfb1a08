"""What may befall a run: a rename, a full disk, a closed terminal, a bad callback or size."""

import errno
import os
import shutil
import signal
import sys
from pathlib import Path

import jax
import pytest
from small_runs import checkpoints, dqn, edit_config, grpo

import rlnn_jax
from rlnn_core.cli.main import main

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("scratch")]
needs_a_full_device = pytest.mark.skipif(not Path("/dev/full").exists(), reason="Linux only")


def at_step_64(monkeypatch, action):
    def callback(agent, record):
        if record["steps"] == 64:
            action()

    monkeypatch.setattr(sys.modules[__name__], "planted", callback, raising=False)
    return f"callbacks={__name__}:planted"


def test_a_renamed_run_goes_on_in_its_folder_and_spares_the_one_that_took_its_name(monkeypatch):
    assert dqn("save_steps=32", "--seed", "1", out="other") == 0
    theirs = {x.relative_to("other"): x.read_bytes() for x in Path("other").rglob("*.*")}

    def swap():
        os.rename("run", "renamed")
        os.rename("other", "run")

    assert dqn(at_step_64(monkeypatch, swap), "save_steps=32", "keep_checkpoints=1") == 0
    assert {x.relative_to("run"): x.read_bytes() for x in Path("run").rglob("*.*")} == theirs
    assert checkpoints("renamed") == ["checkpoint-96"]
    assert len(Path("renamed/training_log.jsonl").read_text().splitlines()) == 3


def test_a_deleted_run_stops_and_writes_nothing(monkeypatch, capsys):
    def replace():
        shutil.rmtree("run")
        os.mkdir("run")

    assert dqn(at_step_64(monkeypatch, replace)) == 2
    assert ("was deleted or replaced" in capsys.readouterr().err, os.listdir("run")) == (True, [])


def test_a_closed_terminal_saves_however_often_it_says_so(monkeypatch):
    def hang_up():
        for _ in range(2):
            signal.raise_signal(signal.SIGHUP)

    usual = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    try:
        assert dqn(at_step_64(monkeypatch, hang_up)) == 129
        assert checkpoints() == ["checkpoint-64"]
        signal.signal(signal.SIGHUP, signal.SIG_IGN)
        assert dqn(at_step_64(monkeypatch, hang_up), out="under_nohup") == 0
    finally:
        signal.signal(signal.SIGHUP, usual)


def test_a_callback_that_raises_or_exits_loses_nothing(monkeypatch, capsys):
    assert dqn(at_step_64(monkeypatch, lambda: 1 / 0)) == 2
    message = capsys.readouterr().err
    assert "planted raised ZeroDivisionError" in message
    assert f"{__file__}, line " in message
    assert main(["resume", "run"]) == 0
    assert checkpoints() == ["checkpoint-64", "checkpoint-96"]
    assert len(Path("run/training_log.jsonl").read_text().splitlines()) == 3
    with pytest.raises(SystemExit):
        dqn(at_step_64(monkeypatch, sys.exit), out="exited")
    assert checkpoints("exited") == ["checkpoint-64"]


@needs_a_full_device
def test_a_full_disk_stops_tensorboard_with_a_message(monkeypatch, capsys):
    def fill():
        (events,) = Path("run/tensorboard").absolute().iterdir()
        held = [x for x in Path("/proc/self/fd").iterdir() if x.resolve() == events]
        with open("/dev/full", "wb") as full:
            os.dup2(full.fileno(), int(held[0].name))

    assert dqn(at_step_64(monkeypatch, fill), "tensorboard=true", "save_steps=32") == 2
    message = capsys.readouterr().err
    assert "tensorboard: No space left on device. The last good checkpoint is" in message


def test_a_full_disk_at_the_start_leaves_a_folder_that_train_takes(monkeypatch, capsys):
    def full(document):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr("rlnn_core.runs.run_folder.as_json", full)
        assert dqn() == 2
    assert "No space left" in capsys.readouterr().err
    assert dqn() == 0


@needs_a_full_device
def test_a_full_disk_at_export_is_a_message_and_resume_exports(monkeypatch, capsys, tiny):
    from tokenizers import Tokenizer, models

    with monkeypatch.context() as patch:
        patch.setattr(
            "rlnn_core.language.model.tokenizer.HubTokenizer.save",
            lambda *_: Tokenizer(models.BPE()).save("/dev/full"),
        )
        assert grpo(tiny()) == 2
    message = capsys.readouterr().err
    assert "No space left" in message
    assert "The run is saved; go on with rlnn resume run" in message
    assert main(["resume", "run"]) == 0
    assert Path("run/model/model.safetensors").exists()


def test_resume_keeps_users_files_beside_the_model_and_no_stale_weights(tiny):
    assert grpo(tiny()) == 0
    before = Path("run/model/model.safetensors").read_bytes()
    own = ["README.md", "model-q4.safetensors", "gguf/model.gguf"]
    os.mkdir("run/model/gguf")
    for name in (*own, "model-00001-of-00002.safetensors", "model.safetensors.index.json"):
        Path("run/model", name).write_text("mine")
    assert main(["resume", "run", "--steps", "4", "weight_decay=1"]) == 0
    files = [x for x in Path("run/model").rglob("*") if x.is_file() and x.read_bytes() == b"mine"]
    assert {str(x.relative_to("run/model")) for x in files} == set(own)
    assert Path("run/model/model.safetensors").read_bytes() != before


def test_a_refused_setting_does_not_blame_the_checkpoint(capsys):
    assert dqn("save_steps=32") == 0
    for setting in ("hidden=8", "activation=tanh"):
        assert main(["resume", "run", setting]) == 2
        assert "Move" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("algorithm", "setting", "words"),
    [
        ("ppo", "hidden=1e9", "hidden=(1000000000,) needs"),
        ("dqn", "hidden=1e6,1e6", "hidden=(1000000, 1000000) needs"),
        ("ppo", "num_envs=1e6", "num_envs=1000000 is over"),
        ("ppo", "rollout_steps=1e12", "rollout_steps=1000000000000 in 8 copies needs"),
        ("dqn", "batch_size=1e13", "batch_size=10000000000000 needs"),
        ("mrl", "model.dim=1e9", "dim=1000000000"),
        ("grpo", "num_generations=1e9", "num_generations=1000000000 with"),
    ],
)
def test_a_size_that_cannot_fit_is_refused(algorithm, setting, words, capsys, tiny, monkeypatch):
    monkeypatch.setattr("rlnn_core.memory_limit.memory_limit", lambda: 2**35)
    task = {"grpo": [f"model_name={tiny()}"], "mrl": []}.get(algorithm, ["--env", "CartPole-v1"])
    assert main(["train", algorithm, *task, "--backend", "torch", setting]) == 2
    assert (words in capsys.readouterr().err, os.listdir()) == (True, [])


def test_settings_stay_text_in_a_plot_and_on_the_terminal(capsys):
    name = "run\x1b[2J\x9b\r"
    assert dqn(out=name) == main(["plot", name]) == 0
    assert (main(["eval", name]), main(["eval", name + "x"])) == (0, 2)
    assert main(["resume", name]) == 0
    out, err = capsys.readouterr()
    assert not {"\x1b", "\x9b"} & set(out + err)
    assert out.count("run\\x1b[2J\\x9b\\r") == 4
    os.rename(name, "run")
    edit_config(env="$\\nonsense{$ \x1b")
    assert main(["plot", "run", "--out", "a.svg"]) == 0
    assert "$\\nonsense{$ \\x1b" in Path("a.svg").read_text()


def test_jax_trains_when_its_platforms_leave_out_the_cpu(monkeypatch):
    usual = jax.local_devices

    def only_the_default(backend=None):
        if backend is not None:
            raise RuntimeError(f"Unknown backend {backend}. Available backends are ['cuda']")
        return usual()

    monkeypatch.setattr(jax, "local_devices", only_the_default)
    assert rlnn_jax.ENGINE.runtime().device == rlnn_jax.ENGINE.devices()[0]
