"""Losses for a critic."""

import math
from dataclasses import replace

from rlnn_conformance.inputs.strategies import CHOICES, Case, Draw, Shape
from rlnn_conformance.oracle import value_losses as oracle
from rlnn_conformance.spec import Spec, Stated
from rlnn_conformance.specs.adapters import VALUE_METRICS, as_loss
from rlnn_conformance.specs.reductions import LOSS, masked_reduction

FAMILY = "ValueLoss"
_DELTAS = (0.5, math.inf)


def _with_old_values(draw: Draw) -> Case:
    values = draw.reals(draw.shape())
    return {
        "values": values,
        "old_values": draw.earlier(values),
        "returns": draw.reals(values.shape),
        **masked_reduction(draw, values.shape),
    }


def _clipped(draw: Draw) -> Case:
    options = draw.options(clip_eps=(0.1, 0.5, math.inf), scale=(1.0,), pessimistic=(True, False))
    return {**_with_old_values(draw), **options}


def _with_weights(draw: Draw, case: Case, shape: Shape | None = None) -> Case:
    return {**case, **draw.options(weights=(draw.weights(shape or case["values"].shape),))}


def _weighted(draw: Draw, shape: Shape) -> Case:
    return _with_weights(draw, masked_reduction(draw, shape), shape)


def _regression(draw: Draw) -> Case:
    shape = draw.shape()
    return {"values": draw.reals(shape), "targets": draw.reals(shape), **_weighted(draw, shape)}


def _categorical(draw: Draw) -> Case:
    shape, atoms = draw.with_width(CHOICES)
    return {
        "logits": draw.logits((*shape, atoms)),
        "target_probs": draw.probabilities((*shape, atoms)),
        **_weighted(draw, shape),
    }


def _quantiles(draw: Draw) -> Case:
    shape, count = draw.with_width(CHOICES, paired=True)
    return {
        "quantiles": draw.reals((*shape, count)),
        "target_quantiles": draw.reals((*shape, count * 2 // 3)),
        **draw.options(fractions=(draw.probabilities((*shape, count)),), delta=(0.0, 0.5)),
        **_weighted(draw, shape),
    }


_CLIPPED = Spec(
    "clipped_value_loss",
    FAMILY,
    _clipped,
    oracle.clipped_value_loss,
    outputs=("loss",),
    variables=("values",),
    traits=LOSS,
    stated=(
        Stated(
            "on each bound, and where the two errors tie, the unclipped one has the gradient",
            {
                "values": [[0.5, -0.5, 1.5]],
                "old_values": [[0.0, 0.0, 0.0]],
                "returns": [[2.0, -2.0, 1.0]],
                "clip_eps": 0.5,
            },
            gradient=[[-0.5, 0.5, 0.5 / 3]],
            kink=True,
        ),
        Stated(
            "inside the clip, however old + (new − old) rounds",
            {
                "values": [[0.001, 0.003, 0.007]],
                "old_values": [[0.1, 0.1, 0.1]],
                "returns": [[0.0, 0.0, 0.0]],
            },
            gradient=[[0.001 / 3, 0.003 / 3, 0.007 / 3]],
        ),
    ),
)

_CLASS = replace(
    _CLIPPED,
    name="ClippedValueLoss",
    draw=lambda draw: _with_weights(draw, _clipped(draw)),
    oracle=oracle.clipped_with_metrics,
    outputs=("loss", *VALUE_METRICS),
    metrics=len(VALUE_METRICS),
    as_function=as_loss(("values", "old_values", "returns"), VALUE_METRICS),
)

SPECS = (
    _CLIPPED,
    _CLASS,
    replace(
        _CLASS,
        name="HuberValueLoss",
        draw=lambda draw: _with_weights(draw, _with_old_values(draw) | draw.options(delta=_DELTAS)),
        oracle=oracle.huber_with_metrics,
        shows_nan=("values", "returns"),
        stated=(),
    ),
    Spec(
        "squared_value_loss",
        FAMILY,
        lambda draw: {**_regression(draw), **draw.options(scale=(1.0,))},
        oracle.squared_value_loss,
        ("loss",),
        ("values",),
        LOSS,
    ),
    Spec(
        "huber_value_loss",
        FAMILY,
        lambda draw: {**_regression(draw), **draw.options(delta=_DELTAS)},
        oracle.huber_value_loss,
        ("loss",),
        ("values",),
        LOSS,
        stated=(
            Stated(
                "at an error of 0 and of ±δ",
                {"values": [[0.0, 1.0, -1.0]], "targets": [[0.0] * 3]},
                gradient=[[0.0, 1 / 3, -1 / 3]],
            ),
        ),
    ),
    Spec(
        "categorical_value_loss",
        FAMILY,
        _categorical,
        oracle.categorical_value_loss,
        ("loss",),
        ("logits",),
        LOSS,
    ),
    Spec(
        "quantile_value_loss",
        FAMILY,
        _quantiles,
        oracle.quantile_value_loss,
        ("loss",),
        ("quantiles",),
        LOSS,
        stated=(
            Stated(
                "|u| at 0",
                {"quantiles": [[1.0]], "target_quantiles": [[1.0]], "delta": 0.0},
                gradient=[[0.0]],
                kink=True,
            ),
        ),
    ),
)
