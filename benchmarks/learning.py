"""Whether each learner's defaults learn its standard task, on every backend and three seeds.

Finished runs in --out are kept, so an interrupted benchmark goes on where it was.
"""

import argparse
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

from commands import BACKENDS, rlnn

SEEDS = [0, 1, 2]
TASKS = {
    "sac": ("Pendulum-v1", 20_000, -200),
    "td3": ("Pendulum-v1", 20_000, -200),
    "dqn": ("CartPole-v1", 100_000, 475),
    "ppo": ("Acrobot-v1", 200_000, -100),
}


def final_score(folder, algorithm, backend, seed):
    env, steps, _ = TASKS[algorithm]
    if not (folder / "summary.json").exists():
        shutil.rmtree(folder, ignore_errors=True)
        flags = ["--env", env, "--steps", steps, "--seed", seed, "--out", folder]
        rlnn(backend, "train", algorithm, *flags, f"eval_steps={steps // 10}", threads=1)
    return json.loads((folder / "summary.json").read_text())["final_score"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("algorithms", nargs="*", default=list(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/learning"))
    parser.add_argument("--jobs", type=int, default=1)
    options = parser.parse_args()
    runs = [(a, b, seed) for a in options.algorithms for b in BACKENDS for seed in SEEDS]
    folders = [options.out / "-".join(map(str, run)) for run in runs]
    with ThreadPoolExecutor(options.jobs) as pool:
        scores = pool.map(lambda folder, run: final_score(folder, *run), folders, runs)
        scores = dict(zip(runs, scores, strict=True))
    print(f"| Learner | Task | Steps | Target | {' | '.join(BACKENDS)} |\n{'|---' * 7}|")
    reached = True
    for algorithm in options.algorithms:
        env, steps, target = TASKS[algorithm]
        rows = [[scores[algorithm, backend, seed] for seed in SEEDS] for backend in BACKENDS]
        cells = [f"**{median(row):.0f}** ({', '.join(f'{x:.0f}' for x in row)})" for row in rows]
        print(f"| {algorithm.upper()} | {env} | {steps:,} | {target} | {' | '.join(cells)} |")
        reached &= all(median(row) >= target for row in rows)
    rlnn(None, "plot", *folders, "--metric", "score", "--out", options.out / "learning.png")
    return 0 if reached else 1


if __name__ == "__main__":
    sys.exit(main())
