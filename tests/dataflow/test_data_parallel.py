"""Two ranks give the update of one process: with unequal tokens, and with an empty shard."""

import json
import socket
import sys

import numpy as np
import pytest
from isolated import run_isolated
from on_ranks import results

from rlnn_core.ranks import Ranks


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def launch(backend, folder, cwd):
    script, ports = ["-m", "on_ranks", backend, folder], free_ports(2)
    if backend == "jax":
        return run_isolated(sys.executable, *script, cwd=cwd, env={"JAX_NUM_CPU_DEVICES": "2"})
    if backend == "torch":
        local = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={ports[0]}"]
        return run_isolated(sys.executable, "-m", "torch.distributed.run", *local, *script, cwd=cwd)
    (cwd / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    both = 'MLX_RANK=1 "$@" & MLX_RANK=0 "$@" && wait $!'
    command = ["sh", "-c", both, "sh", sys.executable, *script]
    return run_isolated(*command, cwd=cwd, env={"MLX_HOSTFILE": "hosts.json"})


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
