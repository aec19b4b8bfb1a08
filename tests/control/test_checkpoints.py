import json
import re
import resource
import shutil
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from small_learners import CONFIGS, fixed_batches, gap, make

import rlnn_torch
from rlnn_core import CheckpointError, RunFolderError
from rlnn_core.storage.checkpoint import open_checkpoint, write_checkpoint

each_learner = pytest.mark.parametrize("name", CONFIGS)
NEXT_BACKEND = {"torch": "jax", "jax": "mlx", "mlx": "torch"}
EXTRAS = {"PPO": {"normalize_observations": True}, "DQN": {"prioritized": True}}


@each_learner
@pytest.mark.one_backend
def test_a_save_and_a_load_change_nothing(rl, name, tmp_path):
    """5 updates, a save, a load and 6 more are 11 updates, on this backend and on the next."""
    batches = fixed_batches(name, CONFIGS[name], 11)
    straight = make(rl, name, seed=1, settings=EXTRAS.get(name)).learn(64)
    for batch in batches[:5]:
        straight.update(batch)
    straight.save(tmp_path)
    other = import_module(f"rlnn_{NEXT_BACKEND[rl.ENGINE.name]}")
    same, moved = (getattr(each, name).from_checkpoint(tmp_path, seed=2) for each in (rl, other))
    assert gap(straight, moved) == 0
    for agent in (straight, same, moved):
        for batch in batches[5:]:
            agent.update(batch)
            if name != "PPO":
                agent.update()  # From the replay buffer, by the stored random state.
    assert (same.steps, same.updates) == (straight.steps, straight.updates)
    assert gap(straight, same) == 0
    assert gap(straight, moved) < 1e-3


@each_learner
@pytest.mark.slow_on("mlx")
def test_a_load_reaches_code_that_is_already_staged(rl, name, tmp_path):
    agent = make(rl, name).learn(48)
    agent.save(tmp_path)
    outcomes = []
    for _ in range(2):
        agent.load(tmp_path)
        outcomes.append(agent.learn(96).weights())
    assert all(np.array_equal(x, outcomes[1][key]) for key, x in outcomes[0].items())


@each_learner
def test_every_backend_writes_the_same_file(name, tmp_path):
    stored = []
    for backend in NEXT_BACKEND:
        make(import_module(f"rlnn_{backend}"), name).save(tmp_path / backend)
        stored += [path.read_bytes() for path in (tmp_path / backend).glob("*.safetensors")]
    assert stored[0] == stored[1] == stored[2]


@pytest.fixture
def saved(tmp_path):
    make(rlnn_torch, "DQN", seed=5).learn(48).save(tmp_path / "good", notes={"why": [1]})
    return tmp_path / "good"


def test_it_is_safetensors_and_json(saved):
    arrays, manifest = sorted(saved.iterdir())
    assert json.loads(manifest.read_text())["format_version"] == 1
    assert load_file(arrays)["replay.observations"].shape == (48, 4)
    assert arrays.stat().st_mode == manifest.stat().st_mode
    assert make(rlnn_torch, "DQN").load(saved) == {"why": [1]}


def edit(pattern, change):
    def damage(folder):
        (path,) = folder.glob(pattern)
        path.write_bytes(change(path.read_bytes()))

    return damage


DAMAGE = {
    "is cut short": edit("*.safetensors", lambda x: x[:-9]),
    "safetensors is damaged": edit("*.safetensors", lambda x: x[:-1] + bytes([x[-1] ^ 1])),
    "cannot read": lambda folder: next(folder.glob("*.safetensors")).unlink(),
    "is cut short, or is not JSON": edit("*.json", lambda x: x[:200]),
    "json is damaged": edit("*.json", lambda x: x.replace(b'.steps": 48', b'.steps": 49')),
    "format version 9.*upgrade": edit("*.json", lambda x: re.sub(rb'sion": \d', b'sion": 9', x)),
    "not written by rlnn": edit("*.json", lambda x: b'{"global_step": 3}'),
    "is not an rlnn checkpoint": edit("*.json", lambda x: b'{"format_version": 1}'),
    "has no checkpoint.json": shutil.rmtree,
    "checkpoint of sac": lambda folder: make(rlnn_torch, "SAC").save(folder),
    "has shape": lambda folder: make(rlnn_torch, "DQN", "Acrobot-v1").save(folder),
    "activation='tanh'": lambda x: make(rlnn_torch, "DQN", settings={"activation": "tanh"}).save(x),
    "buffer_size=9": lambda x: make(rlnn_torch, "DQN", settings={"buffer_size": 9}).save(x),
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_bad_checkpoint_is_refused_and_changes_nothing(saved, words):
    DAMAGE[words](saved)
    agent = make(rlnn_torch, "DQN")
    with pytest.raises(CheckpointError, match=words) as caught:
        agent.load(saved)
    assert str(saved) in str(caught.value)
    assert (agent.steps, gap(agent, make(rlnn_torch, "DQN"))) == (0, 0)


def test_other_line_endings_do_no_harm(saved):
    edit("*.json", lambda x: b"\xef\xbb\xbf" + x.replace(b"\n", b"\r\n"))(saved)
    assert rlnn_torch.DQN.from_checkpoint(saved).steps == 48


@pytest.mark.parametrize("big", [np.ones(100_000), [1.0] * 100_000], ids=["arrays", "json"])
def test_a_full_disk_leaves_the_last_checkpoint_whole(tmp_path, big):
    write_checkpoint(tmp_path, {}, {"x": np.zeros(1)})
    before, usual = sorted(tmp_path.iterdir()), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, usual[1]))
    try:
        with pytest.raises(RunFolderError, match="cannot write"):
            write_checkpoint(tmp_path, {}, {"x": big})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert sorted(tmp_path.iterdir()) == before
    assert open_checkpoint(tmp_path).state() == {"x": 0}


SAVES_FOR_EVER = """
import itertools, sys, numpy as np
from rlnn_core.storage.checkpoint import write_checkpoint
for n in itertools.count():
    write_checkpoint(sys.argv[1], {}, {"n": n, "x": np.full(500_000, n)})
    print(flush=True)
"""


def test_a_kill_in_mid_save_leaves_a_whole_checkpoint(tmp_path):
    for delay in np.linspace(0, 0.02, 6):
        command = [sys.executable, "-c", SAVES_FOR_EVER, tmp_path]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as saver:
            saver.stdout.readline()
            time.sleep(delay)
            saver.kill()
        state = open_checkpoint(tmp_path).state()
        assert saver.returncode == -signal.SIGKILL
        assert (state["x"] == state["n"]).all()
    Path(tmp_path, "notes.txt").touch()
    write_checkpoint(tmp_path, {}, {})
    assert [path.suffix for path in sorted(tmp_path.iterdir())] == [".safetensors", ".json", ".txt"]
