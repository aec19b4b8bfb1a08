"""The `AdvantageEstimator` that compares answers to one prompt."""

import math
from dataclasses import dataclass
from typing import ClassVar

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array
from rlnn_core.blocks.estimators import Estimator
from rlnn_core.maths import groups, whitening
from rlnn_core.maths.grouping import read_groups
from rlnn_core.maths.reductions import row_lengths
from rlnn_core.records import Estimate, Trajectory


@dataclass(frozen=True, kw_only=True)
class GroupAdvantage(Estimator):
    """`group_advantages` of each row's total reward, given to each of its counted tokens.

    A row with a NaN reward, or with nothing counted, is unscored. The returns are each row's total.

    - `baseline`: subtract the group's `"mean"`, or that of its other members, `"leave_one_out"`.
    - `scale`: divide by the standard deviation of the `"group"` or the `"batch"`, or by `"none"`.
    - `ddof`: a variance is divided by n − `ddof`.
    - `eps`: added to the standard deviation.
    - `singleton`: a group of one gets `"zero"`, or its own `"reward"`.
    - `whiten`: then whiten over all scored tokens. With `scale="none"`, that is REINFORCE++ with a
      baseline.
    """

    baseline: groups.Baseline = "mean"
    scale: groups.Scale = "group"
    ddof: int = 1
    eps: float = 1e-6
    singleton: groups.Singleton = "zero"
    whiten: bool = False
    requires: ClassVar[tuple[str, ...]] = ("group_ids",)

    def __post_init__(self) -> None:
        groups.check_comparison(self.baseline, self.scale, self.ddof, self.singleton)
        checks.settings(self, eps=checks.NON_NEGATIVE)
        checks.switch("whiten", self.whiten)

    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]:
        call = Call(
            rewards=trajectory.rewards, group_ids=trajectory.group_ids, mask=trajectory.mask
        )
        call.same_shape("mask")
        xp, counted = call.xp, call.mask()
        members = read_groups(call, call.shape[:-1])
        rewards = call.constant("rewards", counted, allow="finite or NaN")
        totals = xp.where(row_lengths(xp, rewards, counted) > 0, xp.sum(rewards, axis=-1), math.nan)
        by_row = groups.compare(
            call, members, totals, self.baseline, self.scale, self.ddof, self.eps, self.singleton
        )
        scored = xp.broadcast_to(~xp.isnan(totals)[:, None], call.shape)
        scored = scored if counted is None else xp.logical_and(scored, counted)
        advantages = xp.where(scored, by_row[:, None], 0.0)
        if self.whiten:
            advantages = whitening.standardize(call, advantages, scored, self.ddof)
        return Estimate(advantages, xp.where(scored, totals[:, None], 0.0))
