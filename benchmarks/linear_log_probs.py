"""A policy loss and the entropy from hidden states, forward and backward, against full logits.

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
from commands import environment
from timing import ratio

TOKENS, HIDDEN, VOCABULARY = 2048, 576, 49_152
GRADIENTS = 4 * HIDDEN * (TOKENS + VOCABULARY)
ROUNDS = 3
WAYS = {
    "TRL": ("torch", "TRL"),
    "TRL's fused head": ("torch", "TRL, fused"),
    "`linear_policy_loss`, torch": ("torch", "known"),
    "The same, with a frozen head": ("torch", "frozen"),
    "The same, with half padding": ("torch", "half"),
    "`linear_policy_loss`, jax": ("jax", "known"),
    "`linear_policy_loss`, mlx": ("mlx", "known"),
    "`linear_log_probs`, torch": ("torch", "sliced"),
    "`linear_log_probs`, mlx": ("mlx", "sliced"),
    "The three products alone, by oneDNN": ("torch", "products"),
}


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def prepared(backend, way):
    """A function that takes both gradients and waits for them."""
    rl, rng = import_module(f"rlnn_{backend}"), np.random.default_rng(0)
    place = rl.ENGINE.runtime("cpu").asarray
    hidden = place(rng.standard_normal((TOKENS, HIDDEN), "f"))
    weight = place(rng.standard_normal((VOCABULARY, HIDDEN), "f") / 24)
    ids = place(rng.integers(VOCABULARY, size=TOKENS))
    mask = place(np.arange(TOKENS) % 256 < 128) if way == "half" else None
    old, gains = place(np.full(TOKENS, -11.3, "f")), place(rng.standard_normal(TOKENS, "f"))
    trl = import_module("trl.trainer.utils") if way.startswith("TRL") else None
    fused = trl and import_module("trl.kernels.chunked_logprob").ChunkedLogProbFunction

    def loss(hidden, weight, ids, mask):
        if trl is None and way != "sliced":
            options = {"entropy": True, "frozen_head": way == "frozen"}
            value, metrics = rl.linear_policy_loss(hidden, weight, ids, old, gains, mask, **options)
            return value + 0 * metrics["entropy"]
        if trl is None:
            log_probs, entropy = rl.linear_log_probs(hidden, weight, ids, mask, entropy=True)
        elif way == "TRL, fused":
            settings = 1.0, trl._CHUNKED_LOGPROB_CHUNK_SIZE, None, 1.0, ("entropy",)
            log_probs, entropy, *_ = fused.apply(hidden, weight, None, ids, *settings)
        else:
            logits = hidden @ weight.T
            log_probs, entropy = (
                trl.selective_log_softmax(logits, ids),
                trl.entropy_from_logits(logits.detach()),
            )
        shown = rl.ENGINE.stop_gradient(entropy).mean()
        return rl.ppo_policy_loss(log_probs, old, gains, mask) + 0 * shown

    inputs = hidden, weight, ids, mask
    if way == "products":
        from rlnn_torch.kernels.products import product

        return lambda: (product(x := product(hidden, weight), weight.T), product(hidden.T, x.T))
    if backend == "torch":
        import torch

        leaves = hidden.requires_grad_(), hidden if way == "frozen" else weight.requires_grad_()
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
    run, to_numpy = prepared(backend, way), import_module(f"rlnn_{backend}").ENGINE.to_numpy
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # Forgets the peak so far.
    before, start = resident("VmRSS"), time.perf_counter()
    sample = to_numpy(run()[1][:4, :4])
    seconds, extra = (
        time.perf_counter() - start,
        resident("VmHWM") - before - GRADIENTS * (way != "frozen"),
    )
    return seconds, extra / 1e6, sample.tolist()


def measured(backend, way):
    command = [sys.executable, __file__, backend, way]
    return json.loads(subprocess.check_output(command, env=environment(backend)))


def main():
    rounds = [{name: measured(*way) for name, way in WAYS.items()} for _ in range(ROUNDS)]
    seconds, extra = ({k: np.array([x[k][i] for x in rounds]) for k in WAYS} for i in range(2))
    print("| Way | Seconds | Against TRL | Extra MB | Share of TRL's |\n|---|---|---|---|---|")
    for name, (_, way) in WAYS.items():
        if way in ("known", "sliced", "TRL, fused"):
            np.testing.assert_allclose(
                rounds[0][name][2], rounds[0]["TRL"][2], rtol=1e-3, atol=1e-8
            )
        speed, memory = ratio(seconds["TRL"], seconds[name]), np.median(extra[name])
        share = memory / np.median(extra["TRL"])
        print(
            f"| {name} | {np.median(seconds[name]):.2f} | {speed} | {memory:,.0f} | {share:.0%} |"
        )


if __name__ == "__main__":
    print(json.dumps(measure(*sys.argv[1:]))) if sys.argv[1:] else main()
