"""Sums, means and whitening."""

from typing import Any

from rlnn_conformance.inputs.strategies import Case, Draw, Shape
from rlnn_conformance.oracle import reductions as oracle
from rlnn_conformance.spec import Spec, Stated, traits
from rlnn_core import TensorData

FAMILY = "reductions"
LOSS = traits("mask", "reduce", "empty")


def masked_reduction(draw: Draw, shape: Shape) -> Case:
    """The `mask`, `reduce` and `denominator` that every loss takes."""
    case = draw.options(reduce=("token_mean", "row_mean", "row_sum", "sum", "none"))
    if case.get("reduce") != "none" and draw.below(4) == 3:
        case["denominator"] = draw.setting("denominator", 7, 2.5)
    return {**draw.maybe(mask=draw.mask(shape)), **case}


def _aggregate(draw: Draw) -> Case:
    shape = draw.shape()
    return {"x": draw.reals(shape), **masked_reduction(draw, shape)}


def _whiten(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "x": draw.reals(shape) + (0.0 if draw.real else draw.choice(0.0, 0.0, 3.0, -3.0)),
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(ddof=(0, 1), eps=(1e-8, 0.25)),
        **draw.choice({}, {}, {"eps": draw.setting("eps", 0.25), "eps_on": "std"}),
    }


def _merge(fn: Any, means: Any, counts: Any) -> tuple[Any, Any]:
    def part(x: Any, i: int) -> Any:
        return TensorData(x.numpy()[i]) if isinstance(x, TensorData) else x[i]

    merged = fn([{"kl": part(means, i), "count": part(counts, i)} for i in range(3)])
    return merged["kl"], merged["count"]


SPECS = (
    Spec(
        "loss_denominator",
        FAMILY,
        lambda draw: {
            "mask": draw.mask(draw.shape()),
            **draw.options(reduce=("row_mean", "row_sum")),
        },
        oracle.loss_denominator,
        traits=traits("mask", "empty"),
    ),
    Spec(
        "merge_metrics",
        FAMILY,
        lambda draw: {
            "means": draw.reals((3,)),
            "counts": draw.integers((3,), 10**5 if draw.real else 3) * 2.0,
        },
        oracle.merge_metrics,
        ("mean", "count"),
        as_function=_merge,
        traits=traits("parts"),
    ),
    Spec(
        "aggregate",
        FAMILY,
        _aggregate,
        oracle.aggregate,
        variables=("x",),
        traits=LOSS,
        stated=(Stated("a long sum stays accurate", {"x": [[1.1] * 100_000] * 2}, output=1.1),),
    ),
    Spec(
        "whiten",
        FAMILY,
        _whiten,
        oracle.whiten,
        variables=("x",),
        traits=traits("mask", "empty"),
        stated=(
            Stated("equal values", {"x": [[10.1] * 5] * 3}, output=[[0.0] * 5] * 3),
            Stated("equal values", {"x": [[0.9] * 7]}, output=[[0.0] * 7]),
            Stated("one value", {"x": [[2.5]], "ddof": 1}, output=[[0.0]], gradient=[[0.0]]),
            Stated(
                "a tiny spread on a large mean",
                {"x": [[4096.0, 4096.0, 4096.0 + 2**-11]], "eps": 0.0},
                output=[[-(0.5**0.5), -(0.5**0.5), 2**0.5]],
            ),
        ),
    ),
)
