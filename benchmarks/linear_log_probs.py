"""Log-probs and entropy from hidden states, forward and backward: sliced against full logits.

Each figure has a fresh process, since memory that an earlier call freed would hide part of a peak.
Extra memory is the rise in resident memory, less the returned gradients. It needs Linux.
"""

import ctypes
import json
import re
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import numpy as np
from commands import BACKENDS, environment

TOKENS, HIDDEN, VOCABULARY = 2048, 576, 49_152
GRADIENTS = 4 * HIDDEN * (TOKENS + VOCABULARY)
TARGET = 0.15


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def prepared(backend, way):
    """A function that takes both gradients and waits for them."""
    rl, rng = import_module(f"rlnn_{backend}"), np.random.default_rng(0)
    hidden = rl.ENGINE.from_numpy(rng.standard_normal((TOKENS, HIDDEN), "f"))
    weight = rl.ENGINE.from_numpy(rng.standard_normal((VOCABULARY, HIDDEN), "f") / 24)
    ids = rl.ENGINE.from_numpy(rng.integers(VOCABULARY, size=TOKENS))
    mask = rl.ENGINE.from_numpy(np.arange(TOKENS) % 256 < 128) if way == "half masked" else None

    def loss(hidden, weight, ids, mask):
        if way == "full":
            xp, table = rl.ENGINE.xp, rl.ENGINE.log_softmax(hidden @ weight.T)
            chosen = xp.take_along_axis(table, ids[:, None], axis=1)[:, 0]
            return (chosen - 0.01 * (xp.exp(table) * table).sum(1)).mean()
        log_probs, entropy = rl.linear_log_probs(hidden, weight, ids, mask, entropy=True)
        return (log_probs + 0.01 * entropy).mean()

    inputs = hidden, weight, ids, mask
    if backend == "torch":
        import torch

        leaves = hidden.requires_grad_(), weight.requires_grad_()
        return lambda: torch.autograd.grad(loss(*inputs), leaves)
    if backend == "jax":
        import jax

        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*inputs).compile()
        return lambda: jax.block_until_ready(compiled(*inputs))
    import mlx.core as mx

    def run():
        mx.eval(gradients := mx.grad(loss, (0, 1))(*inputs))
        return gradients

    return run


def measure(backend, way):
    run = prepared(backend, way)
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = resident("VmRSS"), time.perf_counter()
    gradients = run()
    seconds, extra = time.perf_counter() - start, resident("VmHWM") - before - GRADIENTS
    sample = import_module(f"rlnn_{backend}").ENGINE.to_numpy(gradients[1][:4, :4])
    return seconds, extra / 1e6, sample.tolist()


def measured(backend, way):
    command = [sys.executable, __file__, "--one", backend, way]
    return json.loads(subprocess.check_output(command, env=environment(backend)))


def main():
    if sys.argv[1:2] == ["--one"]:
        return print(json.dumps(measure(*sys.argv[2:])))
    print("| Backend | Full logits | `linear_log_probs` | Share of the memory | Half masked |")
    print("|---" * 5 + "|")
    shares = []
    for backend in sys.argv[1:] or BACKENDS:
        full, sliced, half = (measured(backend, way) for way in ("full", "sliced", "half masked"))
        np.testing.assert_allclose(sliced[2], full[2], rtol=1e-3, atol=1e-9)
        shares.append(sliced[1] / full[1])
        cells = [f"{seconds:.1f} s, {extra:,.0f} MB" for seconds, extra, _ in (full, sliced, half)]
        print(
            f"| {backend} | {cells[0]} | {cells[1]} | {shares[-1]:.1%} | {cells[2]} |", flush=True
        )
    return 0 if max(shares) <= TARGET else 1


if __name__ == "__main__":
    sys.exit(main())
