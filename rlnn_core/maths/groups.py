"""Advantages that compare the answers to one prompt. A NaN reward means unscored."""

from collections.abc import Sequence
from typing import Generic, Literal, NamedTuple, TypeAlias, get_args

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arguments.shortcut import are_shares, shortcut
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ShapeError
from rlnn_core.maths import kinks, whitening
from rlnn_core.maths.grouping import Groups, centre, read_groups
from rlnn_core.maths.reductions import never_zero, tally

Baseline: TypeAlias = Literal["mean", "leave_one_out"]
Scale: TypeAlias = Literal["group", "batch", "none"]
Singleton: TypeAlias = Literal["zero", "reward"]
_BASELINES, _SCALES, _SINGLETONS = get_args(Baseline), get_args(Scale), get_args(Singleton)


class GroupSignal(NamedTuple, Generic[A]):
    """What `group_signal` returns.

    - `keep`: for each sample, whether it is scored and its group's rewards are not all equal.
    - `unscored`: how many samples have no reward.
    """

    keep: A
    unscored: A


def group_advantages(
    rewards: A,
    group_ids: A | None = None,
    *,
    baseline: Baseline = "mean",
    scale: Scale = "group",
    ddof: int = 1,
    eps: float = 1e-6,
    singleton: Singleton = "zero",
) -> A:
    """(R − baseline) / (σ + eps) for each sample; by default GRPO's (Shao et al. 2024).

    `rewards` is [prompts, group], or flat with integer `group_ids` in any order. The baseline is
    the group's mean, or that of its other members. σ is that of the group or of the whole batch,
    with the divisor n − `ddof`. Dr. GRPO is `scale="none"`, and RLOO adds `"leave_one_out"`.

    A constant group, an unscored sample and a group of one get exactly 0, unless
    `singleton="reward"`, which gives the last a baseline of 0 and a group σ of 1. An unscored
    sample enters no statistic. Nothing receives a gradient.

    >>> import numpy as np
    >>> group_advantages(np.array([1.0, 5.0, 3.0, np.nan]), np.array([7, 2, 7, 7]), scale="none")
    array([-1.,  0.,  1.,  0.])
    """
    usual = baseline in _BASELINES and scale in ("group", "none") and singleton in _SINGLETONS
    if group_ids is None and usual and type(ddof) is int and ddof in (0, 1) and are_shares(eps):
        settings = baseline == "leave_one_out", scale == "group", ddof, eps
        if fused := shortcut("group_advantages", (rewards,), *settings):
            return fused[0]  # type: ignore[no-any-return]
    call = Call(rewards=rewards, group_ids=group_ids)
    groups, scores = read_groups(call, call.shape), call.constant("rewards", allow="finite or NaN")
    return call.result(compare(call, groups, scores, baseline, scale, ddof, eps, singleton))


def check_comparison(baseline: Baseline, scale: Scale, ddof: int, singleton: Singleton) -> None:
    checks.choice("baseline", baseline, _BASELINES)
    checks.choice("scale", scale, _SCALES)
    checks.choice("singleton", singleton, _SINGLETONS)
    checks.whole_number("ddof", ddof, most=1)


def compare(
    call: Call[object],
    groups: Groups,
    rewards: Array,
    baseline: Baseline,
    scale: Scale,
    ddof: int,
    eps: float | Array,
    singleton: Singleton,
) -> Array:
    check_comparison(baseline, scale, ddof, singleton)
    xp, eps = call.xp, call.setting("eps", eps, checks.NON_NEGATIVE)
    rewards, scored, size, deviations, gain = centre(xp, groups, rewards)
    advantages = deviations
    if baseline == "leave_one_out":
        advantages = deviations * size / kinks.at_least(xp, size - 1, 1.0)
    if scale == "none":
        advantages, lone = advantages / gain, 1.0
    elif scale == "batch":
        _, variance, common = whitening.spread(call, rewards, scored, ddof)
        # With no spread only a lone sample's kept reward is not 0, and ε alone would blow it up.
        divisor = never_zero(xp, xp.sqrt(variance)) + eps * common
        advantages, lone = advantages * (common / gain) / divisor, common / divisor
    else:
        variance = groups.total(deviations * deviations) / kinks.at_least(xp, size - ddof, 1.0)
        std = xp.sqrt(variance)
        advantages, lone = advantages / never_zero(xp, std + eps * gain), 1 / (1 + eps)
    if singleton == "reward":
        advantages = xp.where(size == 1, rewards * lone, advantages)
    return advantages if scale == "none" else xp.where(scored, advantages, 0.0)


def group_signal(rewards: A, group_ids: A | None = None) -> GroupSignal[A]:
    """Which samples can teach anything, for dropping the rest as DAPO does (Yu et al. 2025).

    The arguments are those of `group_advantages`.

    >>> import numpy as np
    >>> group_signal(np.array([[1.0, 0.0], [1.0, 1.0]])).keep
    array([[ True,  True],
           [False, False]])
    """
    call = Call(rewards=rewards, group_ids=group_ids)
    xp, groups = call.xp, read_groups(call, call.shape)
    centred = centre(xp, groups, call.constant("rewards", allow="finite or NaN"))
    varies = groups.total(xp.abs(centred.deviations)) != 0
    unscored = tally(xp, ~centred.scored)
    return GroupSignal(call.result(xp.logical_and(centred.scored, varies)), call.result(unscored))


def combine_rewards(rewards: A, *, weights: Sequence[float] | None = None) -> A:
    """The weighted sum over the last axis. A missing part counts 0, unless all are missing.

    >>> import numpy as np
    >>> combine_rewards(np.array([[1.0, np.nan], [np.nan, np.nan]]), weights=[2, 3])
    array([ 2., nan])
    """
    call = Call(rewards=rewards)
    xp, parts = call.xp, _weighted_parts(call, weights)
    total = sum(weight * xp.where(xp.isnan(part), 0.0, part) for weight, part in parts)
    return call.result(xp.where(_any_scored(xp, parts), total, float("nan")))


def multi_reward_advantages(
    rewards: A,
    group_ids: A | None = None,
    *,
    weights: Sequence[float] | None = None,
    scale: Literal["batch", "none"] = "batch",
    ddof: int = 1,
    eps: float = 1e-6,
) -> A:
    """GDPO (Liu et al. 2026): each reward is normalised in its group before they are added.

        S = Σ_k w_k · group_advantages(R_k)          A = S / (σ(S) + eps)

    `rewards` is as for `group_advantages`, with a further last axis for k. σ is over the scored
    samples of the batch, in which S already has the mean 0. Nothing receives a gradient.

    >>> import numpy as np
    >>> rewards = np.array([[[0.0, 0.0], [1.0, 50.0]]])
    >>> multi_reward_advantages(rewards, scale="none", ddof=0).round(3)
    array([[-2.,  2.]])
    """
    call = Call(rewards=rewards, group_ids=group_ids)
    checks.choice("scale", scale, ("batch", "none"))
    xp, parts = call.xp, _weighted_parts(call, weights)
    groups = read_groups(call, call.shape[:-1])
    total = sum(
        weight * compare(call, groups, part, "mean", "group", ddof, eps, "zero")
        for weight, part in parts
    )
    if scale == "batch":
        _, variance, gain = whitening.spread(call, total, _any_scored(xp, parts), ddof)
        floor = call.setting("eps", eps, checks.NON_NEGATIVE) * gain
        total = total * gain / never_zero(xp, xp.sqrt(variance) + floor)
    return call.result(total)


def _weighted_parts(
    call: Call[object], weights: Sequence[float] | None
) -> list[tuple[float | Array, Array]]:
    call.needs_axis("the kinds of reward")
    kinds = call.shape[-1]
    weights = [1.0] * kinds if weights is None else checks.sequence("weights", weights)
    if kinds == 0 or len(weights) != kinds:
        raise ShapeError(
            f"rewards of shape {tuple(call.shape)} needs at least one kind on its last axis, and "
            f"weights one entry for each, got {len(weights)}"
        )
    rewards = call.constant("rewards", allow="finite or NaN")
    return [
        (call.setting("weights", weight, checks.FINITE), rewards[..., kind])
        for kind, weight in enumerate(weights)
    ]


def _any_scored(xp: Namespace, parts: list[tuple[float | Array, Array]]) -> Array:
    return xp.any(xp.stack([~xp.isnan(part) for _, part in parts]), axis=0)
