"""KL divergences and importance weights."""

import numpy as np

from rlnn_conformance.inputs.real_draw import WIDEST_LOG_RATIO, single
from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.oracle import kl as oracle
from rlnn_conformance.spec import Spec, traits
from rlnn_conformance.specs.distributions import logits_and_choices
from rlnn_conformance.specs.reductions import LOSS, masked_reduction

FAMILY = "kl"
ESTIMATORS = ("k1", "k2", "k3", "k3_ratio")


def _sampled(draw: Draw) -> Case:
    log_probs = draw.log_probs(draw.shape())
    case = {
        "log_probs": log_probs,
        "ref_log_probs": draw.near(log_probs),
        **masked_reduction(draw, log_probs.shape),
        **draw.options(estimator=ESTIMATORS, cap=(None, 0.3)),
    }
    if case.get("estimator") == "k3_ratio":
        case |= draw.maybe(old_log_probs=draw.near(log_probs))
    return case


def _exact(draw: Draw) -> Case:
    shape, count = draw.with_vocabulary()
    logits, _ = logits_and_choices(draw, (*shape, count))
    ref_logits = draw.logits(logits.shape)
    if draw.real and draw.below(2):  # A reference that the policy has barely left.
        ref_logits = np.where(np.isinf(logits), ref_logits, logits + draw.log_ratios(logits.shape))
    return {"logits": logits, "ref_logits": single(ref_logits), **masked_reduction(draw, shape)}


def _sampler(draw: Draw) -> Case:
    log_probs = draw.log_probs(draw.shape())
    case = {
        "old_log_probs": log_probs,
        "sampler_log_probs": draw.near(log_probs),
        **draw.maybe(mask=draw.mask(log_probs.shape)),
        **draw.options(level=("row",), low=(0.7,), high=(1.3, 5.0), outside=("zero",)),
    }
    if draw.real and case.get("level") == "row":  # Then it is a row's sum that is exponentiated.
        gaps = case["sampler_log_probs"] - log_probs
        sums = np.abs(np.sum(gaps * case.get("mask", 1), axis=-1, keepdims=True))
        case["sampler_log_probs"] = single(
            log_probs + gaps / np.maximum(sums / WIDEST_LOG_RATIO, 1)
        )
    return case


SPECS = (
    Spec(
        "reference_kl_penalty",
        FAMILY,
        _sampled,
        oracle.reference_kl_penalty,
        ("kl",),
        ("log_probs",),
        LOSS,
        log_ratio="log_probs",
    ),
    Spec("exact_kl_penalty", FAMILY, _exact, oracle.exact_kl_penalty, ("kl",), ("logits",), LOSS),
    Spec(
        "sampler_weights",
        FAMILY,
        _sampler,
        oracle.sampler_weights,
        ("weights", "effective_sample_size"),
        traits=traits("mask", "empty"),
        log_ratio="old_log_probs",
    ),
)
