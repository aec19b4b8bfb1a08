"""A ring of past transitions, with n-step windows."""

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.actions import ActionDecoder
from rlnn_core.control.envs.observations import ObservationEncoder
from rlnn_core.control.experience.observation_store import SIDES, ObservationStore
from rlnn_core.control.experience.rollout import Rollout, Transitions
from rlnn_core.maths.returns import n_step_returns
from rlnn_core.memory_limit import require_room
from rlnn_core.storage.state import State

_NONE = -1


class ReplayBuffer:
    """Each slot links to the next step of its episode, so a window never crosses an episode's end.

    A link points to a newer slot, and the oldest is overwritten first, so no link goes stale.
    """

    def __init__(
        self,
        capacity: int,
        encode: ObservationEncoder,
        decode: ActionDecoder,
        *,
        gamma: float,
        n_step: int = 1,
    ) -> None:
        self.capacity, self._gamma, self._n_step = capacity, gamma, n_step
        self._observations = ObservationStore(encode, capacity)
        one_slot = {
            "actions": np.int32(0) if decode.discrete else np.zeros(decode.size, np.float32),
            "rewards": np.float32(0),
            "terminated": np.False_,
            "successors": np.int64(_NONE),
        }
        own_bytes = sum(x.nbytes for x in one_slot.values())
        require_room(capacity, own_bytes + self._observations.bytes_each_step)
        self._observations.allocate()
        self._slots = {k: np.zeros((capacity, *x.shape), x.dtype) for k, x in one_slot.items()}
        self.added = 0
        """Transitions ever stored."""
        self._open: list[int] = []
        """For each environment, its unfinished episode's latest transition, counted as `added`."""

    def __len__(self) -> int:
        return min(self.added, self.capacity)

    def add(self, rollout: Rollout) -> list[int]:
        """Store the real steps, and return their slots."""
        copies, length = rollout.rewards.shape
        if len(self._open) != copies:
            self._open = [_NONE] * copies
        filled = []
        for t in range(length):
            fields = {x: getattr(rollout, x)[:, t] for x in ("actions", "rewards", "terminated")}
            sides = [self._observations.packed(getattr(rollout, side)[:, t]) for side in SIDES]
            for copy in range(copies):
                if rollout.mask is None or rollout.mask[copy, t]:
                    ended = rollout.terminated[copy, t] or rollout.truncated[copy, t]
                    over = self.added >= self.capacity
                    self._observations.put(self.added % self.capacity, copy, sides, over=over)
                    filled.append(self._store(copy, fields, bool(ended)))
        return filled

    def end_episodes(self) -> None:
        """The next steps will not follow from those so far."""
        self._open = []

    def batch(self, slots: HostArray) -> Transitions:
        stored, last = self._slots, slots
        rewards, discounts = stored["rewards"][slots], None
        if self._n_step > 1:
            rewards, discounts, last = self._windows(slots)
        return Transitions(
            self._observations.get("observations", slots),
            stored["actions"][slots],
            rewards,
            self._observations.get("next_observations", last),
            stored["terminated"][last],
            discounts,
        )

    def state(self) -> State:
        filled = {name: column[: len(self)] for name, column in self._slots.items()}
        filled |= self._observations.state(len(self))
        return {**filled, "added": self.added, "open": list(self._open)}

    def restore(self, state: State) -> None:
        self.added, self._open = state["added"], list(state["open"])
        for name, column in self._slots.items():
            column[: len(self)] = state[name]
        self._observations.restore(state, len(self))

    def migrated(self, state: State) -> State:
        """What an earlier release stored, as `restore` takes it."""
        return self._observations.migrated(state, len(state.get("open", ())) or 1)

    def _store(self, copy: int, fields: dict[str, HostArray], ended: bool) -> int:
        slot, before = self.added % self.capacity, self._open[copy]
        for name, values in fields.items():
            self._slots[name][slot] = values[copy]
        self._slots["successors"][slot] = _NONE
        if before != _NONE and self.added - before < self.capacity:
            self._slots["successors"][before % self.capacity] = slot
        self._open[copy] = _NONE if ended else self.added
        self.added += 1
        return slot

    def _windows(self, slots: HostArray) -> tuple[HostArray, HostArray, HostArray]:
        """Each window's discounted reward, γ^(its steps − 1), and its last slot."""
        successors, path = self._slots["successors"], [slots]
        for _ in range(self._n_step - 1):
            onward = successors[path[-1]]
            path.append(np.where(onward == _NONE, path[-1], onward))
        window = np.stack(path, axis=1)
        rewards, ends = self._slots["rewards"][window], successors[window] == _NONE
        sums = n_step_returns(
            rewards, np.zeros_like(rewards), terminated=ends, n=self._n_step, gamma=self._gamma
        )
        further_steps = np.count_nonzero(~ends[:, :-1], axis=1)
        return sums[:, 0], np.asarray(self._gamma**further_steps, np.float32), path[-1]
