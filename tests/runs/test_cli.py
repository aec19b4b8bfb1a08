import json
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

from rlnn_core import load_backend
from rlnn_core.cli.main import main

TRAIN = ["train", "ppo", "--env", "CartPole-v1", "--steps", "64", "rollout_steps=4"]


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(path):
    return json.loads(Path(path).read_text())


def test_a_run_fills_its_folder(rl, capsys):
    assert main([*TRAIN, "--backend", rl.ENGINE.name, "--out", "run"]) == 0
    summary = read("run/summary.json")
    assert (summary["backend"], summary["steps"]) == (rl.ENGINE.name, 64)
    assert min(summary[key] for key in ("train_seconds", "initial_score", "final_score")) > 0
    log = [json.loads(line) for line in Path("run/training_log.jsonl").read_text().splitlines()]
    assert [record["steps"] for record in log] == [32, 64]
    assert read("run/config.resolved.json")["format_version"] == 1
    assert load_file("run/weights.safetensors")["actor.weight0"].shape == (64, 4)
    assert f"Evaluation return: {summary['final_score']:.1f}" in capsys.readouterr().out


@pytest.mark.slow
def test_the_defaults_solve_cartpole(capsys):
    assert main(["train", "ppo", "--env", "CartPole-v1", "--out", "run"]) == 0
    summary = read("run/summary.json")
    assert summary["initial_score"] < 200
    assert summary["final_score"] >= 475
    assert summary["steps"] == 100_000
    assert f"with {summary['backend']}" in capsys.readouterr().out


def test_flags_beat_overrides_which_beat_the_file():
    Path("a.toml").write_text("seed = 1\nepochs = 1\nlam = 0.5")
    assert (
        main([*TRAIN, "seed=2", "--seed", "3", "--config", "a.toml", "epochs=2", "--out", "r"]) == 0
    )
    config = read("r/config.resolved.json")
    assert (config["seed"], config["epochs"], config["lam"]) == (3, 2, 0.5)


def test_a_run_never_overwrites_another(capsys, monkeypatch):
    monkeypatch.setattr("time.strftime", lambda pattern: "now")
    assert main(TRAIN) == main(TRAIN) == 0
    first, _second = sorted(Path("runs").iterdir())
    before = {file: file.read_bytes() for file in first.rglob("*.*")}
    assert main([*TRAIN, "--out", str(first)]) == 2
    assert "choose another --out" in capsys.readouterr().err
    assert {file: file.read_bytes() for file in first.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("extra", "words"),
    [
        (["--env", "CartPol-v1"], "CartPole"),
        (["--env", "no_such_module:A-v0"], "no_such_module"),
        (["wrappers=no_such_module:Wrapper"], "no_such_module"),
        (["--backend", "torhc"], "did you mean 'torch'"),
        (["--backend", "numpy"], "cannot train"),
        (["--device", "abacus"], "device 'abacus'"),
        (["--steps", "0"], "steps must be at least 1"),
        (["--seed", "-1"], "seed"),
        (["gamma=2"], "gamma"),
        (["--config", "none.toml"], "none.toml"),
    ],
)
def test_bad_input_exits_2_and_leaves_nothing(extra, words, capsys):
    assert main([*TRAIN, *extra]) == 2
    assert words in capsys.readouterr().err
    assert not list(Path().iterdir())


def test_a_missing_extra_is_named(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "gymnasium", None)
    assert main(TRAIN) == 2
    assert "rlnn[train]" in capsys.readouterr().err


def test_a_nan_exits_1(capsys):
    assert main([*TRAIN, "--env", "toy_envs:NanReward-v0"]) == 1
    assert "non-finite reward" in capsys.readouterr().err


def test_an_accelerator_decides_the_backend(monkeypatch):
    from rlnn_core.runs.hardware import choose

    for name, devices in {"torch": ["cpu"], "jax": ["cpu:0"], "mlx": ["gpu", "cpu"]}.items():
        monkeypatch.setattr(load_backend(name), "devices", lambda devices=devices: devices)
    assert [choose(None, device)[0].name for device in (None, "cpu")] == ["mlx", "torch"]


def test_backends_are_listed_with_versions_and_devices(rl, capsys):
    assert main(["backends"]) == 0
    rows = {line.split()[0]: line for line in capsys.readouterr().out.splitlines()}
    assert rl.ENGINE.version() in rows[rl.ENGINE.name]
    assert "cpu" in rows[rl.ENGINE.name]
