"""What SAC, TD3 and DQN share: they act into a replay buffer, and learn from samples of it."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import bind
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.control import ReplayConfig
from rlnn_core.control.env_learner import Decision, EnvLearner, Metrics
from rlnn_core.control.experience.rollout import Rollout, Transitions
from rlnn_core.control.experience.validation import checked_rollout, checked_transitions
from rlnn_core.control.networks.critics import ContinuousQFunction
from rlnn_core.control.networks.network import Network
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, EnvError
from rlnn_core.learner import Callback
from rlnn_core.maths.schedules import remaining_share
from rlnn_core.protocols import ValueLoss
from rlnn_core.runtime.contract import Adam, Module
from rlnn_core.storage.state import State, Stateful, nested, part_of

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv

C = TypeVar("C", bound=ReplayConfig)


class ReplayLearner(EnvLearner[C]):
    _structural: ClassVar[tuple[str, ...]] = (*EnvLearner._structural, "buffer_size")
    _adjustable: ClassVar[tuple[str, ...]] = (
        *("learning_rate", "schedule", "batch_size", "learning_starts", "gradient_steps"),
    )
    _discrete = False
    _replays = True

    def __init__(self, env: AnyEnv, seed: int, device: str | None, *, n_step: int = 1) -> None:
        super().__init__(env, seed, device)
        from rlnn_core.control.experience.replay import ReplayBuffer

        config, collector = self.config, self._collector
        if not (collector.decode.discrete if self._discrete else collector.decode.bounded):
            wanted = "a Discrete action space" if self._discrete else "a Box of bounded actions"
            space, others = collector.decode.space, "ppo"
            if collector.decode.discrete or collector.decode.bounded:
                others = "sac, td3 or ppo" if self._discrete else "dqn or ppo"
            raise EnvError(f"{self.algorithm} needs {wanted}, got {space}; use {others}")
        self._require_room_for(f"batch_size={config.batch_size}", config.batch_size)
        self._replay = ReplayBuffer(
            config.buffer_size,
            collector.encode,
            collector.decode,
            gamma=config.gamma,
            n_step=n_step,
        )
        self._adam = Adam(max_grad_norm=config.max_grad_norm or math.inf)
        self._interval, self._report_steps = config.train_every, config.log_steps

    def learn(self, steps: int, *, callbacks: Sequence[Callback] = ()) -> Self:
        starts, copies = self.config.learning_starts, self._collector.stepper.copies
        if self.steps < checks.whole_number("steps", steps) <= starts - copies:
            self._warn_once(
                "learning_starts",
                f"learning_starts={starts} is beyond steps={steps}, so nothing is trained yet",
            )
        return super().learn(steps, callbacks=callbacks)

    def remember(self, rollout: Rollout) -> None:
        """Add a rollout to the replay buffer, as following on from the last one."""
        self._remember(checked_rollout(rollout, self._collector, bounded=True))

    def sample(self) -> Transitions:
        """A uniform batch from the replay buffer, normalised by any statistics as they now are."""
        self._require_memories()
        return self._batch(self._rng.integers(len(self._replay), size=self.config.batch_size))

    def update(
        self, batch: Transitions | None = None, *, progress: float = 0.0
    ) -> dict[str, float]:
        """One step of each optimiser, on `batch` or else on one from the replay buffer.

        `progress`, from 0 to 1, is how far along the schedules are.
        """
        checks.number("progress", progress, checks.UNIT)
        if batch is not None:
            batch = checked_transitions(batch, self._collector)
            if not self._discrete and not (batch.weights is None and batch.discounts is None):
                raise ArgumentValueError(f"{self.algorithm} takes no weights and no discounts")
        else:
            self._require_memories()
        return self._report([self._updated(batch, progress)])

    def _updated(self, batch: Transitions | None, progress: float) -> Metrics:
        rate = self.config.learning_rate * remaining_share(self.config.schedule, progress)
        for network in self._networks.values():
            network.set_learning_rate(rate)
        self.updates += 1
        return {**self._update(batch, progress), "learning_rate": rate, "step": self.steps}

    @abstractmethod
    def _update(self, batch: Transitions | None, progress: float) -> Metrics: ...

    def _batch(self, slots: HostArray) -> Transitions:
        batch, inputs = self._replay.batch(slots), self._collector.inputs
        if self._collector.normalizer is None:
            return batch
        return batch._replace(
            observations=inputs(batch.observations),
            next_observations=inputs(batch.next_observations),
        )

    def _explore(self, inputs: HostArray) -> Decision:
        if self.steps >= self.config.learning_starts:
            return self._decide(inputs, self._rng)
        return self._anywhere(inputs, self._rng), None

    def _anywhere(self, inputs: HostArray, rng: np.random.Generator) -> HostArray:
        """Actions that are uniform over the legal ones."""
        rows, size = len(inputs), self._collector.decode.size
        if (legal := self._collector.layout.action_mask(inputs)) is not None:
            return np.asarray(np.where(legal, rng.random((rows, size)), -1).argmax(axis=1))
        if self._discrete:
            return rng.integers(size, size=rows)
        return rng.uniform(-1, 1, (rows, size)).astype(np.float32)

    def _train_on(self, rollout: Rollout, progress: float) -> list[Metrics]:
        self._remember(rollout)
        if self.steps < self.config.learning_starts or not self._replay:
            return []
        return [self._updated(None, progress) for _ in range(self.config.gradient_steps)]

    def _remember(self, rollout: Rollout) -> None:
        self._replay.add(rollout)

    def _require_memories(self) -> None:
        if not self._replay:
            raise ArgumentValueError("the replay buffer is empty; call remember(collect()) first")

    def _normal(self, rows: int, rng: np.random.Generator | None = None) -> Array:
        return (rng or self._rng).standard_normal((rows, self._collector.decode.size), np.float32)

    def _twin_critics(
        self,
        policy: Network,
        given: Sequence[Module] | None,
        value_loss: ValueLoss | None,
        device: str | None,
    ) -> ContinuousQFunction:
        if given is not None and not (isinstance(given, (tuple, list)) and len(given) == 2):
            raise ArgumentTypeError("critics must be a pair of modules, each with its own weights")
        size = self._collector.decode.size
        twins = [self._modules.make(q, 1, extra_inputs=size) for q in given or (None, None)]
        critics = bind(ContinuousQFunction, self.engine)(
            *twins, adam=self._adam, value_loss=value_loss, device=device
        )
        critics._layout = self._collector.layout
        policy._require_apart(critics)
        if given is not None:
            self._modules.probe("critics", lambda *x: critics.twin_q_values(*x)[1], actions=size)
        return critics

    def _end_episodes(self) -> None:
        self._replay.end_episodes()

    def _migrated(self, stored: State) -> State:
        others = {name: x for name, x in stored.items() if not name.startswith("replay.")}
        return {**others, **nested({"replay": self._replay.migrated(part_of(stored, "replay"))})}

    def _parts(self) -> dict[str, Stateful]:
        return {**super()._parts(), "replay": self._replay}
