"""Sampling 256 tokens in each of 8 and 64 rows from SmolLM2-135M-Instruct, in float32.

    python benchmarks/sampling.py torch    # beside transformers' generate
    python benchmarks/sampling.py mlx      # beside mlx-lm's batch_generate

Every row has a prompt of its own, so rlnn shares nothing, and no row stops early.
"""

import argparse
import os
import sys
import time
from importlib import import_module

import numpy as np
from commands import DEVICE, environment
from language_updates import CONFIG, rows_of
from timing import ratio

from rlnn_core import Sampling


def by_transformers(agent, prompts, tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(CONFIG.model_name, dtype=torch.float32).to(DEVICE)
    model.generation_config.eos_token_id = None
    ids = torch.tensor(prompts, device=DEVICE)
    options = {"do_sample": True, "top_k": 0, "max_new_tokens": tokens, "pad_token_id": 0}
    return lambda: model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0, -tokens:]


def by_mlx_lm(agent, prompts, tokens):
    import mlx.core as mx
    import mlx_lm
    from mlx_lm.sample_utils import make_sampler

    model, tokenizer = mlx_lm.load(str(agent._start.origin.folder))
    model.set_dtype(mx.float32)
    tokenizer.eos_token_ids.clear()
    options = {"max_tokens": tokens, "sampler": make_sampler(1.0), "completion_batch_size": 64}
    return lambda: mlx_lm.batch_generate(model, tokenizer, list(map(list, prompts)), **options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("backend", choices=["torch", "jax", "mlx"])
    parser.add_argument("--rows", type=int, nargs="*", default=[8, 64])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    if (variables := environment(options.backend)) != dict(os.environ):
        os.execve(sys.executable, [sys.executable, *sys.argv], variables)
    rl, tokens = import_module(f"rlnn_{options.backend}"), options.tokens
    agent = rl.GRPO(CONFIG, device=DEVICE)
    generate = agent.executor._model_of("actor").replica.generate
    print("| Rows | rlnn, ms a step | Peer's | Speed |\n|---|---|---|---|")
    for rows in options.rows:
        prompts = [tuple(agent.tokenizer.encode(x["prompt"])) for x in rows_of("addition")[:rows]]
        prompts = [(100 + row, *prompt) for row, prompt in enumerate(prompts)]
        uniform = np.random.default_rng(0).random((rows, tokens), np.float32)
        peer = (by_mlx_lm if options.backend == "mlx" else by_transformers)(agent, prompts, tokens)
        seconds = np.zeros((2, options.rounds))
        for turn in range(options.rounds):
            start = time.perf_counter()
            assert len(generate(prompts, Sampling(tokens, ()), uniform).token_ids[-1]) == tokens
            middle = time.perf_counter()
            peer()
            seconds[:, turn] = middle - start, time.perf_counter() - middle
        ours, theirs = np.median(seconds, axis=1) * 1000 / tokens
        print(
            f"| {rows} | {ours:.0f} | {theirs:.0f} | {ratio(seconds[1], seconds[0])} |", flush=True
        )


if __name__ == "__main__":
    main()
