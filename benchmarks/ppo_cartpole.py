"""Whether PPO's defaults solve CartPole-v1 on every backend and seed, through the command line."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from commands import BACKENDS, rlnn

SEEDS, TARGET = [0, 1, 2], 475
LOSSES = ["loss", "policy_loss", "value_loss"]


def train(backend, seed):
    """The run's summary, and the log of its first update."""
    with TemporaryDirectory() as out:
        rlnn(backend, "train", "ppo", "--env", "CartPole-v1", "--seed", seed, "--out", out)
        first_update = Path(out, "training_log.jsonl").read_text().splitlines()[0]
        return json.loads(Path(out, "summary.json").read_text()), json.loads(first_update)


def main():
    runs = {backend: [train(backend, seed) for seed in SEEDS] for backend in BACKENDS}
    print("| Backend | Return before | Return after |\n|---|---|---|")
    for backend, results in runs.items():
        cells = [
            ", ".join(f"{summary[key]:.0f}" for summary, _ in results)
            for key in ("initial_score", "final_score")
        ]
        print(f"| {backend} | {' | '.join(cells)} |")
    gap = max(
        abs(first[name] - reference[name])
        for results in runs.values()
        for (_, first), (_, reference) in zip(results, runs[BACKENDS[0]], strict=True)
        for name in LOSSES
    )
    print(f"\nLargest gap from {BACKENDS[0]} in the first update's losses: {gap:.1e}")
    solved = all(s["final_score"] >= TARGET for results in runs.values() for s, _ in results)
    return 0 if solved else 1


if __name__ == "__main__":
    sys.exit(main())
