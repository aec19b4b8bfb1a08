"""Divergences from a teacher."""

import math

import numpy as np

from rlnn_conformance.inputs.real_draw import single
from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.oracle import distillation as oracle
from rlnn_conformance.spec import Spec, Stated, traits
from rlnn_conformance.specs.advantages import DISCOUNTS
from rlnn_conformance.specs.distributions import logits_and_choices
from rlnn_conformance.specs.reductions import LOSS, masked_reduction

FAMILY = "distillation"


def _logits(draw: Draw) -> Case:
    shape, count = draw.with_vocabulary()
    logits, _ = logits_and_choices(draw, (*shape, count))
    teacher = draw.logits(logits.shape)
    if draw.real and draw.below(2):  # A student that has nearly caught up.
        teacher = logits + draw.log_ratios(logits.shape)
    case = {
        "logits": logits,
        # Both rule out the same tokens, so that every divergence is finite.
        "teacher_logits": single(np.where(np.isinf(logits), logits, teacher)),
        **masked_reduction(draw, shape),
        **draw.options(divergence=("forward_kl", "jsd"), temperature=(0.5, 2.0)),
    }
    if case.get("divergence") == "jsd":
        case |= draw.maybe(beta=draw.setting("mixture", 0.25, 0.9))
    return case | (draw.options(rescale=(True,)) if "temperature" in case else {})


def _sampled(draw: Draw) -> Case:
    log_probs = draw.log_probs(draw.shape())
    return {
        "log_probs": log_probs,
        "teacher_log_probs": draw.near(log_probs),
        **draw.maybe(mask=draw.mask(log_probs.shape)),
        **draw.options(coef=(0.25,), gamma=DISCOUNTS),
    }


_OUT, _LOG_2 = -math.inf, math.log(2)
_FIRST, _SECOND, _EITHER = [[[0.0, _OUT, _OUT]]], [[[_OUT, 0.0, _OUT]]], [[[0.0, 0.0, _OUT]]]


def _ruled_out(why: str, divergence: str, student: object, teacher: object, pull: float) -> Stated:
    """Each has the divergence log 2, and the gradient −`pull`, `pull` and 0."""
    case = {"logits": student, "teacher_logits": teacher, "divergence": divergence}
    return Stated(why, case, output=_LOG_2, gradient=[[[-pull, pull, 0.0]]])


SPECS = (
    Spec(
        "distillation_loss",
        FAMILY,
        _logits,
        oracle.distillation_loss,
        ("loss",),
        ("logits",),
        LOSS,
        stated=(
            _ruled_out("only the student rules a token out", "reverse_kl", _FIRST, _EITHER, 0.0),
            _ruled_out("only the teacher rules a token out", "forward_kl", _EITHER, _FIRST, 0.5),
            _ruled_out("they share no token", "jsd", _FIRST, _SECOND, 0.0),
        ),
    ),
    Spec(
        "distillation_advantages",
        FAMILY,
        _sampled,
        oracle.distillation_advantages,
        ("advantages",),
        traits=traits("mask", "scan", "empty"),
    ),
)
