"""rlax's and TorchRL's GAE as calls, with their inputs already in the form that each likes."""

import jax
import numpy as np
import rlax
from torchrl.objectives.value.functional import vec_generalized_advantage_estimate
from workloads import GAMMA, LAM, for_jax


def with_rlax(rewards, values, next_values, ended):
    """From NumPy arrays."""
    jitted = jax.jit(
        jax.vmap(lambda r, d, v: rlax.truncated_generalized_advantage_estimation(r, d, LAM, v))
    )
    inputs = for_jax(
        rewards, (GAMMA * ~ended).astype("f"), np.hstack([values, next_values[:, -1:]])
    )
    return lambda: jitted(*inputs).block_until_ready()


def with_torchrl(*tensors):
    rewards, values, next_values, ended = (x[..., None] for x in tensors)
    inputs = GAMMA, LAM, values, next_values, rewards, ended, ended
    return lambda: vec_generalized_advantage_estimate(*inputs)[0]
