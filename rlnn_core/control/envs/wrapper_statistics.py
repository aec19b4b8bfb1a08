"""The running statistics of Gymnasium's normalising wrappers, which a fresh copy would lack."""

from collections.abc import Sequence
from operator import itemgetter
from typing import Any, TypeAlias

import numpy as np
from gymnasium.wrappers.utils import RunningMeanStd

from rlnn_core.control.envs.vector import Vector, layers, of_copies

Statistics: TypeAlias = dict[str, dict[str, Any]]
"""Each wrapper's mean, variance and count, as JSON, under the name of its attribute."""

OBSERVATIONS, RETURNS = "obs_rms", "return_rms"


def read_statistics(envs: Vector) -> Statistics:
    """Pooled over the copies, each of which keeps its own."""
    found = {}
    for name in (OBSERVATIONS, RETURNS):
        own = [vars(layer)[name] for layer in layers(envs) if name in vars(layer)]
        held = [x for x in own[:1] or of_copies(envs, name) if isinstance(x, RunningMeanStd)]
        if held:
            found[name] = _pooled([(x.mean, x.var, x.count) for x in held], [1] * len(held))
    return found


def of_all_ranks(shares: Sequence[tuple[Statistics, int]]) -> Statistics:
    """From each rank's own, and its number of copies."""
    each, copies = zip(*shares, strict=True)
    moments = itemgetter("mean", "var", "count")
    return {name: _pooled([moments(x[name]) for x in each], copies) for name in each[0]}


def _pooled(parts: Sequence[tuple[Any, Any, float]], copies: Sequence[int]) -> dict[str, Any]:
    means, variances, counts = (np.array(x, float) for x in zip(*parts, strict=True))
    mean = np.average(means, 0, counts * copies)
    variance = np.average(variances + (means - mean) ** 2, 0, counts * copies)
    count = float(np.average(counts, weights=copies))
    return {"mean": mean.tolist(), "var": variance.tolist(), "count": count}


def write_statistics(envs: Vector, statistics: Statistics) -> None:
    for name in read_statistics(envs).keys() & statistics.keys():
        _put(envs, name, statistics[name], RunningMeanStd)


def freeze_for_evaluation(envs: Vector, of_training: Statistics) -> bool:
    """Rewards pass unscaled. Says whether observations are normalised as in training."""
    own = read_statistics(envs)
    if RETURNS in own:
        _put(envs, RETURNS, {"mean": 0.0, "var": 1.0, "count": 1.0}, _Frozen)
    if OBSERVATIONS in own and OBSERVATIONS in of_training:
        _put(envs, OBSERVATIONS, of_training[OBSERVATIONS], _Frozen)
    return (OBSERVATIONS in own) == (OBSERVATIONS in of_training)


class _Frozen(RunningMeanStd):
    """The two wrappers' own switches have one name, so only the outer could be reached."""

    def update(self, x: object) -> None:
        return None


def _put(envs: Vector, name: str, values: dict[str, Any], kind: type[RunningMeanStd]) -> None:
    def made() -> RunningMeanStd:
        held = kind()
        held.mean, held.var = np.array(values["mean"]), np.array(values["var"])
        held.count = values["count"]
        return held

    for layer in layers(envs):
        if name in vars(layer):
            setattr(layer, name, made())
            return
    layer.set_attr(name, [made() for _ in range(layer.num_envs)])  # type: ignore[attr-defined]
