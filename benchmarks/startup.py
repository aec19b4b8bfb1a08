"""Seconds to start: the median of fresh processes, with bytecode and kernels cached."""

import os
import subprocess
import sys
import time
from statistics import median

FRAMEWORKS = {"torch": "torch", "jax": "jax", "mlx": "mlx.core"}
TIMED = (
    "from time import perf_counter as now; {before}; start = now(); {timed}; print(now() - start)"
)
VARIABLES = {k: x for k, x in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}


def run(*arguments):
    return subprocess.check_output([sys.executable, *arguments], env=VARIABLES)


def whole(*arguments):
    start = time.perf_counter()
    run(*arguments)
    return time.perf_counter() - start


def part(before, timed):
    return float(run("-c", TIMED.format(before=before, timed=timed)))


def row(what, measure, *arguments):
    _, *times = (measure(*arguments) for _ in range(6))
    print(f"| {what} | {median(times):.2f} |", flush=True)


if __name__ == "__main__":
    print("| What | Seconds |\n|---|---|")
    row("`rlnn --help`", whole, "-m", "rlnn_core.cli", "--help")
    for backend, module in FRAMEWORKS.items():
        row(
            f"`import rlnn_{backend}`, after `{module}`",
            part,
            f"import {module}",
            f"import rlnn_{backend}",
        )
        arrays = (
            f"import rlnn_{backend} as rl; x = rl.TensorData.ones((8, 128)).to_native('{backend}')"
        )
        row(
            f"The first `gae` on {backend}",
            part,
            f"{arrays}; flags = x > 1",
            "rl.gae(x, x, x, terminated=flags)",
        )
