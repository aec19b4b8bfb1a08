"""One GRPO update on the addition task: rlnn against TRL's GRPOTrainer.

Each contender has its own process, for its peak memory, and they take turns. The reward adds a
small tie-break, so that every group has signal and rlnn can skip nothing.
"""

import argparse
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
from rlnn_core.language.rewards.answers import same_number

CONFIG = load_toml_config(Path(__file__).parent.parent / "examples/grpo_addition.toml")
SUMS = np.random.default_rng(0).integers([10, 1], [100, 10], (64, 2)).tolist()
ROWS = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}?"}], "answer": str(a + b)}
    for a, b in SUMS
]
MARK = "figures:"
LENGTHS = []


def reward(completions, answer, completion_ids, **_):
    LENGTHS.append(np.mean(list(map(len, completion_ids))))
    right = [same_number(c[0]["content"], a) for c, a in zip(completions, answer, strict=True)]
    return [score + 0.01 * (index % 2) for index, score in enumerate(right)]


def begin():
    if not sys.stdin.readline():
        sys.exit()
    return time.perf_counter()


def report(start):
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"\n{MARK}", time.perf_counter() - start, peak, LENGTHS[-1], flush=True)


def serve_rlnn(backend):
    config = replace(CONFIG, max_updates=0)
    agent = import_module(f"rlnn_{backend}").GRPO(
        config, data=ROWS, rewards=[reward], device="cpu" if backend == "mlx" else DEVICE
    )
    while True:
        start = begin()
        assert agent.step()["signal_fraction"] == 1
        report(start)


def serve_trl():
    import datasets
    import transformers
    import trl

    class Turns(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            self.start = begin()

        def on_step_end(self, *_, **__):
            report(self.start)

    with TemporaryDirectory() as out:
        settings = trl.GRPOConfig(
            out,
            model_init_kwargs={"dtype": "float32"},
            per_device_train_batch_size=CONFIG.batch_size * CONFIG.num_generations,
            num_generations=CONFIG.num_generations,
            max_completion_length=CONFIG.max_new_tokens,
            temperature=CONFIG.temperature,
            learning_rate=CONFIG.learning_rate,
            lr_scheduler_type="constant",
            max_grad_norm=CONFIG.max_grad_norm,
            beta=0.0,
            bf16=False,
            use_cpu=DEVICE == "cpu",
            gradient_checkpointing=False,
            save_strategy="no",
            report_to=[],
        )
        data = datasets.Dataset.from_list(ROWS)
        trl.GRPOTrainer(CONFIG.model_name, reward, settings, data, callbacks=[Turns()]).train()


def turn(worker):
    print(file=worker.stdin, flush=True)
    for line in worker.stdout:
        if line.startswith(MARK):
            return [float(word) for word in line.split()[1:]]
    raise RuntimeError(f"{worker.args} ended")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("contenders", nargs="*", default=["trl", "torch"], help="or jax, mlx")
    parser.add_argument("--updates", type=int, default=5, help="after one to warm up")
    parser.add_argument("--serve", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.serve:
        (name,) = options.contenders
        return serve_trl() if name == "trl" else serve_rlnn(name)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = {
        name: subprocess.Popen(
            [sys.executable, __file__, name, "--serve"], env=environment(name), **pipes
        )
        for name in options.contenders
    }
    rounds = [[turn(worker) for worker in workers.values()] for _ in range(options.updates + 1)]
    for worker in workers.values():
        worker.communicate()
    seconds, peaks, lengths = np.array(rounds)[1:].T
    print(f"| | Seconds | Peak GB | Tokens a completion | Against {options.contenders[0]} |")
    print("|---" * 5 + "|")
    for name, own, peak, length in zip(workers, seconds, peaks, lengths, strict=True):
        cells = f"{np.median(own):.1f} | {peak[-1]:.1f} | {length.mean():.1f}"
        print(f"| {name} | {cells} | {ratio(seconds[0], own)} |")
    return 0


if __name__ == "__main__":
    sys.exit(main())
