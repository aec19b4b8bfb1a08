"""One update of SmolLM2-135M-Instruct, with all weights in float32: rlnn against TRL's trainers.

    python benchmarks/language_updates.py grpo trl torch

`grpo` samples 8 answers of at most 192 tokens to a word problem, and `addition` 16 of at most 12.
`sft` and `dpo` take 8 rows, or 4 pairs, of mixed lengths. `trl-rows` is TRL with one row to a pass,
which needs no padding. Each contender has its own process, for its peak memory, and they take
turns. GRPO's ratio is for each sampled token, and its reward gives every group signal, so that
rlnn can skip nothing. On `sft` and `dpo`, `trl` needs over 13 GB.
"""

import argparse
import ctypes
import resource
import subprocess
import sys
import time
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from commands import DEVICE, environment
from timing import ratio

from rlnn_core.config import load_toml_config

CONFIG = load_toml_config(Path(__file__).parent.parent / "examples/grpo_addition.toml")
PROBLEM = (
    "A bakery makes 48 loaves each morning. It sells a third of them to a cafe for $3 each, keeps "
    "4 for its staff, and sells the rest over the counter for $5 each. Flour costs it $35 a day. "
    "How many dollars does the bakery keep in a week of 6 working days? Explain each step."
)
SIZES = {"grpo": (1, 8, 192), "addition": (2, 8, 12), "sft": (8, 1, 0), "dpo": (4, 1, 0)}
"""Prompts in an update, and for GRPO the completions of each and their most tokens."""
MARK = "figures:"
LENGTHS = [1.0]


def said(role, text):
    return [{"role": role, "content": text}]


def rows_of(workload):
    """SFT and DPO have one batch, so that every contender meets the same rows in each turn."""
    rng = np.random.default_rng(0)
    if workload == "addition":
        sums = rng.integers([10, 1], [100, 10], (64, 2)).tolist()
        return [{"prompt": said("user", f"What is {a} + {b}?")} for a, b in sums]
    if workload == "grpo":
        return [{"prompt": said("user", PROBLEM.replace("35", str(x)))} for x in range(20, 84)]

    def text(role, usual):
        count = int(np.clip(rng.lognormal(np.log(usual), 0.8), 4, 400))
        return said(role, " ".join(rng.choice(PROBLEM.split(), count)))

    replies = ["completion"] if workload == "sft" else ["chosen", "rejected"]
    return [
        {"prompt": text("user", 30), **{name: text("assistant", 90) for name in replies}}
        for _ in range(SIZES[workload][0])
    ]


def reward(completion_ids, **_):
    LENGTHS.append(np.mean(list(map(len, completion_ids))))
    return [0.01 * (index % 2) for index in range(len(completion_ids))]


def begin():
    if sys.platform == "linux":  # A process that waits for its turn must leave the others room.
        ctypes.CDLL(None).malloc_trim(0)
    if not sys.stdin.readline():
        sys.exit()
    return time.perf_counter()


def report(start):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\n{MARK}", time.perf_counter() - start, peak, LENGTHS[-1], flush=True)


def serve_rlnn(workload, backend):
    rl, (prompts, copies, most) = import_module(f"rlnn_{backend}"), SIZES[workload]
    parts = {"data": rows_of(workload), "device": "cpu" if backend == "mlx" else DEVICE}
    sizes = {"batch_size": prompts, "gradient_accumulation_steps": 1, "learning_rate": 1e-7}
    if most:
        config = replace(CONFIG, **sizes, num_generations=copies, max_new_tokens=most, rewards=())
        agent = rl.GRPO(config, rewards=[reward], **parts)
    else:
        kind = getattr(rl, f"{workload.upper()}Config")
        config = kind(model_name=CONFIG.model_name, lr_scheduler_type="constant", **sizes)
        agent = getattr(rl, workload.upper())(config, eval_data=parts["data"], **parts)
    while True:
        start = begin()
        assert agent.step()["grad_norm"] > 0
        report(start)


def serve_trl(workload, by_rows):
    import datasets
    import transformers
    import trl

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = begin()

        def on_step_end(self, *_, **__):
            report(self.start)

    prompts, copies, most = SIZES[workload]
    name, rows, parts = "GRPO" if most else workload.upper(), prompts * copies, {}
    own = {"loss_type": "nll"} if workload == "sft" else {}
    if most:
        own = {"num_generations": copies, "max_completion_length": most, "temperature": 1.0}
        parts = {"reward_funcs": reward}
    with TemporaryDirectory() as out:
        settings = getattr(trl, f"{name}Config")(
            out,
            model_init_kwargs={"dtype": "float32"},
            per_device_train_batch_size=1 if by_rows else rows,
            gradient_accumulation_steps=rows if by_rows else 1,
            max_steps=1000,
            learning_rate=1e-7,
            lr_scheduler_type="constant",
            bf16=False,
            use_cpu=DEVICE == "cpu",
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
            **own,
        )
        parts |= {"args": settings, "train_dataset": datasets.Dataset.from_list(rows_of(workload))}
        getattr(trl, f"{name}Trainer")(CONFIG.model_name, callbacks=[Turns()], **parts).train()


def turn(worker):
    print(file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith(MARK):
            return [float(word) for word in line.split()[1:]]
    raise RuntimeError(f"{worker.args} ended")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=SIZES)
    parser.add_argument("contenders", nargs="*", default=["trl", "torch"])
    parser.add_argument("--updates", type=int, default=3, help="after one to warm up")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    workload, (first, *_) = options.workload, options.contenders
    if options.serve and first.startswith("trl"):
        return serve_trl(workload, first == "trl-rows")
    if options.serve:
        return serve_rlnn(workload, first)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        name: subprocess.Popen(
            [sys.executable, __file__, workload, name, "--serve"], env=environment(name), **pipes
        )
        for name in options.contenders
    }
    rounds = [[turn(worker) for worker in workers.values()] for _ in range(options.updates + 1)]
    for worker in workers.values():
        worker.communicate()
    seconds, peaks, lengths = np.array(rounds).T
    each = (seconds / lengths)[:, 1:]
    print(f"| {workload} | First, s | Later, s | Peak GB | Tokens | Against {first} |")
    print("|---" * 6 + "|")
    for index, (name, own) in enumerate(zip(workers, seconds, strict=True)):
        cells = f"{own[0]:.1f} | {np.median(own[1:]):.1f} | {peaks[index, -1]:.1f}"
        cells += f" | {lengths[index, 1:].mean():.0f} | {ratio(each[0], each[index])}"
        print(f"| {name} | {cells} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
