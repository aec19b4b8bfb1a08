"""Statistics within groups of samples, in time and memory that grow with the batch alone."""

import math
from typing import NamedTuple

from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ShapeError
from rlnn_core.maths.magnitudes import gain_for
from rlnn_core.maths.reductions import never_zero
from rlnn_core.maths.steps import step_ahead


class _Blocks:
    """Each line along the last axis is a group."""

    def __init__(self, call: Call[object]) -> None:
        self._xp = call.xp

    def total(self, x: Array) -> Array:
        return self._xp.sum(x, axis=-1, keepdims=True)

    def member(self, x: Array, eligible: Array) -> Array:
        if x.shape[-1] == 0:
            return x
        return self._xp.max(self._xp.where(eligible, x, -math.inf), axis=-1, keepdims=True)

    def reach(self, sizes: Array) -> Array:
        return self._xp.max(sizes, axis=-1, keepdims=True) if sizes.shape[-1] else sizes


class _ById:
    """Sorting makes each group a run, and a reverse scan gathers each run into its first place.

    So ids may be any integers, and no shape depends on their values.
    """

    def __init__(self, call: Call[object], ids: Array) -> None:
        xp = self._xp = call.xp
        self._scan = call.engine.reverse_scan
        self._order = xp.argsort(ids)
        ordered = xp.take(ids, self._order, axis=0)
        self._run_goes_on = ordered == step_ahead(xp, ordered)
        self._first = xp.searchsorted(ordered, ids)

    def total(self, x: Array) -> Array:
        return self._gather(x, self._run_goes_on)

    def member(self, x: Array, eligible: Array) -> Array:
        passes = ~self._xp.take(eligible, self._order, axis=0)
        return self._gather(x, self._xp.logical_and(self._run_goes_on, passes))

    def reach(self, sizes: Array) -> Array:
        """The scan has no maximum. A sum is near enough, even one that overflows."""
        return self.total(sizes)

    def _gather(self, x: Array, onward: Array) -> Array:
        xp = self._xp
        scanned = self._scan(xp.take(x, self._order, axis=0), xp.astype(onward, x.dtype))
        return xp.take(scanned, self._first, axis=0)


Groups = _Blocks | _ById


def read_groups(call: Call[object], shape: tuple[int, ...]) -> Groups:
    """The grouping of samples of this `shape`: by `group_ids` if there are any, or else by rows."""
    if not call.given("group_ids"):
        if len(shape) != 2:
            raise ShapeError(
                f"without group_ids the samples must be [prompts, group], got {tuple(shape)}; "
                "reshape the rewards, or pass group_ids"
            )
        return _Blocks(call)
    if len(shape) != 1:
        raise ShapeError(f"with group_ids the samples must be flat, got {tuple(shape)}")
    call.has_shape("group_ids", shape)
    ids = call.integers("group_ids", least=None)
    return _ById(call, ids) if shape[0] > 0 else _Blocks(call)


class Centred(NamedTuple):
    rewards: Array
    """With 0 for an unscored sample."""
    scored: Array
    size: Array
    """The scored samples in each one's group."""
    deviations: Array
    """From the group's mean, times `gain`: exactly 0 in a constant group, and if unscored."""
    gain: Array
    """Each group's own factor, which keeps its squares in range."""


def centre(xp: Namespace, groups: Groups, rewards: Array) -> Centred:
    scored = ~xp.isnan(rewards)
    rewards = xp.where(scored, rewards, 0.0)
    size = groups.total(xp.astype(scored, rewards.dtype))
    halves = 0.5 * rewards  # Their differences cannot overflow.
    # Taking off one member first is exact for equal rewards, whose mean could round.
    member, count = groups.member(halves, scored), never_zero(xp, size)
    rough_mean = member + groups.total(xp.where(scored, halves - member, 0.0) / count)
    # That member may be an outlier, whose size would cost the others their last digits.
    shifted = xp.where(scored, halves - rough_mean, 0.0)
    gain = gain_for(xp, groups.reach(xp.abs(shifted)))
    shifted = shifted * gain
    deviations = xp.where(scored, shifted - groups.total(shifted) / count, 0.0)
    return Centred(rewards, scored, size, deviations, 0.5 * gain)
