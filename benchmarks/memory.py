"""Resident memory over a run of ten times the usual length, with its log and checkpoints.

The networks are small and each step feeds eight environments, so that the runs are quick.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import BACKENDS, rlnn

TASKS = {
    "sac": ("Pendulum-v1", 20_000),
    "td3": ("Pendulum-v1", 20_000),
    "dqn": ("CartPole-v1", 100_000),
    "ppo": ("CartPole-v1", 100_000),
}
SMALL = ["hidden=32", "buffer_size=10000", "batch_size=32", "num_envs=8"]
SETTINGS = {
    "sac": SMALL,
    "td3": SMALL,
    "dqn": [*SMALL, "prioritized=true"],
    "ppo": ["epochs=1", "normalize_observations=true"],
}
PROBE = Path(__file__).resolve().with_name("memory_probe.py")
ALLOWED_GROWTH = 0.02


def megabytes(algorithm, backend):
    """After the usual length, by which the buffer is full, and at the end."""
    env, usual = TASKS[algorithm]
    with TemporaryDirectory() as out:
        settings = [*SETTINGS[algorithm], f"callbacks={PROBE}:record_memory"]
        flags = ["--env", env, "--steps", 10 * usual, "--out", out]
        rlnn(backend, "train", algorithm, *flags, *settings, threads=1)
        log = list(map(json.loads, Path(out, "training_log.jsonl").read_text().splitlines()))
    return next(x for x in log if x["steps"] > usual)["megabytes"], log[-1]["megabytes"]


def main():
    print(f"| Learner | Steps | {' | '.join(BACKENDS)} |\n{'|---' * 5}|")
    flat = True
    for algorithm in sys.argv[1:] or TASKS:
        pairs = [megabytes(algorithm, backend) for backend in BACKENDS]
        cells = " | ".join(f"{early:.0f} to {late:.0f}" for early, late in pairs)
        print(f"| {algorithm.upper()} | {10 * TASKS[algorithm][1]:,} | {cells} |", flush=True)
        flat &= all(late < early * (1 + ALLOWED_GROWTH) for early, late in pairs)
    return 0 if flat else 1


if __name__ == "__main__":
    sys.exit(main())
