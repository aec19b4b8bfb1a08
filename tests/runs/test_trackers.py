"""The real trackers, offline, where only loopback can be reached."""

import sqlite3
import sys
from contextlib import closing

import pytest
from isolated import run_isolated
from small_runs import DQN

pytestmark = pytest.mark.slow
RLNN = (sys.executable, "-m", "rlnn_core.cli")


def train_and_resume(tracker, folder, **variables):
    variables |= {"HOME": str(folder), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    settings = [f"trackers={tracker}", "tracker_project=trial", "eval_steps=64"]
    run_isolated(*RLNN, "train", "dqn", *DQN, *settings, "--out", "run", cwd=folder, env=variables)
    run_isolated(*RLNN, "resume", "run", "--steps", "128", cwd=folder, env=variables)


def test_wandb_gets_every_record(tmp_path):
    train_and_resume("wandb", tmp_path, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
    first, second = (x.read_bytes() for x in sorted(tmp_path.glob("run/wandb/*run-*/*.wandb")))
    assert (first.count(b"recent_return") >= 3, b"score" in first, b"trial" in first) == (1, 1, 1)
    assert b"loss" in second


def test_trackio_gets_every_record_in_one_run(tmp_path):
    train_and_resume("trackio", tmp_path, TRACKIO_DIR=str(tmp_path / "tracked"))
    with closing(sqlite3.connect(tmp_path / "tracked/trial.db")) as database:
        rows = database.execute("select run_name, step, metrics from metrics").fetchall()
    names, steps, metrics = zip(*rows, strict=True)
    assert (len(set(names)), sorted(steps)) == (1, [32, 64, 96, 128])
    assert sum("score" in str(x) for x in metrics) == 2
