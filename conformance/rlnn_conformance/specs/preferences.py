"""Losses on preferences."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.oracle import preferences as oracle
from rlnn_conformance.spec import Spec, Stated
from rlnn_conformance.specs.reductions import LOSS, masked_reduction

FAMILY = "preferences"
_PAIR = ("chosen", "rejected")
_BETAS, _SMOOTHINGS, _WEIGHTS = (0.5, 2.5), (0.125, 0.3), (0.25, 1.5)


def _mean_log_probs(draw: Draw) -> Case:
    shape = draw.shape()
    return {side: -np.abs(draw.log_probs(shape)) for side in _PAIR} | masked_reduction(draw, shape)


def _against_a_reference(draw: Draw) -> Case:
    shape = draw.shape()
    own = {side: draw.log_probs(shape) for side in _PAIR}
    # A completion's log-ratio is a sum over its tokens, so it can be far beyond any one token's.
    far = draw.below(3) == 2
    return {
        **own,
        **{
            f"ref_{side}": draw.log_probs(shape) if far else draw.near(x) for side, x in own.items()
        },
        **masked_reduction(draw, shape),
        **draw.options(beta=_BETAS),
    }


def _dpo(draw: Draw) -> Case:
    case = _against_a_reference(draw) | draw.options(label_smoothing=_SMOOTHINGS)
    return case | (draw.options(robust=(True,)) if "label_smoothing" in case else {})


def _ipo(draw: Draw) -> Case:
    case = _against_a_reference(draw)
    if draw.below(2):
        shape, most = case["chosen"].shape, 100 if draw.real else 5
        case |= {f"{side}_lengths": draw.integers(shape, most) for side in _PAIR}
    return case


def _simpo(draw: Draw) -> Case:
    options = draw.options(beta=_BETAS, margin=(0.0, 1.5), label_smoothing=_SMOOTHINGS)
    return _mean_log_probs(draw) | options


def _orpo(draw: Draw) -> Case:
    return _mean_log_probs(draw) | draw.options(odds_weight=_WEIGHTS, nll_weight=(0.0, 0.5))


def _kto(draw: Draw) -> Case:
    log_probs = draw.log_probs(draw.shape())
    return {
        "log_probs": log_probs,
        "ref_log_probs": draw.near(log_probs),
        "desirable": draw.scattered(log_probs.shape),
        **masked_reduction(draw, log_probs.shape),
        **draw.options(
            beta=_BETAS, kl=(0.75, -0.5), desirable_weight=_WEIGHTS, undesirable_weight=_WEIGHTS
        ),
    }


def _bradley_terry(draw: Draw) -> Case:
    shape = draw.shape()
    case = {side: draw.reals(shape) for side in _PAIR} | masked_reduction(draw, shape)
    return case | draw.options(margin=(0.5, draw.moderate(shape)), center_coef=(0.01, 0.5))


def _loss(
    formula: Callable[..., Any],
    draw: Callable[[Draw], Case],
    *stated: Stated,
    variables: tuple[str, ...] = _PAIR,
) -> Spec:
    return Spec(formula.__name__, FAMILY, draw, formula, ("loss",), variables, LOSS, stated)


_FAR_APART = [[-1.0, -2001.0, -1.0]], [[-2001.0, -1.0, -1.0]]
_ONES = [[-1.0] * 3]

SPECS = (
    _loss(
        oracle.dpo_loss,
        _dpo,
        Stated(
            "pairs that are far apart either way, and a tie",
            dict(zip(_PAIR, _FAR_APART, strict=True), ref_chosen=_ONES, ref_rejected=_ONES),
            output=(200 + math.log(2)) / 3,
            gradient=[[0.0, -0.1 / 3, -0.05 / 3]],
        ),
    ),
    _loss(oracle.ipo_loss, _ipo),
    _loss(oracle.simpo_loss, _simpo),
    _loss(
        oracle.orpo_loss,
        _orpo,
        Stated(
            "mean log-probs of 0",
            {"chosen": [[0.0] * 3], "rejected": [[0.0] * 3]},
            output=0.1 * math.log(2),
            gradient=[[-1.05 / 3] * 3],
            kink=True,
        ),
    ),
    _loss(
        oracle.kto_loss,
        _kto,
        Stated(
            "log-ratios of ±2000",
            {
                "log_probs": _FAR_APART[0],
                "ref_log_probs": _FAR_APART[1],
                "desirable": [[True] * 3],
            },
            output=0.5,
            gradient=[[0.0, 0.0, -0.025 / 3]],
        ),
        variables=("log_probs",),
    ),
    _loss(oracle.bradley_terry_loss, _bradley_terry),
)
