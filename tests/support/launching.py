"""Two ranks over loopback, started as each backend's users start them."""

import json
import socket
import sys

from isolated import run_isolated


def free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports


def on_two_ranks(backend, *script, cwd, status=0):
    ports = free_ports(2)
    if backend == "torch":
        local = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={ports[0]}"]
        command = [sys.executable, "-m", "torch.distributed.run", *local, *script]
        return run_isolated(*command, cwd=cwd, status=status)
    if backend == "jax":
        rank = "JAX_PROCESS_ID"
        env = {"JAX_NUM_PROCESSES": "2", "JAX_COORDINATOR_ADDRESS": f"127.0.0.1:{ports[0]}"}
    else:
        rank, env = "MLX_RANK", {"MLX_HOSTFILE": "hosts.json"}
        (cwd / "hosts.json").write_text(json.dumps([[f"127.0.0.1:{port}"] for port in ports]))
    both = f'{rank}=1 "$@" & {rank}=0 "$@" && wait $!'
    return run_isolated(
        "sh", "-c", both, "sh", sys.executable, *script, cwd=cwd, env=env, status=status
    )
