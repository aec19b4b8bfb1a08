"""The memory of a GRPO update on random weights, beside rlnn's estimate of it.

    python benchmarks/training_memory.py checkpointing
    python benchmarks/training_memory.py estimates
    python benchmarks/training_memory.py 1.5b torch lora.rank=8 activation_checkpointing=true

Each measure has a process of its own. On a CPU it is of resident memory, and on Torch's GPU of the
memory that Torch has reserved.
"""

import ctypes
import json
import resource
import subprocess
import sys
import threading
import time
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil
from commands import BACKENDS, DEVICE, environment
from random_models import Numbers, alternating, hollow_model, rows

from rlnn_core import Completions, GRPOConfig
from rlnn_core.config.sources import merge
from rlnn_core.language.model.memory_estimate import Footprint, Sizes, Work

USUAL = {"batch_size": 1, "gradient_accumulation_steps": 1, "num_generations": 2}
USUAL |= {"max_prompt_length": 768, "max_new_tokens": 256, "quantize_for_rollouts": False}
LONG_ROWS = {"max_prompt_length": 1024, "max_new_tokens": 1024, "micro_batch_tokens": 2048}
TARGET = 0.4


def at_random(model, prompts, sampling, uniform):
    return Completions((uniform * 4096).astype(int).tolist())


def extra_bytes(agent):
    """Of a second update, when the moments exist and all is compiled."""
    if agent.engine.name == "mlx":
        import_module("mlx.core").clear_cache()
    ctypes.CDLL(None).malloc_trim(0)
    process, seen = psutil.Process(), []
    before, done = process.memory_info().rss, threading.Event()

    def watch():
        while not done.wait(0.002):
            seen.append(process.memory_info().rss)

    threading.Thread(target=watch).start()
    agent.step()
    done.set()
    return max(seen) - before


def measure(backend, settings):
    only_trains = settings.pop("only_trains", False)
    config = merge(GRPOConfig(), settings)
    agent = import_module(f"rlnn_{backend}").GRPO(
        config,
        data=rows(8, config.max_prompt_length),
        rewards=[alternating],
        tokenizer=Numbers(),
        sampler=at_random if only_trains else None,
        device=DEVICE,
    )
    start = time.perf_counter()
    assert agent.step()["grad_norm"] > 0
    figures = {"seconds": time.perf_counter() - start, "estimate": agent._footprint.peak}
    figures["peak"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if DEVICE != "cpu" and backend == "torch":
        figures["peak"] = import_module("torch").cuda.max_memory_reserved()
    print(json.dumps(figures | ({"extra": extra_bytes(agent)} if only_trains else {})))


def apart(backend, *arguments):
    command = [sys.executable, __file__, *map(str, arguments)]
    done = subprocess.run(command, env=environment(backend), capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr[-2000:] or f"the process ended with {done.returncode}")
    return json.loads(done.stdout.splitlines()[-1]) if done.stdout else None


def measured(backend, folder, settings):
    return apart(
        backend, "measure", backend, json.dumps({**USUAL, "model_name": folder, **settings})
    )


def checkpointing(folder, backends):
    apart("torch", "write", "24-layer", folder)
    print(f"| Backend | Extra GB | Checkpointed | Share | Peak GB | Estimate |\n{'|---' * 6}|")
    shares = []
    for backend in backends:
        settings = {**LONG_ROWS, "only_trains": True}
        plain, less = (
            measured(backend, folder, {**settings, "activation_checkpointing": x})
            for x in (False, True)
        )
        shares.append(less["extra"] / plain["extra"])
        both = [f"{plain[x] / 1e9:.2f}, {less[x] / 1e9:.2f}" for x in ("peak", "estimate")]
        cells = f"{plain['extra'] / 1e9:.2f} | {less['extra'] / 1e9:.2f} | {shares[-1]:.0%}"
        print(f"| {backend} | {cells} | {' | '.join(both)} |", flush=True)
    return int(max(shares) > TARGET)


def one_update(folder, shape, backend, overrides):
    apart("torch", "write", shape, folder)
    found = measured(backend, folder, dict(x.split("=") for x in overrides))
    peak, estimate = found["peak"] / 1e9, found["estimate"] / 1e9
    print(f"{peak:.2f} GB at the peak, {estimate:.2f} estimated, in {found['seconds']:.0f} s")
    return int(abs(estimate / peak - 1) > 0.25)


def estimates():
    """For Torch in bfloat16, with 64 completions of 1,024 tokens after prompts of as many."""
    recomputes, lora = {"activation_checkpointing": True}, {"lora.rank": 16}
    columns = [({}, 1), (recomputes, 1), (recomputes, 8), (lora, 1), (recomputes | lora, 1)]
    columns += [(recomputes | lora | {"load_in_4bit": True}, 1)]
    for name in ("0.5b", "1.5b", "7b", "32b"):
        model, work = hollow_model(name), Work(1024, 1024, 64, samples=True)
        shapes = {key: tuple(x.shape) for key, x in model.named_parameters()}
        sizes = Sizes.of_shapes(shapes, model.config.to_dict())
        peaks = (
            Footprint(sizes, [], work, merge(GRPOConfig(), own), "torch", True, shards, 0).peak
            for own, shards in columns
        )
        print(f"| {name.upper()} | {' | '.join(f'{x / 1e9:.0f}' for x in peaks)} |")


if __name__ == "__main__":
    work, *rest = sys.argv[1:] or sys.exit(__doc__)
    if work == "measure":
        measure(rest[0], json.loads(rest[1]))
    elif work == "estimates":
        estimates()
    elif work == "write":
        import_module("random_models").write_model(rest[0], Path(rest[1]))
    else:
        with TemporaryDirectory() as scratch:
            if work == "checkpointing":
                sys.exit(checkpointing(scratch, rest or BACKENDS))
            sys.exit(one_update(scratch, work, rest[0], rest[1:]))
