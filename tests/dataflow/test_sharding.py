"""Two processes that each hold half of the state give the update of one."""

import json
import os
import signal
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from launching import on_two_ranks
from on_shards import main_learner, results
from post_training import gap
from tiny_models import ROWS, grpo

from rlnn_core import BackendError, ConfigError, GRPOConfig, SFTConfig
from rlnn_core.ranks import launcher, rank_timeout
from rlnn_core.storage.tensors import mapped

SHARDING = pytest.mark.parametrize(("backend", "other"), [("torch", "jax"), ("jax", "mlx")])


@pytest.mark.slow
@SHARDING
def test_two_shards_give_the_single_process_update(backend, other, tiny, tmp_path):
    rl, folder = import_module(f"rlnn_{backend}"), tiny("qwen2")
    on_two_ranks(backend, "-m", "on_shards", backend, "compare", folder, cwd=tmp_path)
    alone, exporting = results(rl, folder, False)
    assert min(alone[name][-5] for name in alone if name.endswith("_metrics")) > 0.01
    for rank in range(2):
        together = dict(np.load(tmp_path / f"rank{rank}.npz"))
        assert 0.5 <= together.pop("held") < 0.6
        assert set(together) == set(alone)
        for name, expected in alone.items():
            # Adam turns the rounding of a gradient that should be 0 into a whole step.
            if not name.startswith("weights.") or "k_proj.bias" not in name:
                np.testing.assert_allclose(together[name], expected, 1e-5, 1e-5, err_msg=name)

    for name, kind in (("grpo", "grpo"), ("lora",) * 2, ("RewardModel",) * 2, ("adapter", "lora")):
        exporting[kind].export(tmp_path / name, adapter=name == "adapter")
        for path in (tmp_path / name).iterdir():
            twin = tmp_path / "exported" / name / path.name
            if path.suffix == ".safetensors":
                assert gap(mapped(path, OSError)[1], mapped(twin, OSError)[1]) < 3e-4
            else:
                assert path.read_bytes() == twin.read_bytes()

    manifest = json.loads((tmp_path / "saved/checkpoint.json").read_text())
    sizes = [file["bytes"] for file in manifest["arrays"]["files"]]
    assert (manifest["format_version"], len(sizes)) == (2, 2)
    assert max(sizes) < 0.6 * sum(sizes)
    resumed = main_learner(import_module(f"rlnn_{other}"), folder, False)
    resumed.load(tmp_path / "saved")
    assert gap(resumed.weights(), {k: together[f"weights.{k}"] for k in resumed.weights()}) == 0
    expected = exporting["grpo"].step()["grad_norm"]
    assert resumed.step()["grad_norm"] == pytest.approx(expected, rel=1e-3)


@pytest.mark.slow
@SHARDING
def test_a_rank_that_dies_in_a_save_leaves_the_last_checkpoint(backend, other, tiny, tmp_path):
    script = "-m", "on_shards", backend, "die_in_a_save", tiny()
    on_two_ranks(backend, *script, cwd=tmp_path, status=None)
    resumed = main_learner(import_module(f"rlnn_{other}"), tiny(), False)
    resumed.load(tmp_path / "saved")
    assert resumed.updates == 1
    resumed.save(tmp_path / "saved")
    assert len(list((tmp_path / "saved").iterdir())) == 2


def signals_in_the_third_update(completions, trainer_state):
    if (trainer_state.global_step, launcher()[1]) == (2, 1) and not Path("signalled").exists():
        Path("signalled").touch()
        os.kill(os.getpid(), signal.SIGTERM)
        signal.pause()  # For ever, unless the signal has ended the update.
    return [len(text) for text in completions]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["torch", "jax"])
def test_a_signal_saves_without_finishing_the_update(backend, tiny, tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(ROWS))
    settings = [f"model_name={tiny()}", "data=rows.json", "shard=true", "num_generations=2"]
    settings += ["max_new_tokens=3", "eval_max_new_tokens=2", "steps=4"]
    settings += [f"rewards={__file__}:signals_in_the_third_update"]
    command = "-m", "rlnn_core.cli"
    train = "train", "grpo", "--out", "run", *settings
    assert "saved at update 2" in on_two_ranks(backend, *command, *train, cwd=tmp_path, status=None)
    on_two_ranks(backend, *command, "resume", "run", cwd=tmp_path)
    log = (tmp_path / "run/training_log.jsonl").read_text().splitlines()
    assert [json.loads(line)["steps"] for line in log] == [1, 2, 3, 4]
    assert (tmp_path / "run/model/model.safetensors").exists()


def test_what_cannot_be_sharded_is_refused(tiny, caplog):
    with pytest.raises(BackendError, match="shard=true needs torch or jax; on mlx"):
        grpo(import_module("rlnn_mlx"), tiny(), {"shard": True})
    with pytest.raises(ConfigError, match="shard needs use_compile"):
        grpo(import_module("rlnn_jax"), tiny(), {"shard": True, "use_compile": False})
    with pytest.raises(ConfigError, match="shard and load_in_4bit"):
        SFTConfig(shard=True, load_in_4bit=True)
    with pytest.raises(ConfigError, match="shard and executor='ray'"):
        GRPOConfig(shard=True, executor="ray")
    grpo(import_module("rlnn_torch"), tiny(), {"shard": True}).step()
    assert "only one device" in caplog.text


def test_a_launcher_whose_ranks_mlx_cannot_find_is_an_error(monkeypatch):
    import rlnn_mlx as rl

    runtime = rl.ENGINE.runtime()
    assert runtime.parallel().ranks.size == 1
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setenv("OMPI_COMM_WORLD_RANK", "1")
    assert launcher() is None
    monkeypatch.setenv("MLX_MPI_LIBNAME", "libmissing.so")
    assert launcher() == ("mlx", 1)
    with pytest.raises(rl.WorkerError, match="each would train alone"):
        runtime.parallel()


def test_torch_ranks_wait_long_and_keep_off_a_macs_gpu(monkeypatch):
    from rlnn_torch import ranks

    asked = []
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(ranks, "TorchRanks", object)
    monkeypatch.setattr(ranks.atexit, "register", id)
    monkeypatch.setattr(
        ranks.distributed, "init_process_group", lambda *x, timeout: asked.append((*x, timeout))
    )
    assert ranks.joined("mps")[1] == "cpu"
    assert [(kind, wait.total_seconds()) for kind, wait in asked] == [("gloo", 7200)]
    monkeypatch.setenv("RLNN_RANK_TIMEOUT", "2h")
    with pytest.raises(ConfigError, match="RLNN_RANK_TIMEOUT must be a whole number"):
        rank_timeout()
