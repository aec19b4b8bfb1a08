"""A policy loss from bfloat16 hidden states on a GPU, forward and backward, beside Liger and TRL.

Every advantage is 1 and every ratio is 1, so that all have the gradient of cross-entropy.
"""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import torch
from commands import DEVICE
from liger_kernel.chunked_loss import LigerFusedLinearGRPOLoss
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy as cross_entropy
from timing import ratio
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.kernels.logprob_entropy import selective_log_softmax_and_entropy
from workloads import agreeing_times

import rlnn_core as rl

ROWS, LENGTH, VOCABULARY = 8, 1024, 150_000
TRL_SLICE = 32_768  # What its trainers use.


def our_loss(hidden, weight, ids, ones, mask=None):
    """Reinforce has the slope of a ratio of 1, with no need to know the log-probs beforehand."""
    options = {"surrogate": rl.Reinforce(), "entropy": True}
    return rl.linear_policy_loss(hidden, weight, ids, -ones, ones, mask, **options).value


def contenders(features):
    """Those that must agree, and the rest. Each returns the two gradients."""
    torch.manual_seed(0)
    hidden = torch.randn(ROWS, LENGTH, features, device=DEVICE).bfloat16().requires_grad_()
    weight = torch.randn(VOCABULARY, features, device=DEVICE) / features**0.5
    weight = weight.bfloat16().requires_grad_()
    ids = torch.randint(VOCABULARY, (ROWS, LENGTH), device=DEVICE)
    ones = torch.ones_like(ids).float()
    half = ones.cumsum(1) <= LENGTH // 2
    grpo = LigerFusedLinearGRPOLoss(beta=0.0, use_ref_model=False, loss_type="bnpo")

    def flat():
        return hidden.flatten(0, 1)

    def trl_fused():
        arguments = flat(), weight, None, ids.flatten(), 1.0, TRL_SLICE, None, 1.0, ("entropy",)
        return -ChunkedLogProbFunction.apply(*arguments)[0].mean()

    def both_passes(loss):
        return lambda: torch.autograd.grad(loss(), (hidden, weight))

    losses = {
        "rlnn, Torch": lambda: our_loss(hidden, weight, ids, ones),
        "Liger's GRPO loss": lambda: grpo(hidden, weight, ids, ones, ones[:, 0])[0],
        "Liger's cross-entropy": lambda: cross_entropy(flat(), weight, ids.flatten()),
        "The same, with `chunk_mem_const=16`": lambda: cross_entropy(
            flat(), weight, ids.flatten(), chunk_mem_const=16
        ),
        "TRL's fused head": trl_fused,
        "TRL on full logits": lambda: (
            -selective_log_softmax_and_entropy(hidden @ weight.T, ids)[0].mean()
        ),
    }
    arrays = [jnp.from_dlpack(x.detach()) for x in (hidden, weight, ids.int(), ones)]
    jitted = jax.jit(jax.grad(our_loss, (0, 1)))
    agreeing = {name: both_passes(loss) for name, loss in losses.items()}
    agreeing["rlnn, JAX"] = lambda: jax.block_until_ready(jitted(*arrays))

    @torch.no_grad()
    def products():
        logits = flat() @ weight.T
        return logits @ weight, logits.T @ flat()

    return agreeing, {
        "rlnn, Torch, half padding": both_passes(lambda: our_loss(hidden, weight, ids, ones, half)),
        "The three products alone": products,
    }


def extra_megabytes(call):
    torch.cuda.reset_peak_memory_stats()
    gradients = call()
    extra = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    return f"{extra / 1e6:,.0f}" if torch.is_tensor(gradients[0]) else ""


def table(features):
    agreeing, others = contenders(features)
    expected = agreeing["TRL on full logits"]()
    for name, call in agreeing.items():
        for got, right in zip(call(), expected, strict=True):
            error = (torch.from_dlpack(got).float() - right).norm() / right.float().norm()
            assert error < 0.02, (name, error)
    calls = agreeing | others
    times = agreeing_times({}, calls, rounds=5)
    print(f"\n| {features:,} features | ms | rlnn on Torch against it | Extra MB |\n|{'---|' * 4}")
    for name, call in calls.items():
        speed = ratio(times[name], times["rlnn, Torch"])
        print(
            f"| {name} | {np.median(times[name]) * 1e3:.1f} | {speed} | {extra_megabytes(call)} |"
        )


if __name__ == "__main__":
    for features in map(int, sys.argv[1:] or (1536, 4096)):
        table(features)
