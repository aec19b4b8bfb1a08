"""Runs through the command line, at their smallest."""

import json
from pathlib import Path

from tiny_models import ROWS

from rlnn_core.cli.main import main

DQN = [
    *("--env", "CartPole-v1", "--backend", "torch", "hidden=16", "eval_episodes=1"),
    *("learning_starts=32", "batch_size=16", "log_steps=32", "--steps", "96"),
]
GRPO = [
    *("--backend", "torch", "num_generations=2", "gradient_accumulation_steps=1", "--steps", "2"),
    *("max_new_tokens=4", "eval_max_new_tokens=4", "learning_rate=1e-3", "rewards=numeric"),
]


def dqn(*extra, out="run"):
    return main(["train", "dqn", *DQN, "--out", out, *extra])


def grpo(model, *extra, rows=ROWS):
    write_rows(rows)
    return main(
        ["train", "grpo", *GRPO, f"model_name={model}", "data=rows.jsonl", "--out", "run", *extra]
    )


def write_rows(rows):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def checkpoints(run="run"):
    return sorted(path.name for path in Path(run).glob("checkpoint-*"))


def edit_config(**changes):
    path = Path("run/config.resolved.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))
