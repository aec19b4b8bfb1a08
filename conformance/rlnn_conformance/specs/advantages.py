"""Estimators that run along time."""

from collections.abc import Callable
from dataclasses import replace

from rlnn_conformance.inputs.real_draw import RealDraw
from rlnn_conformance.inputs.strategies import Case, Draw, Shape, arrays_of, without
from rlnn_conformance.oracle import advantages as oracle
from rlnn_conformance.spec import Spec, Stated, traits
from rlnn_conformance.specs.adapters import on_trajectory

FAMILY = "AdvantageEstimator"
ESTIMATE = ("advantages", "returns")
DISCOUNTS = (0.5, 0.9, 0.0, 1.0)


def episode_flags(draw: Draw, shape: Shape) -> Case:
    case = {"terminated": draw.flags(shape), **draw.maybe(truncated=draw.flags(shape))}
    if draw.below(3) == 2:
        case["mask"] = draw.mask(shape)
    return {**case, **draw.options(gamma=DISCOUNTS, axis=(-1, 0))}


def along_axis(strategy: Callable[[Draw], Case]) -> Callable[[Draw], Case]:
    """A real draw's long rows and patterns of flags are turned to lie along the case's `axis`."""

    def turned(draw: Draw) -> Case:
        case = strategy(draw)
        if case.get("axis") == 0 and isinstance(draw, RealDraw) and not draw.pinned:
            return case | {name: x.T.copy() for name, x in arrays_of(case).items()}
        return case

    return turned


def _gae(draw: Draw) -> Case:
    shape = draw.shape()
    arrays = {name: draw.reals(shape) for name in ("rewards", "values", "next_values")}
    return {**arrays, **episode_flags(draw, shape), **draw.options(lam=DISCOUNTS)}


def _masked_gae(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "token_rewards": draw.reals(shape),
        "values": draw.reals(shape),
        "mask": draw.mask(shape),
        **draw.options(gamma=DISCOUNTS, lam=DISCOUNTS, whiten=(False, True), ddof=(0, 1)),
    }


_GAE = Spec(
    "gae",
    FAMILY,
    along_axis(_gae),
    oracle.gae,
    outputs=ESTIMATE,
    traits=traits("mask", "episodes", "scan", "empty"),
    stated=(
        Stated(
            "only terminated removes the bootstrap, and it wins over truncated",
            {
                "rewards": [[1.0], [1.0], [1.0], [1.0]],
                "values": [[0.0], [0.0], [0.0], [0.0]],
                "next_values": [[6.0], [6.0], [6.0], [6.0]],
                "terminated": [[False], [True], [False], [True]],
                "truncated": [[False], [False], [True], [True]],
                "gamma": 0.5,
            },
            output=[[4.0], [1.0], [4.0], [1.0]],
        ),
    ),
)

_MASKED = Spec(
    "masked_gae",
    FAMILY,
    _masked_gae,
    oracle.masked_gae,
    ESTIMATE,
    traits=traits("mask", "scan", "empty"),
)

SPECS = (
    _GAE,
    replace(_GAE, name="GAE", draw=without(_gae, "axis"), as_function=on_trajectory),
    _MASKED,
    replace(_MASKED, name="TokenGAE", as_function=on_trajectory),
)
