"""Twin delayed deep deterministic policy gradient (Fujimoto et al. 2018)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rlnn_core.arguments.binding import bind
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.control import TD3Config
from rlnn_core.control.env_learner import Decision, Metrics
from rlnn_core.control.experience.rollout import Transitions
from rlnn_core.control.networks.actors import DeterministicPolicy
from rlnn_core.control.networks.critics import ContinuousQFunction
from rlnn_core.control.networks.network import stage
from rlnn_core.control.replay_learner import ReplayLearner
from rlnn_core.maths.actor_losses import td3_actor_loss
from rlnn_core.maths.targets import td3_target_actions, twin_q_target
from rlnn_core.protocols import ValueLoss
from rlnn_core.runtime.contract import Module

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv


class TD3(ReplayLearner[TD3Config]):
    """Twin delayed deep deterministic policy gradient, for a Box of bounded actions.

    Args:
        env: An id, a function that makes an environment, one environment, a vector environment
            in any reset mode, or a `FunctionalEnv`.
        config: A `TD3Config`.
        seed: Sets the weights, the noise and the episodes, alike on every backend.
        device: Where to train. By default, the best device present.
        actor: Your own native module, as `DeterministicPolicy` describes it.
        critics: A pair of your own modules, as `ContinuousQFunction` describes them.
        target: The critics' target, called as `twin_q_target` is.
        value_loss: A `ValueLoss`, in place of the squared error.
        actor_loss: Called as `td3_actor_loss` is.
    """

    algorithm = "td3"
    _config_type = TD3Config
    _adjustable = (*ReplayLearner._adjustable, "exploration_noise", "policy_delay")
    _traced = ("gamma", "tau", "target_noise", "noise_clip")

    def __init__(
        self,
        env: AnyEnv,
        config: TD3Config | None = None,
        *,
        seed: int = 0,
        device: str | None = None,
        actor: Module | None = None,
        critics: Sequence[Module] | None = None,
        target: Callable[..., Array] = twin_q_target,
        value_loss: ValueLoss | None = None,
        actor_loss: Callable[..., Array] = td3_actor_loss,
    ) -> None:
        self._configure(config)
        super().__init__(env, seed, device)
        self._target = target
        self._assemble(
            partial(self._make, actor, critics, actor_loss, value_loss, device),
            actor=actor,
            critics=critics,
            value_loss=value_loss,
            target=None if target is twin_q_target else target,
            actor_loss=None if actor_loss is td3_actor_loss else actor_loss,
        )

    def _make(
        self,
        actor: Module | None,
        critics: Sequence[Module] | None,
        actor_loss: Callable[..., Array],
        value_loss: ValueLoss | None,
        device: str | None,
    ) -> None:
        size = self._collector.decode.size
        self.policy = policy = bind(DeterministicPolicy, self.engine)(
            self._modules.make(actor, size, gain=0.01),
            adam=self._adam,
            actor_loss=actor_loss,
            device=device,
        )
        policy._layout = self._collector.layout
        if actor is not None:
            self._modules.probe("actor", policy.act, size)
        self.critics = self._twin_critics(policy, critics, value_loss, device)
        self._networks = {"policy": policy, "critics": self.critics}
        self._greedy = stage(DeterministicPolicy.act, policy, only=["actor"])
        self._staged_critic_step = stage(self._critic_step, policy, self.critics)
        self._staged_actor_step = stage(self._actor_step, policy, self.critics)

    def _decide(self, inputs: HostArray, rng: np.random.Generator | None) -> Decision:
        actions = self._sane(self.engine.to_numpy(self._greedy(inputs)))
        if rng is None:
            return actions, None
        noise = self.config.exploration_noise * self._normal(len(inputs), rng)
        return np.asarray(np.clip(actions + noise, -1, 1)), None

    def _deployed(self) -> tuple[dict[str, Module], Callable[[Array], tuple[Array, None]]]:
        return {"actor": self.policy.actor}, lambda rows: (self.policy._act(rows), None)

    def _update(self, batch: Transitions | None, progress: float) -> Metrics:
        batch = batch or self.sample()
        metrics = self._staged_critic_step(batch, self._normal(len(batch.rewards)))
        if self.updates % self.config.policy_delay == 0:
            metrics |= self._staged_actor_step(batch.observations)
        return dict(metrics)

    def _critic_step(
        self,
        policy: DeterministicPolicy,
        critics: ContinuousQFunction,
        batch: Transitions,
        noise: Array,
    ) -> Metrics:
        config = self.config
        next_actions = td3_target_actions(
            policy.target_act(batch.next_observations),
            noise,
            sigma=config.target_noise,
            noise_clip=config.noise_clip,
        )
        targets = self._target(
            batch.rewards,
            *critics.target_twin_q_values(batch.next_observations, next_actions),
            terminated=batch.terminated,
            gamma=config.gamma,
        )
        return critics.critic_step(batch.observations, batch.actions, targets)

    def _actor_step(
        self, policy: DeterministicPolicy, critics: ContinuousQFunction, observations: Array
    ) -> Metrics:
        metrics = policy.actor_step(observations, critics)
        critics.soft_update_targets(self.config.tau)
        policy.soft_update_target(self.config.tau)
        return metrics
