"""Advantages within groups."""

import math

import numpy as np

from rlnn_conformance.inputs.real_draw import RealDraw
from rlnn_conformance.inputs.strategies import Case, Draw, Shape
from rlnn_conformance.oracle import groups as oracle
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.spec import Spec, Stated, traits
from rlnn_conformance.specs.adapters import on_trajectory
from rlnn_conformance.specs.advantages import ESTIMATE

FAMILY = "AdvantageEstimator"
_IDS = np.array([5, 0, -3, 70_000, 2])
_MOST_SAMPLES = 20_001


def _rewards(draw: Draw, shape: Shape) -> Table:
    """Pass or fail, which makes constant groups, or graded; and at times unscored."""
    rewards = draw.reals(shape) if draw.below(3) else draw.integers(shape, 2) * 1.0
    if draw.below(3) == 2:
        rewards[draw.scattered(shape)] = math.nan
    return rewards


def _real_ids(draw: RealDraw, samples: int) -> Table:
    """Of equal or ragged groups, in order or not, numbered as counters, offsets or hashes are."""
    size = min(draw.choice(2, 4, 8, 8, 16, 65, 300, 3000), max(samples // 2, 1))
    count = max(samples // size, 1)
    labels = np.minimum(np.arange(samples) // size, count - 1)
    if draw.below(3) == 0:
        labels = np.sort(draw.integers((samples,), count))
    order = draw.choice("grouped", "shuffled", "shuffled", "interleaved")
    if order != "grouped":
        labels = draw.rng.permutation(labels) if order == "shuffled" else np.arange(samples) % count
    wide = draw.wide_ids and draw.below(4) == 0
    # Strides make ids that a narrower integer would merge. One past 2²⁴ would let a function that
    # makes a table of every id fill the memory, where 2⁴⁰ is refused at once.
    strides = [stride for stride in (1, 1, 1, 7, 2**8, 2**16) if stride * count <= 2**24]
    stride = draw.choice(*strides, *[2**40] * wide)
    starts = (2**32 - count // 2, 2**62) if wide else (0, 0, -count, 40_000, 2**24, 2**31 - 2**25)
    return np.asarray(draw.choice(*starts) + stride * draw.rng.permutation(count)[labels])


def _grouped(draw: Draw, *kinds: int) -> Case:
    shape = draw.shape()
    if draw.below(2) == 0:
        return {"rewards": _rewards(draw, (*shape, *kinds))}
    if isinstance(draw, RealDraw):
        samples = min(math.prod(shape), _MOST_SAMPLES)
        return {"rewards": _rewards(draw, (samples, *kinds)), "group_ids": _real_ids(draw, samples)}
    flat = (9 if math.prod(shape) > 3 else math.prod(shape),)
    return {"rewards": _rewards(draw, (*flat, *kinds)), "group_ids": _IDS[draw.integers(flat, 5)]}


def _comparison(draw: Draw) -> Case:
    return draw.options(
        baseline=("leave_one_out",),
        scale=("batch", "none"),
        ddof=(0,),
        eps=(1e-4, 0.25),
        singleton=("reward",),
    )


def _estimator(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "rewards": _rewards(draw, shape),
        "group_ids": _real_ids(draw, shape[0])
        if isinstance(draw, RealDraw)
        else _IDS[draw.integers(shape[:1], 2)],
        **draw.maybe(mask=draw.mask(shape)),
        **_comparison(draw),
        **draw.options(whiten=(True,)),
    }


def _several(draw: Draw) -> Case:
    options = draw.options(weights=((0.5, 2.0),), scale=("none",), ddof=(0,))
    return {**_grouped(draw, 2), **options, "eps": draw.setting("eps", 0.25, 0.01)}


SPECS = (
    Spec(
        "group_advantages",
        FAMILY,
        lambda draw: {**_grouped(draw), **_comparison(draw)},
        oracle.group_advantages,
        ("advantages",),
        traits=traits("groups", "empty"),
        shows_nan=(),
        stated=(
            Stated(
                "a constant group", {"rewards": [[0.7] * 3, [10.1] * 3, [0.9] * 3]}, [[0.0] * 3] * 3
            ),
            Stated("a constant group", {"rewards": [[0.9] * 7, [10.1] * 7]}, [[0.0] * 7] * 2),
            Stated("a constant group", {"rewards": [[0.7] * 8, [0.1] * 8]}, [[0.0] * 8] * 2),
            Stated("a constant group", {"rewards": [0.7] * 8, "group_ids": [3] * 8}, [0.0] * 8),
            Stated("a constant group", {"rewards": [10.1] * 9, "group_ids": [3] * 9}, [0.0] * 9),
            Stated(
                "a tiny spread on a large mean",
                {"rewards": [[4096.0, 4096.0, 4096.0 + 2**-11]], "eps": 0.0},
                [[-(3**-0.5), -(3**-0.5), 2 * 3**-0.5]],
            ),
        ),
    ),
    Spec(
        "GroupAdvantage",
        FAMILY,
        _estimator,
        oracle.group_estimate,
        ESTIMATE,
        traits=traits("mask", "groups", "empty"),
        shows_nan=(),
        as_function=on_trajectory,
    ),
    Spec(
        "group_signal",
        FAMILY,
        _grouped,
        oracle.group_signal,
        ("keep", "unscored"),
        traits=traits("groups", "empty"),
        shows_nan=(),
    ),
    Spec(
        "multi_reward_advantages",
        FAMILY,
        _several,
        oracle.multi_reward_advantages,
        ("advantages",),
        traits=traits("groups", "empty"),
        shows_nan=(),
    ),
    Spec(
        "combine_rewards",
        FAMILY,
        lambda draw: {
            "rewards": _rewards(draw, (*draw.shape(), 2)),
            **draw.options(weights=((0.5, 2.0),)),
        },
        oracle.combine_rewards,
        ("rewards",),
        traits=traits("empty"),
        shows_nan=(),
    ),
)
