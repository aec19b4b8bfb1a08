"""Whether a language model learns the addition task, through the command line."""

import argparse
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import BACKENDS, rlnn

EXAMPLES = Path(__file__).parent.parent / "examples"
TARGET = 0.75


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=BACKENDS)
    options = parser.parse_args()
    print(f"| Backend | Updates | Before | After | Training, s | Whole command, s |\n{'|---' * 6}|")
    reached = True
    for backend in options.backends:
        with TemporaryDirectory() as out:
            start = time.perf_counter()
            rlnn(
                backend, "train", "grpo", "--config", EXAMPLES / "grpo_addition.toml", "--out", out
            )
            whole, run = (
                time.perf_counter() - start,
                json.loads(Path(out, "summary.json").read_text()),
            )
        scores = f"{run['initial_score']:.2f} | {run['final_score']:.2f}"
        times = f"{run['train_seconds']:.0f} | {whole:.0f}"
        print(f"| {backend} | {run['steps']} | {scores} | {times} |", flush=True)
        reached &= run["final_score"] >= TARGET
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
