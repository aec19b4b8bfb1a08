"""Divergences from a teacher."""

import math
from typing import Any

import numpy as np

from rlnn_conformance.oracle.balls import Ball, exp, log, where
from rlnn_conformance.oracle.distributions import Softmax, softmax
from rlnn_conformance.oracle.reductions import aggregate
from rlnn_conformance.oracle.returns import rewards_to_go
from rlnn_conformance.oracle.sums import total
from rlnn_conformance.oracle.tables import Table


def _kl(first: Softmax, log_probs: Ball) -> Ball:
    """For a second distribution that allows every token that the first does."""
    return total(first.probs * (first.log_probs - log_probs), -1)


def _log_mixture(*parts: tuple[Ball, Ball, Table]) -> Ball:
    """Each part is a share, log-probs, and where they are possible. Nothing here underflows."""
    top = np.max([np.where(possible, x.value, -math.inf) for _, x, possible in parts], axis=0)
    nowhere = top == -math.inf
    shift = Ball(np.where(nowhere, 0.0, top), 0.0, parts[0][1].rounding)
    first, second = (
        where(possible, share * exp(where(possible, x - shift, 0.0)), 0.0)
        for share, x, possible in parts
    )
    return shift + log(where(nowhere, 1.0, first + second))


def distillation_loss(
    logits: Ball,
    teacher_logits: Ball,
    mask: Table | None = None,
    divergence: str = "reverse_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    rescale: bool = False,
    **reduction: Any,
) -> Ball:
    student, teacher = softmax(logits, temperature), softmax(teacher_logits, temperature)
    if divergence == "reverse_kl":
        losses = _kl(student, teacher.log_probs)
    elif divergence == "forward_kl":
        losses = _kl(teacher, student.log_probs)
    else:
        share = logits.beside(beta)
        mixture = _log_mixture(
            (share, teacher.log_probs, teacher_logits.value != -math.inf),
            (1 - share, student.log_probs, logits.value != -math.inf),
        )
        losses = share * _kl(teacher, mixture) + (1 - share) * _kl(student, mixture)
    return aggregate(losses * temperature**2 if rescale else losses, mask, **reduction)


def distillation_advantages(
    log_probs: Ball,
    teacher_log_probs: Ball,
    mask: Table | None = None,
    coef: float = 1.0,
    gamma: float = 0.0,
) -> Ball:
    return rewards_to_go(-coef * (log_probs - teacher_log_probs), mask, gamma)
