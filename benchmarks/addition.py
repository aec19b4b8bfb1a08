"""Whether a language model learns to add, or with --tools to use a tool, from the command line.

Run it from the repository's folder.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import BACKENDS, rlnn

EXAMPLES = Path(__file__).parent.parent / "examples"
GRPO_ACCURACY, PPO_GAIN = 0.75, 0.3
TOOL_SUCCESS, TOOL_GAIN = 0.8, 0.3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backends", nargs="*", default=BACKENDS)
    parser.add_argument("--algorithm", choices=["grpo", "token-ppo"], default="grpo")
    parser.add_argument("--tools", action="store_true")
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    print(f"| Backend | Updates | Before | After | Training, s | Whole command, s |\n{'|---' * 6}|")
    config, reached = EXAMPLES / f"{options.algorithm.replace('-', '_')}_addition.toml", True
    config = EXAMPLES / "grpo_tools.toml" if options.tools else config
    for backend in options.backends:
        with TemporaryDirectory() as out:
            start = time.perf_counter()
            rlnn(
                backend, "train", options.algorithm, "--config", config, "--out", out, *options.set
            )
            whole, run = (
                time.perf_counter() - start,
                json.loads(Path(out, "summary.json").read_text()),
            )
        scores = f"{run['initial_score']:.2f} | {run['final_score']:.2f}"
        times = f"{run['train_seconds']:.0f} | {whole:.0f}"
        print(f"| {backend} | {run['steps']} | {scores} | {times} |", flush=True)
        target = GRPO_ACCURACY if options.algorithm == "grpo" else run["initial_score"] + PPO_GAIN
        target = max(TOOL_SUCCESS, run["initial_score"] + TOOL_GAIN) if options.tools else target
        reached &= run["final_score"] >= target
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
