"""GAE's relatives beside `gae` itself, group advantages beside rlox's, and a loss beside rlax's."""

import jax
import jax.numpy as jnp
import numpy as np
import rlax
import rlox
from workloads import agreeing_times, compared, for_jax, for_torch, header, right_padded, rollout

import rlnn_torch as rl

SHAPE = 64, 2048


def relatives():
    rewards, values, next_values, ended, mask = for_torch(*rollout(SHAPE), right_padded(SHAPE))
    first = [x.T.contiguous() for x in (rewards, values, next_values, ended)]
    calls = {
        "gae": lambda: rl.gae(rewards, values, next_values, terminated=ended),
        "`gae`, time first": lambda: rl.gae(*first[:3], terminated=first[3], axis=0),
        "`masked_gae`, whitened": lambda: rl.masked_gae(rewards, values, mask),
        "`vtrace`": lambda: rl.vtrace(rewards, values, next_values, rewards, terminated=ended),
        "`n_step_returns`, n = 5": lambda: rl.n_step_returns(
            rewards, next_values, terminated=ended, n=5
        ),
    }
    times = agreeing_times({}, calls)
    for name in list(calls)[1:]:
        compared(name, times[name], {"`gae`": times["gae"]})


def groups():
    scores = np.random.default_rng(0).standard_normal((512, 16))
    (rewards,), flat = for_torch(scores.astype("f")), scores.ravel()
    times = agreeing_times(
        {
            "rlnn": lambda: rl.group_advantages(rewards, ddof=0),
            "rlox": lambda: rlox.compute_batch_group_advantages(flat, 16),
        }
    )
    compared("`group_advantages`, as blocks", times.pop("rlnn"), times)


def loss_under_jit():
    new, old, reference, _ = (x / 4 for x in rollout(SHAPE))
    arrays = for_jax(
        *(x.astype("f") for x in (new, old, new[::-1], reference)), right_padded(SHAPE)
    )

    def ours(new, old, advantages, reference, mask):
        return rl.policy_loss(
            new, old, advantages, mask, ref_log_probs=reference, kl_coef=0.1
        ).value

    def theirs(new, old, advantages, reference, mask):
        ratios, gap = jnp.exp(new - old).ravel(), reference - new
        clipped = rlax.clipped_surrogate_pg_loss(ratios, (advantages * mask).ravel(), 0.2)
        return (clipped * mask.size + 0.1 * jnp.sum((jnp.exp(gap) - gap - 1) * mask)) / mask.sum()

    def both_passes(loss):
        jitted = jax.jit(jax.value_and_grad(loss))
        return lambda: jax.block_until_ready(jitted(*arrays))[1]

    times = agreeing_times({"rlnn": both_passes(ours), "rlax": both_passes(theirs)}, atol=1e-9)
    compared("Clipped loss with KL, under `jit`", times.pop("rlnn"), times)


if __name__ == "__main__":
    header()
    relatives()
    groups()
    loss_under_jit()
