"""Advantages along time."""

import numpy as np

from rlnn_conformance.oracle import reductions
from rlnn_conformance.oracle.balls import Ball, where
from rlnn_conformance.oracle.sums import ahead, discounted
from rlnn_conformance.oracle.tables import Table, counted


class Steps:
    """Lays each row's counted steps side by side along the last axis, and puts results back."""

    def __init__(self, shape: tuple[int, ...], mask: Table | None, axis: int = -1) -> None:
        self._mask, self._axis = counted(shape, mask), axis
        counts = np.moveaxis(self._mask, axis, -1)
        self._order = np.argsort(~counts, axis=-1, kind="stable")
        self._counts = np.take_along_axis(counts, self._order, -1)

    def table(self, x: Table) -> Table:
        packed = np.take_along_axis(np.moveaxis(x, self._axis, -1), self._order, -1)
        return np.where(self._counts, packed, np.zeros((), x.dtype))

    def packed(self, *balls: Ball) -> list[Ball]:
        return [x.moved(self.table) for x in balls]

    def going_on(self, *ends: Table | None) -> Table:
        """Whether the next counted step belongs to the same episode."""
        going = ahead(self._counts)
        for flags in ends:
            if flags is not None:
                going &= self.table(flags) == 0
        return going

    def unpacked(self, x: Ball) -> Ball:
        def back(packed: Table) -> Table:
            table = np.empty(packed.shape)
            np.put_along_axis(table, self._order, packed, -1)
            return np.where(self._mask, np.moveaxis(table, -1, self._axis), 0.0)

        return x.moved(back)


def bootstrapped(rewards: Ball, next_values: Ball, terminated: Table, gamma: float) -> Ball:
    return rewards + where(terminated == 0, gamma * next_values, 0.0)


def gae(
    rewards: Ball,
    values: Ball,
    next_values: Ball,
    terminated: Table,
    truncated: Table | None = None,
    mask: Table | None = None,
    gamma: float = 0.99,
    lam: float = 0.95,
    axis: int = -1,
) -> tuple[Ball, Ball]:
    steps = Steps(rewards.shape, mask, axis)
    errors, values = steps.packed(
        bootstrapped(rewards, next_values, terminated, gamma) - values, values
    )
    decay = where(steps.going_on(terminated, truncated), errors.beside(gamma) * lam, 0.0)
    advantages = discounted(errors, decay)
    return steps.unpacked(advantages), steps.unpacked(advantages + values)


def masked_gae(
    token_rewards: Ball,
    values: Ball,
    mask: Table,
    gamma: float = 1.0,
    lam: float = 0.95,
    whiten: bool = True,
    ddof: int = 0,
) -> tuple[Ball, Ball]:
    steps = Steps(values.shape, mask)
    next_values = steps.unpacked(steps.packed(values)[0].moved(ahead))
    never = np.zeros(values.shape, bool)
    advantages, returns = gae(token_rewards, values, next_values, never, None, mask, gamma, lam)
    return (reductions.whiten(advantages, mask, ddof) if whiten else advantages), returns
