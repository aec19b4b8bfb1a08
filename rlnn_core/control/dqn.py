"""Deep Q-learning (Mnih et al. 2015), with double targets, n-step windows and priorities."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rlnn_core.arguments.binding import bind
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.control import DQNConfig
from rlnn_core.control.env_learner import Decision, Metrics
from rlnn_core.control.experience.priorities import Priorities
from rlnn_core.control.experience.rollout import Rollout, Transitions
from rlnn_core.control.networks.critics import QFunction
from rlnn_core.control.networks.network import stage
from rlnn_core.control.networks.protocols import TDStep
from rlnn_core.control.replay_learner import ReplayLearner
from rlnn_core.maths.distributions import Categorical
from rlnn_core.maths.targets import q_learning_target
from rlnn_core.protocols import ValueLoss
from rlnn_core.runtime.contract import Module
from rlnn_core.storage.state import Stateful

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv

_RULED_OUT = -1e30
"""An illegal action's value. It is finite, so that any target may multiply it by 0."""


class DQN(ReplayLearner[DQNConfig]):
    """Deep Q-learning, for Discrete actions.

    Args:
        env: An id, a function that makes an environment, one environment, a vector environment
            in any reset mode, or a `FunctionalEnv`.
        config: A `DQNConfig`.
        seed: Sets the weights, the noise and the episodes, alike on every backend.
        device: Where to train. By default, the best device present.
        q: Your own native module, from observations to [batch, actions].
        target: The target of the Q-values, called as `q_learning_target` is.
        value_loss: A `ValueLoss`, in place of the squared error.
    """

    algorithm = "dqn"
    _config_type = DQNConfig
    _adjustable = (
        *ReplayLearner._adjustable,
        "exploration_steps",
        "final_epsilon",
        "priority_beta",
        "target_update_every",
    )
    _structural = (*ReplayLearner._structural, "prioritized")
    _discrete = True

    def __init__(
        self,
        env: AnyEnv,
        config: DQNConfig | None = None,
        *,
        seed: int = 0,
        device: str | None = None,
        q: Module | None = None,
        target: Callable[..., Array] = q_learning_target,
        value_loss: ValueLoss | None = None,
    ) -> None:
        self._configure(config)
        super().__init__(env, seed, device, n_step=self.config.n_step)
        # Longer windows are summed with γ as they are stored.
        self._traced = ("double_dqn", "gamma") if self.config.n_step == 1 else ("double_dqn",)
        config, self._target = self.config, target
        self._priorities = (
            Priorities(config.buffer_size, config.priority_alpha) if config.prioritized else None
        )
        self._assemble(
            partial(self._make_network, q, value_loss, device),
            q=q,
            value_loss=value_loss,
            target=None if target is q_learning_target else target,
        )

    def _make_network(
        self, q: Module | None, value_loss: ValueLoss | None, device: str | None
    ) -> None:
        size = self._collector.decode.size
        self.network = network = bind(QFunction, self.engine)(
            self._modules.make(q, size), adam=self._adam, value_loss=value_loss, device=device
        )
        network._layout = self._collector.layout
        if q is not None:
            self._modules.probe("q", network.q_values, size)
        self._networks = {"network": network}
        self._greedy = stage(self._best, network, only=["q"])
        self._staged_step = stage(self._step, network)

    def _best(self, network: QFunction, inputs: Array) -> Array:
        return Categorical(self._of_legal(network.q_values(inputs), inputs)).mode()

    def _of_legal(self, q_values: Array, inputs: Array) -> Array:
        legal = self._collector.layout.action_mask(inputs)
        return q_values if legal is None else self.engine.xp.where(legal, q_values, _RULED_OUT)

    def _epsilon(self) -> float:
        left = max(0.0, 1 - self.steps / self.config.exploration_steps)
        return self.config.final_epsilon + (1 - self.config.final_epsilon) * left

    def _decide(self, inputs: HostArray, rng: np.random.Generator | None) -> Decision:
        if rng is None:
            return self._sane(self.engine.to_numpy(self._greedy(inputs))), None
        wanders = rng.random(len(inputs)) < self._epsilon()
        anywhere = self._anywhere(inputs, rng)
        best = anywhere if wanders.all() else self._decide(inputs, None)[0]
        return np.where(wanders, anywhere, best), None

    def _deployed(self) -> tuple[dict[str, Module], Callable[[Array], tuple[Array, None]]]:
        return {"q": self.network.q}, lambda rows: (self._best(self.network, rows), None)

    def _remember(self, rollout: Rollout) -> None:
        slots = self._replay.add(rollout)
        if self._priorities is not None:
            self._priorities.admit(slots)

    def _update(self, batch: Transitions | None, progress: float) -> Metrics:
        config, priorities = self.config, self._priorities if batch is None else None
        if priorities is not None:
            beta = config.priority_beta + (1 - config.priority_beta) * progress
            slots, weights = priorities.sample(self._rng, config.batch_size, beta)
            batch = self._batch(slots)._replace(weights=weights)
        loss, td_errors, grad_norm = self._staged_step(batch or self.sample())
        metrics = {"loss": loss, "grad_norm": grad_norm}
        if priorities is not None:
            self._report([metrics])
            priorities.update(slots, self.engine.to_numpy(td_errors))
        if self.updates % config.target_update_every == 0:
            self.network.hard_update_target()
        return {**metrics, "epsilon": self._epsilon()}

    def _step(self, network: QFunction, batch: Transitions) -> TDStep[Array]:
        successors = batch.next_observations
        following = self._of_legal(network.target_q_values(successors), successors)
        options = {}
        if self.config.double_dqn:
            options["selector_q_values"] = self._of_legal(network.q_values(successors), successors)
        backup = partial(
            self._target, terminated=batch.terminated, gamma=self.config.gamma, **options
        )
        if batch.discounts is None:
            targets = backup(batch.rewards, following)
        else:  # The target must see the true Q-values, as it need not be linear in them.
            targets = batch.rewards + batch.discounts * backup(batch.rewards * 0, following)
        return network.td_step(batch.observations, batch.actions, targets, batch.weights)

    def _parts(self) -> dict[str, Stateful]:
        own = {} if self._priorities is None else {"replay_priorities": self._priorities}
        return {**super()._parts(), **own}
