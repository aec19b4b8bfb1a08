"""Two ranks give the update of one process: with unequal tokens, and with an empty shard."""

import json
import sys

import numpy as np
import pytest
from isolated import run_isolated
from launching import on_two_ranks
from on_ranks import results

from rlnn_core.ranks import Ranks


def launch(backend, folder, cwd):
    script = ["-m", "on_ranks", backend, folder]
    if backend == "jax":
        return run_isolated(sys.executable, *script, cwd=cwd, env={"JAX_NUM_CPU_DEVICES": "2"})
    return on_two_ranks(backend, *script, cwd=cwd)


@pytest.mark.slow
def test_two_ranks_give_the_single_process_update(rl, tiny, tmp_path):
    backend = rl.ENGINE.name
    output, (alone, _) = launch(backend, tiny(), tmp_path), results(rl, tiny(), False)
    assert min(row[1] for row in alone["grpo_metrics"]) > 0.1
    for rank in range(1 if backend == "jax" else 2):
        together = np.load(tmp_path / f"rank{rank}.npz")
        assert set(together) == set(alone)
        for name, expected in alone.items():
            np.testing.assert_allclose(together[name], expected, rtol=1e-5, atol=1e-5, err_msg=name)
    if backend != "jax":
        log = (tmp_path / "run/training_log.jsonl").read_text().splitlines()
        assert [json.loads(line)["steps"] for line in log] == [32, 64, 96]
        assert output.count("Evaluation return") == 2


@pytest.mark.parametrize("sizes", [[], [5], [9, 1, 1, 1], [1] * 3, [1] * 7])
def test_shares_cover_every_row_once(sizes):
    shares = []
    for rank in range(3):
        ranks = Ranks()
        ranks.rank, ranks.size = rank, 3
        shares.append(list(range(len(sizes)))[ranks.share(sizes)])
    assert [row for share in shares for row in share] == list(range(len(sizes)))
    assert all(shares) or len(set(sizes)) > 1 or len(sizes) < 3
