"""AdamW for one array, as a pure function."""

import math

from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace


def adamw_step(
    xp: Namespace,
    parameter: Array,
    gradient: Array,
    moments: tuple[Array, Array],
    step: Array,
    *,
    lr: Array,
    weight_decay: float,
    eps: float,
    betas: tuple[float, float] = (0.9, 0.999),
) -> tuple[Array, tuple[Array, Array]]:
    """The new parameter and moments (Loshchilov and Hutter 2019). `step` counts from 1."""
    beta1, beta2 = betas
    first = beta1 * moments[0] + (1 - beta1) * gradient
    second = beta2 * moments[1] + (1 - beta2) * gradient * gradient
    t = xp.astype(step, parameter.dtype)

    def debiased(moment: Array, beta: float) -> Array:
        # 1 − βᵗ by expm1: in float32 the plain form loses four digits on the first steps.
        return moment / -xp.expm1(t * math.log(beta)) if beta else moment

    mean, power = debiased(first, beta1), debiased(second, beta2)
    change = weight_decay * parameter + mean / (xp.sqrt(power) + eps)
    return parameter - lr * change, (first, second)
