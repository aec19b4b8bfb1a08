"""rlnn beside verl's own functions. It runs in the environment that has verl."""

import numpy as np
import torch
from verl.trainer.ppo import core_algos as verl
from verl.workers.config import ActorConfig
from workloads import agreeing_times, compared, for_torch, header, right_padded, rollout

import rlnn_torch as rl

SHAPE, PRESET = (64, 2048), rl.preset("verl")


def against(workload, ours, theirs, **options):
    times = agreeing_times({"rlnn": ours, "verl": theirs}, **options)
    compared(workload, times.pop("rlnn"), times)


def masked_gae():
    rewards, values, _, _, mask = for_torch(*rollout(SHAPE), right_padded(SHAPE).astype(int))
    rewards, counted = rewards * mask, mask.bool()
    np.testing.assert_allclose(
        rl.masked_gae(rewards, values, mask, ddof=1).advantages.cpu(),
        (verl.compute_gae_advantage_return(rewards, values, mask, 1.0, 0.95)[0] * counted).cpu(),
        atol=1e-3,
    )
    times = agreeing_times(
        {},
        {
            "rlnn": lambda: rl.masked_gae(rewards, values, mask, ddof=1),
            "verl": lambda: verl.compute_gae_advantage_return(rewards, values, mask, 1.0, 0.95),
        },
    )
    compared("`masked_gae`", times.pop("rlnn"), times)


def groups():
    rng = np.random.default_rng(0)
    index = rng.permutation(512 * 16) // 16
    rewards, ids = for_torch(rng.standard_normal(len(index), "f"), index)
    column, ones = rewards[:, None], torch.ones_like(rewards)[:, None]
    against(
        "`group_advantages`, by id",
        lambda: rl.group_advantages(rewards, ids),
        lambda: verl.compute_grpo_outcome_advantage(column, ones, index)[0],
    )


def loss():
    new, old, reference, _, mask = for_torch(*rollout(SHAPE), right_padded(SHAPE))
    new, old, reference, advantages = (
        (new / 4).requires_grad_(),
        old / 4,
        reference / 4,
        new.flip(0),
    )
    config = ActorConfig(strategy="fsdp", rollout_n=1, use_dynamic_bsz=True)
    settings = {**PRESET["policy_loss"], "kl_coef": 0.1, "ref_log_probs": reference}

    def theirs():
        clipped, _ = verl.compute_policy_loss_vanilla(old, new, advantages, mask, config=config)
        kl = verl.agg_loss(verl.kl_penalty(new, reference, "low_var_kl"), mask, "token-mean")
        return torch.autograd.grad(clipped + 0.1 * kl, new)[0]

    def ours():
        return torch.autograd.grad(
            rl.policy_loss(new, old, advantages, mask, **settings).value, new
        )[0]

    against("Clipped loss with KL, eager Torch", ours, theirs, atol=1e-9)


if __name__ == "__main__":
    header()
    masked_gae()
    groups()
    loss()
