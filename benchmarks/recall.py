"""Whether `rlnn train mrl` learns the recall task with its defaults, on each backend and seed."""

import json
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import BACKENDS, rlnn

SEEDS = [0, 1, 2]


def train(backend, seed):
    with TemporaryDirectory() as out:
        start = time.perf_counter()
        rlnn(backend, "train", "mrl", "--seed", seed, "--out", out, threads=1)
        summary = json.loads(Path(out, "summary.json").read_text())
    return {**summary, "seconds": time.perf_counter() - start}


def main():
    columns = {"initial_score": ".2f", "final_score": ".2f", "exact": ".0%"}
    columns |= {"exact_with_memory_wiped": ".0%", "seconds": ".0f"}
    print("| Backend | Reward before | Reward after | Recall | Memory wiped | Seconds |")
    print("|---" * 6 + "|")
    reached = True
    for backend in sys.argv[1:] or BACKENDS:
        runs = [train(backend, seed) for seed in SEEDS]
        cells = [", ".join(format(run[k], form) for run in runs) for k, form in columns.items()]
        print(f"| {backend} | {' | '.join(cells)} |", flush=True)
        reached &= all(
            x["exact"] >= 0.8 and x["final_score"] - x["initial_score"] >= 0.15 for x in runs
        )
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
