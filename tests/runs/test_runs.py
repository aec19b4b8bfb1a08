"""`rlnn resume`, `eval`, `plot` and `config`, and what stops a run."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import matplotlib.image
import pytest

from rlnn_core.cli.main import main
from rlnn_core.runs.run_folder import RunFolder

SMALL = ["hidden=16", "eval_episodes=2", "--backend", "torch"]
REPLAY = [*SMALL, "learning_starts=32", "batch_size=16", "log_steps=32"]
RUNS = {
    "ppo": ["--env", "CartPole-v1", *SMALL, "rollout_steps=4", "normalize_observations=true"],
    "sac": ["--env", "Pendulum-v1", *REPLAY],
    "td3": ["--env", "Pendulum-v1", *REPLAY],
    "dqn": ["--env", "CartPole-v1", *REPLAY, "prioritized=true"],
}


@pytest.fixture(autouse=True)
def _scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(*extra, algorithm="dqn", out="run"):
    return main(["train", algorithm, *RUNS[algorithm], "--steps", "96", "--out", out, *extra])


def read(path):
    return json.loads(Path(path).read_text())


def logged(key="steps"):
    lines = Path("run/training_log.jsonl").read_text().splitlines()
    return [json.loads(line).get(key) for line in lines]


def checkpoints():
    return sorted(path.name for path in Path("run").glob("checkpoint-*"))


def snapshot():
    return {path: path.read_bytes() for path in Path("run").rglob("*") if path.is_file()}


@pytest.mark.parametrize("algorithm", RUNS)
def test_trained_on_torch_resumed_on_jax_scored_on_mlx(algorithm, capsys):
    assert train(algorithm=algorithm) == 0
    first = read("run/summary.json")
    assert main(["resume", "run", "--backend", "jax", "--steps", "160"]) == 0
    second = read("run/summary.json")
    assert (second["backend"], second["steps"]) == ("jax", 160)
    assert second["initial_score"] == first["initial_score"]
    assert second["train_seconds"] > first["train_seconds"]
    assert logged() == [32, 64, 96, 128, 160]
    capsys.readouterr()
    before = snapshot()
    assert main(["eval", "run", "--backend", "mlx"]) == 0
    where, score = capsys.readouterr().out.splitlines()
    assert "checkpoint-160, with mlx" in where
    assert float(score.split()[2]) == pytest.approx(second["final_score"], abs=0.1)
    assert snapshot() == before


def interrupt(agent, record):
    if record["steps"] == 64:
        os.kill(os.getpid(), int(os.environ["STOP_WITH"]))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_exits(number, capsys, monkeypatch):
    monkeypatch.setenv("STOP_WITH", str(int(number)))
    usual = signal.getsignal(number)
    assert train(f"callbacks={__name__}:interrupt") == 128 + number
    assert "rlnn resume run" in capsys.readouterr().err
    assert (checkpoints(), signal.getsignal(number)) == (["checkpoint-64"], usual)
    assert main(["resume", "run"]) == 0
    assert logged() == [32, 64, 96]


def test_a_crash_costs_only_the_steps_since_the_checkpoint():
    assert train("save_steps=32") == 0
    assert checkpoints() == ["checkpoint-64", "checkpoint-96"]
    Path("run/checkpoint-96/checkpoint.json").unlink()  # As a kill in mid-save leaves it.
    with Path("run/training_log.jsonl").open("a") as log:
        log.write('{"steps": 12')
    assert main(["resume", "run", "--steps", "128"]) == 0
    assert logged() == [32, 64, 96, 128]
    assert checkpoints() == ["checkpoint-128", "checkpoint-96"]


def test_a_run_killed_before_its_first_checkpoint_starts_again():
    assert train() == 0
    weights = Path("run/weights.safetensors").read_bytes()
    shutil.rmtree("run/checkpoint-96")
    Path("run/summary.json").unlink()
    assert main(["resume", "run"]) == 0
    assert (logged(), Path("run/weights.safetensors").read_bytes()) == ([32, 64, 96], weights)


def test_the_final_weights_alone_can_be_scored(capsys):
    assert train(algorithm="ppo") == 0
    shutil.rmtree("run/checkpoint-96")
    assert (main(["eval", "run"]), main(["resume", "run"])) == (0, 2)
    out, err = capsys.readouterr()
    assert f"return: {read('run/summary.json')['final_score']:.1f}" in out.splitlines()[-1]
    assert "no checkpoint to resume from" in err


def test_a_nan_names_its_step_and_keeps_the_last_checkpoint(capsys):
    assert train("--env", "toy_envs:SpoilsLate-v0", "--steps", "200", "save_steps=64") == 1
    message = capsys.readouterr().err
    assert "non-finite reward at step 100. The last good checkpoint is run/checkpoint-64" in message
    assert main(["eval", "run"]) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["resume", "run", "--steps", "50"], "--steps is the new total, and run already has 96"),
        (["resume", "run", "hidden=8"], "has shape"),
        (["resume", "run", "--backend", "numpy"], "cannot train"),
        (["resume", "run", "env=CartPole-v0"], "env cannot change"),
        (["plot", "run", "--out", "."], "must be a file that ends in"),
        (["resume", "nowhere"], "nowhere is not a run folder"),
        (["resume", "run/checkpoint-96"], "name the run folder around it"),
        (["plot", "run", "--metric", "los"], "did you mean 'loss'"),
        (["plot", "run", "--out", "none/a.png"], "cannot write none/a.png"),
        (["train", "sac", "--config", "run/config.resolved.json"], "settings of dqn"),
        (["train", "dqn", *RUNS["dqn"], "buffer_size=1e13"], "buffer_size=10000000000000 needs"),
        (["train", "sac", *RUNS["sac"], "--env", "CartPole-v1"], "needs a Box"),
        (["train", "dqn", *RUNS["dqn"], "callbacks=json:Nope"], "cannot load 'json:Nope'"),
    ],
)
def test_bad_input_exits_2_and_changes_nothing(arguments, words, capsys):
    assert train() == 0
    before = snapshot()
    assert main(arguments) == 2
    assert words in capsys.readouterr().err
    assert (snapshot(), os.listdir()) == (before, ["run"])


def test_a_damaged_checkpoint_points_to_the_one_before(capsys):
    assert train("save_steps=32") == 0
    os.truncate(next(Path("run/checkpoint-96").glob("*.safetensors")), 100)
    assert main(["resume", "run"]) == 2
    assert "Move run/checkpoint-96 away to use checkpoint-64" in capsys.readouterr().err


def test_a_newer_run_folder_is_refused(capsys):
    assert train() == 0
    config = Path("run/config.resolved.json")
    config.write_text(json.dumps({**read(config), "format_version": 2}))
    assert main(["eval", "run"]) == 2
    assert "upgrade rlnn" in capsys.readouterr().err


def test_two_processes_cannot_train_in_one_folder(capsys):
    assert train() == 0
    with RunFolder(Path("run")).locked():
        assert main(["resume", "run", "--steps", "128"]) == 2
    assert "another process is training in run" in capsys.readouterr().err


def test_config_prints_settings_that_load_again(capsys):
    Path("a.toml").write_text("tau = 0.5\ngamma = 0.5")
    assert main(["config", "sac", "--config", "a.toml", "gamma=0.25"]) == 0
    Path("a.json").write_text(printed := capsys.readouterr().out)
    assert [read("a.json")[key] for key in ("tau", "gamma", "batch_size")] == [0.5, 0.25, 256]
    assert main(["config", "sac", "--config", "a.json"]) == 0
    assert capsys.readouterr().out == printed


def test_a_runs_own_config_repeats_it():
    assert train("max_grad_norm=none") == 0
    assert main(["train", "dqn", "--config", "run/config.resolved.json", "--out", "twin"]) == 0
    weights = [Path(run, "weights.safetensors").read_bytes() for run in ("run", "twin")]
    assert weights[0] == weights[1]


def test_evaluations_along_the_way_and_tensorboard():
    assert train("eval_steps=64", "tensorboard=true") == 0
    assert [score is not None for score in logged("score")] == [False, True, False]
    (events,) = Path("run/tensorboard").iterdir()
    assert events.read_bytes().count(b"epsilon") == 3


def test_plot_draws_a_panel_for_each_algorithm():
    assert train() == train("--seed", "1", out="b") == train(algorithm="ppo", out="c") == 0
    assert main(["plot", "run", "b", "c", "--metric", "loss"]) == main(["plot", "run"]) == 0
    both, one = (matplotlib.image.imread(path) for path in ("curves.png", "run/curves.png"))
    assert both.shape[1] == 2 * one.shape[1]
    assert (one[..., 2] - one[..., 0] > 0.4).sum() > 200, "the curve is blue"


@pytest.mark.slow
def test_ctrl_c_saves_even_when_it_kills_the_pipe_too():
    command = [sys.executable, "-m", "rlnn_core.cli", "train", "dqn", *RUNS["dqn"], "--out", "run"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as run:
        for piece in iter(run.stdout.read1, b""):
            if b"%|" in piece:
                break
        run.stdout.close()
        run.send_signal(signal.SIGINT)
    assert (run.returncode, len(checkpoints())) == (130, 1)


def test_a_resume_that_diverges_leaves_the_settings_as_they_were():
    assert train(algorithm="sac") == 0
    before = read("run/config.resolved.json")
    assert main(["resume", "run", "--steps", "128", "learning_rate=1e30"]) == 1
    assert read("run/config.resolved.json") == before
    assert main(["resume", "run", "--steps", "128", "auto_entropy=false", "alpha=0.25"]) == 0
    assert logged("alpha")[-1] == 0.25


def test_a_linked_checkpoint_is_never_pruned():
    assert train() == 0
    Path("run/checkpoint-96").rename("archive")
    Path("run/checkpoint-96").symlink_to("../archive")
    assert main(["resume", "run", "--steps", "128", "keep_checkpoints=1"]) == 0
    assert Path("archive/checkpoint.json").exists()
