"""Gathers rollouts from an environment that the user steps."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.experience.rollout import Rollout, along_time
from rlnn_core.control.experience.validation import checked_observations, one_each, with_masks
from rlnn_core.errors import ArgumentValueError, ShapeError

if TYPE_CHECKING:
    from rlnn_core.control.experience.collector import Collector, Explorer


class _Explored(NamedTuple):
    seen: HostArray
    actions: HostArray
    state: HostArray | None
    single: bool


class OwnLoop:
    def __init__(self, collector: Collector) -> None:
        self._collector = collector
        self._explored: _Explored | None = None
        self.restart()

    def restart(self) -> None:
        """The next steps will not follow from those so far."""
        self._steps: list[Rollout] = []
        self._state: HostArray | None = None

    def explore(self, policy: Explorer, encoded: HostArray, single: bool) -> HostArray:
        collector = self._collector
        state = collector.blank_state(len(encoded)) if self._state is None else self._state
        self._explored = _Explored(*collector.decide(policy, encoded, state), single)
        actions = collector.decode(self._explored.actions)
        return actions[0] if single else actions

    def observe(
        self,
        rewards: object,
        next_observations: object,
        terminated: object,
        truncated: object,
        masks: object,
        *,
        needs_masks: bool,
    ) -> None:
        if self._explored is None:
            raise ArgumentValueError("observe() completes an explore(); call that first")
        collector, (seen, actions, state, single) = self._collector, self._explored
        name = "next_observations"
        successors, alone = checked_observations(name, next_observations, collector)
        if len(successors) != len(seen):
            raise ShapeError(f"{name} has {len(successors)} rows, not {len(seen)}")
        shape = () if single else (len(seen),)
        paid = one_each("rewards", rewards, shape).astype(np.float32)
        ends = one_each("terminated", terminated, shape) != 0
        cuts = one_each("truncated", truncated, shape) != 0
        over = ends | cuts if needs_masks else np.ones_like(ends)
        successors = with_masks(
            "next_action_mask", successors, next_observations, masks, alone, collector, over
        )
        self._steps.append(
            Rollout(seen, actions, paid, collector.kept(successors, state), ends, cuts)
        )
        self._state = None if state is None else state * ~(ends | cuts)[:, None]
        self._explored = None
        collector.steps += len(seen)

    def take_rollout(self, length: int) -> Rollout | None:
        """The steps so far, once there are `length` of them."""
        if len(self._steps) < length:
            return None
        rollout, self._steps = along_time(self._steps), []
        return rollout
