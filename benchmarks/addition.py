"""Whether a language model learns the addition task, through the command line."""

import argparse
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import BACKENDS, rlnn

EXAMPLES = Path(__file__).parent.parent / "examples"
GRPO_ACCURACY, PPO_GAIN = 0.75, 0.3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=BACKENDS)
    parser.add_argument("--algorithm", choices=["grpo", "token-ppo"], default="grpo")
    options = parser.parse_args()
    print(f"| Backend | Updates | Before | After | Training, s | Whole command, s |\n{'|---' * 6}|")
    config, reached = EXAMPLES / f"{options.algorithm.replace('-', '_')}_addition.toml", True
    for backend in options.backends:
        with TemporaryDirectory() as out:
            start = time.perf_counter()
            rlnn(backend, "train", options.algorithm, "--config", config, "--out", out)
            whole, run = (
                time.perf_counter() - start,
                json.loads(Path(out, "summary.json").read_text()),
            )
        scores = f"{run['initial_score']:.2f} | {run['final_score']:.2f}"
        times = f"{run['train_seconds']:.0f} | {whole:.0f}"
        print(f"| {backend} | {run['steps']} | {scores} | {times} |", flush=True)
        target = GRPO_ACCURACY if options.algorithm == "grpo" else run["initial_score"] + PPO_GAIN
        reached &= run["final_score"] >= target
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
