"""PPO on real environments, three seeds each, beside the published returns.

    python benchmarks/published_returns.py [TASK ...] [--out DIR] [--jobs N] [--png FILE]

It needs tests/requirements.txt. Run again on the same folder, it goes on where it stopped.
It exits with 1 if a median misses its target.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from statistics import median
from typing import NamedTuple

import numpy as np
from commands import environment
from matplotlib.figure import Figure

EVERY = ("torch", "jax", "mlx")
MUJOCO, MEMORY = "--recipe mujoco", "--recipe memory --steps 400000"


class Task(NamedTuple):
    env: str
    settings: str
    backends: tuple[str, ...]
    target: float | None
    published: tuple[str, float, float] | None = None
    """Its source, mean and standard deviation."""
    figure: str = "greedy"
    """What the target is for. CleanRL's figures are returns in training."""


TASKS = {
    "hopper": Task("Hopper-v4", MUJOCO, ("jax",), 2111, ("CleanRL", 2383, 272), "training"),
    "walker": Task("Walker2d-v4", MUJOCO, ("jax",), 1716, ("CleanRL", 2288, 572), "training"),
    "cheetah": Task("HalfCheetah-v4", MUJOCO, ("jax",), 1397, ("CleanRL", 1443, 46), "training"),
    "taxi": Task("Taxi-v4", "action_mask=true --steps 300000", EVERY, 5),
    "doorkey": Task("MiniGrid-DoorKey-5x5-v0", "--recipe minigrid", EVERY, 0.9, ("Zoo", 0.96, 0)),
    "memory": Task("popgym-RepeatPreviousEasy-v0", MEMORY, ("jax",), 0.9),
    "no-memory": Task("popgym-RepeatPreviousEasy-v0", f"{MEMORY} network=mlp", ("jax",), None),
    "cartpole": Task("gymnax/CartPole-v1", "", ("jax",), 475),
    "acrobot": Task("gymnax/Acrobot-v1", "", ("jax",), -100),
}


def sweep(task, backend, folder, jobs):
    command = [sys.executable, "-m", "rlnn_core.cli", "sweep", "ppo", "--env", task.env]
    command += [*task.settings.split(), "--backend", backend, "--jobs", str(jobs), "--out", folder]
    subprocess.run(command, env=environment(backend), check=True, stdout=sys.stderr)
    return [read(path.parent) for path in sorted(folder.glob("*/summary.json"))]


def read(run):
    lines = map(json.loads, (run / "training_log.jsonl").read_text().splitlines())
    curve = np.array(
        [(x["steps"], x["recent_return"]) for x in lines if x["recent_return"] is not None]
    )
    summary = json.loads((run / "summary.json").read_text())
    ends = {"training": curve[-1, 1], "greedy": summary["final_score"]}
    return {"curve": curve, "seconds": summary["train_seconds"], **ends}


def draw(results, path):
    panels = list(dict.fromkeys(TASKS[name].env for name, _ in results))
    figure = Figure(figsize=(13, 3 * -(-len(panels) // 4)), layout="constrained")
    axes = {x: figure.add_subplot(-(-len(panels) // 4), 4, at + 1) for at, x in enumerate(panels)}
    for (name, backend), runs in results.items():
        task, steps = TASKS[name], runs[0]["curve"][:, 0]
        table, panel = [np.interp(steps, *run["curve"].T) for run in runs], axes[task.env]
        label = {"memory": "GRU", "no-memory": "MLP"}.get(name, backend)
        (line,) = panel.plot(steps, np.median(table, 0), label=label, linewidth=1.2)
        band = np.min(table, 0), np.max(table, 0)
        panel.fill_between(steps, *band, color=line.get_color(), alpha=0.15, linewidth=0)
        if task.published and backend == task.backends[-1]:
            source, mean, deviation = task.published
            panel.axhline(mean, color="black", linestyle="--", linewidth=1, label=source)
            panel.axhspan(mean - deviation, mean + deviation, color="black", alpha=0.08)
    for env, panel in axes.items():
        panel.set(title=env, xlabel="steps", ylabel="return in training")
        panel.ticklabel_format(axis="x", scilimits=(0, 0))
        panel.grid(alpha=0.3)
        panel.legend(fontsize="small")
    figure.savefig(path, dpi=90)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", nargs="*", help=", ".join(TASKS))
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    parser.add_argument("--png", type=Path)
    arguments, results, missed = parser.parse_args(), {}, False
    for name in arguments.tasks or TASKS:
        task = TASKS[name]
        for backend in task.backends:
            folder = arguments.out / f"{name}-{backend}"
            results[name, backend] = runs = sweep(task, backend, folder, arguments.jobs)
            medians = {x: median(run[x] for run in runs) for x in ("training", "greedy", "seconds")}
            short = task.target is not None and float(medians[task.figure]) < task.target
            missed |= short
            shown = ", ".join(f"{key} {x:.4g}" for key, x in medians.items())
            seeds = ", ".join(f"{run[task.figure]:.4g}" for run in runs)
            print(
                f"{name} on {backend}: {shown}; {task.figure} by seed {seeds}" + " MISSED" * short,
                flush=True,
            )
    if arguments.png:
        draw(results, arguments.png)
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
