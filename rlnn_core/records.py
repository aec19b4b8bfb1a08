"""What the building blocks take and return. All are NamedTuples, and so pytrees everywhere."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any, Generic, NamedTuple

from rlnn_core.arrays import A
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError


class Estimate(NamedTuple, Generic[A]):
    """`advantages` for the policy and `returns` for the critic. Neither carries a gradient."""

    advantages: A
    returns: A


class Loss(NamedTuple, Generic[A]):
    """The `value` to minimise, and `metrics`: named scalar arrays to log, with no gradient."""

    value: A
    metrics: dict[str, A]


class _TrajectoryFields(NamedTuple, Generic[A]):
    rewards: A
    values: A | None
    next_values: A | None
    terminated: A | None
    truncated: A | None
    mask: A | None
    log_ratios: A | None
    group_ids: A | None
    baselines: A | None


class Trajectory(_TrajectoryFields[A]):
    """What every `AdvantageEstimator` takes. Each reads the fields that it needs.

    Arrays are [batch, time], except `group_ids` and `baselines`, which are [batch].

    - `rewards`: what each step earned. Only this may be given by position.
    - `values`, `next_values`: the critic's value of each step's observation and of its true
      successor, which after a time limit is the final observation and not the next episode's first.
    - `terminated`: the step ended its episode for good. `truncated`: it was cut short.
      `done` is refused, since it does not say which.
    - `mask`: the steps that count.
    - `log_ratios`: log π(a) − log μ(a), for data from another policy μ.
    - `group_ids`: rows with one id answer one prompt. `baselines`: a reward to beat, for each row.
    """

    __slots__ = ()

    def __new__(
        cls,
        rewards: A,
        *_rest: object,
        values: A | None = None,
        next_values: A | None = None,
        terminated: A | None = None,
        truncated: A | None = None,
        mask: A | None = None,
        log_ratios: A | None = None,
        group_ids: A | None = None,
        baselines: A | None = None,
        done: None = None,
    ) -> Trajectory[A]:
        if done is not None:
            raise ArgumentTypeError(
                "done does not say whether to bootstrap; pass terminated and truncated apart"
            )
        rest = (values, next_values, terminated, truncated, mask, log_ratios, group_ids, baselines)
        # Transforms and pickle rebuild a NamedTuple from all of its fields, by position.
        if _rest and len(_rest) != len(rest):
            raise ArgumentTypeError("Trajectory takes only rewards by position; name the rest")
        return tuple.__new__(cls, (rewards, *(_rest or rest)))


def require_fields(trajectory: Trajectory[A], fields: Iterable[str], user: str) -> None:
    """Raise unless `trajectory` has all the `fields` that the estimator called `user` needs."""
    if not isinstance(trajectory, Trajectory):
        raise ArgumentTypeError(
            f"{user} takes a Trajectory, got {type(trajectory).__name__}; "
            "build one with Trajectory(rewards, ...)"
        )
    missing = [field for field in fields if getattr(trajectory, field) is None]
    if missing:
        raise ArgumentValueError(
            f"{user} needs {', '.join(missing)}, which this Trajectory lacks; "
            f"pass Trajectory(rewards, {missing[0]}=...)"
        )


def mean_numbers(results: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    """Each number's mean over the results that have it."""
    names = sorted({k for result in results for k, x in result.items() if isinstance(x, Real)})
    return {name: fmean(result[name] for result in results if name in result) for name in names}
