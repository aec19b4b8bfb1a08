"""All that should run on a GPU, in one command that stops on time and writes as it goes.

    python benchmarks/on_gpu.py OUT [--minutes 8]
    DEVICE=cpu python benchmarks/on_gpu.py OUT --rehearse

The checks run side by side, on 16 cores. The timings follow one at a time, so that each has the
device to itself. OUT gains a log for each, the conformance reports, and `summary.json`.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DEVICE = os.environ.get("DEVICE", "cuda")
CHECKS_SHARE = 0.6


def jobs(out, rehearsing):
    """The checks, and the timings in their order of worth."""
    few = ["--select", "linear_policy_loss", "--examples", "1"] * rehearsing
    checks = {
        f"conform-{name}": [
            *("-m", "rlnn_core.cli", "conform", name, "--device", DEVICE, *few),
            *("--workers", "1" if rehearsing else str(workers), "--json", out / f"{name}.json"),
        ]
        for name, workers in (("torch", 5), ("jax", 8))
    }
    checks["tests"] = ["-m", "pytest", "-q", "--noconftest", "tests/apart/test_gpu.py"]
    checks["tests"] += ["--collect-only"] if rehearsing else ["--numprocesses", "3"]
    memory = "benchmarks/training_memory.py"
    saving = ["torch", "lora.rank=16", "activation_checkpointing=true"]
    if rehearsing:
        short = ["max_prompt_length=8", "max_new_tokens=4"]
        return checks, {"memory": [memory, "24-layer", *saving, *short]}
    return checks, {
        "loss": ["benchmarks/gpu_loss.py"],
        "gae": ["benchmarks/gpu_gae.py"],
        "ppo-4096": ["benchmarks/classic_control.py", "gymnax-4096", "--only", "jax"],
        "memory-1.5b": [memory, "1.5b", *saving],
        "memory-7b": [memory, "7b", *saving],
    }


def side_by_side(commands, out, deadline, summary):
    variables = {"DEVICE": DEVICE, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    variables |= {"RLNN_TRITON": "1", "PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    paths = [ROOT, ROOT / "conformance", ROOT / "tests/support", os.environ.get("PYTHONPATH", ROOT)]
    variables["PYTHONPATH"] = os.pathsep.join(map(str, paths))
    start, running = time.monotonic(), {}
    for name, command in commands.items():
        with (out / f"{name}.log").open("w") as log:
            running[name] = subprocess.Popen(
                [sys.executable, *command],
                cwd=ROOT,
                env={**os.environ, **variables},
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
    for name, process in running.items():
        try:
            status = process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            status = "out of time"
        summary[name] = {"status": status, "seconds": round(time.monotonic() - start)}
        (out / "summary.json").write_text(json.dumps(summary, indent=2))
        print(name, summary[name], flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--rehearse", action="store_true", help="a little of it, for a CPU")
    options = parser.parse_args()
    (out := options.out.resolve()).mkdir(parents=True, exist_ok=True)
    (checks, timings), summary = jobs(out, options.rehearse), {}
    start, seconds = time.monotonic(), 60 * options.minutes
    side_by_side(checks, out, start + CHECKS_SHARE * seconds, summary)
    for name, command in timings.items():
        side_by_side({name: command}, out, start + seconds, summary)
    return int(any(x["status"] for x in summary.values()))


if __name__ == "__main__":
    sys.exit(main())
