"""Soft actor-critic (Haarnoja et al. 2018)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from rlnn_core.arguments.binding import bind
from rlnn_core.arrays import Array, HostArray
from rlnn_core.blocks.controller import ControllerState
from rlnn_core.blocks.entropy_tuner import EntropyTuner, EntropyTunerState
from rlnn_core.config.control import SACConfig
from rlnn_core.control.env_learner import Decision, Metrics
from rlnn_core.control.experience.rollout import Transitions
from rlnn_core.control.networks.actors import StochasticPolicy
from rlnn_core.control.networks.critics import ContinuousQFunction
from rlnn_core.control.networks.network import stage
from rlnn_core.control.replay_learner import ReplayLearner
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError
from rlnn_core.maths.actor_losses import sac_actor_loss
from rlnn_core.maths.entropy_targets import continuous_target_entropy
from rlnn_core.maths.targets import twin_q_target
from rlnn_core.protocols import ValueLoss
from rlnn_core.runtime.contract import Module
from rlnn_core.storage.state import Stateful

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv


class SAC(ReplayLearner[SACConfig]):
    """Soft actor-critic, for a Box of bounded actions.

    Args:
        env: An id, a function that makes an environment, one environment, a vector environment
            in any reset mode, or a `FunctionalEnv`.
        config: A `SACConfig`.
        seed: Sets the weights, the noise and the episodes, alike on every backend.
        device: Where to train. By default, the best device present.
        actor: Your own native module, as `StochasticPolicy` describes it.
        critics: A pair of your own modules, as `ContinuousQFunction` describes them.
        target: The critics' target, called as `twin_q_target` is.
        value_loss: A `ValueLoss`, in place of the squared error.
        actor_loss: Called as `sac_actor_loss` is.
        tuner: An `EntropyTuner`, in place of the one that `config` describes.
    """

    algorithm = "sac"
    _config_type = SACConfig
    _traced = ("gamma", "tau", "alpha", "auto_entropy")

    def __init__(
        self,
        env: AnyEnv,
        config: SACConfig | None = None,
        *,
        seed: int = 0,
        device: str | None = None,
        actor: Module | None = None,
        critics: Sequence[Module] | None = None,
        target: Callable[..., Array] = twin_q_target,
        value_loss: ValueLoss | None = None,
        actor_loss: Callable[..., Array] = sac_actor_loss,
        tuner: EntropyTuner | None = None,
    ) -> None:
        self._configure(config)
        super().__init__(env, seed, device)
        self.tuner, self._target = self._tuner(tuner), target
        self._target_entropy = self.config.target_entropy
        if self._target_entropy is None:
            self._target_entropy = continuous_target_entropy(self._collector.decode.size)
        self._assemble(
            partial(self._make, actor, critics, actor_loss, value_loss, device),
            actor=actor,
            critics=critics,
            value_loss=value_loss,
            tuner=tuner,
            target=None if target is twin_q_target else target,
            actor_loss=None if actor_loss is sac_actor_loss else actor_loss,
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
        self.policy = policy = bind(StochasticPolicy, self.engine)(
            self._modules.make(actor, 2 * size, gain=0.01),
            adam=self._adam,
            actor_loss=actor_loss,
            device=device,
        )
        policy._layout = self._collector.layout
        if actor is not None:
            self._modules.probe("actor", policy.deterministic_action, size)
        self.critics = self._twin_critics(policy, critics, value_loss, device)
        self._networks = {"policy": policy, "critics": self.critics}

        def sample(policy: StochasticPolicy, inputs: Array, noise: Array) -> Array:
            return policy.sample_actions(inputs, noise=noise).actions

        self._sample = stage(sample, policy, only=["actor"])
        self._greedy = stage(StochasticPolicy.deterministic_action, policy, only=["actor"])
        self._staged_step = stage(self._step, policy, self.critics)

    def _decide(self, inputs: HostArray, rng: np.random.Generator | None) -> Decision:
        actions = (
            self._greedy(inputs)
            if rng is None
            else self._sample(inputs, self._normal(len(inputs), rng))
        )
        return self._sane(self.engine.to_numpy(actions)), None

    def _deployed(self) -> tuple[dict[str, Module], Callable[[Array], tuple[Array, None]]]:
        return {"actor": self.policy.actor}, lambda rows: (self.policy._mode(rows), None)

    def _update(self, batch: Transitions | None, progress: float) -> Metrics:
        batch = batch or self.sample()
        noise = self._normal(len(batch.rewards)), self._normal(len(batch.rewards))
        self.tuner.state, metrics = self._staged_step(self.tuner.state, batch, *noise)
        return dict(metrics)

    def _step(
        self,
        policy: StochasticPolicy,
        critics: ContinuousQFunction,
        tuned: EntropyTunerState[Array],
        batch: Transitions,
        next_noise: Array,
        noise: Array,
    ) -> tuple[EntropyTunerState[Array], Metrics]:
        config, alpha = self.config, self.engine.xp.exp(tuned.log_alpha)
        if not config.auto_entropy:
            alpha = self.engine.zero(alpha) + config.alpha
        following = policy.sample_actions(batch.next_observations, noise=next_noise)
        targets = self._target(
            batch.rewards,
            *critics.target_twin_q_values(batch.next_observations, following.actions),
            terminated=batch.terminated,
            gamma=config.gamma,
            next_log_probs=following.log_probs,
            alpha=alpha,
        )
        metrics = critics.critic_step(batch.observations, batch.actions, targets)
        metrics |= policy.actor_step(batch.observations, critics, alpha, noise=noise)
        if config.auto_entropy:
            tuned, _ = self.tuner.step(tuned, -metrics["entropy"], self._target_entropy)  # type: ignore[arg-type]
        critics.soft_update_targets(config.tau)
        return tuned, {**metrics, "alpha": alpha}

    def _tuner(self, given: EntropyTuner | None) -> EntropyTuner:
        config, device = self.config, self.runtime.device
        if given is None:
            own = bind(EntropyTuner, self.engine)
            return own(config.learning_rate, device, initial_alpha=config.alpha)
        if not isinstance(given, EntropyTuner) or given.engine is not self.engine:
            raise ArgumentTypeError(f"tuner must be this backend's EntropyTuner, got {given!r}")
        if not config.auto_entropy:
            raise ArgumentValueError("tuner would never step with auto_entropy off; drop one")
        given.state = EntropyTunerState(*(self.engine.to_device(x, device) for x in given.state))
        return given

    def _parts(self) -> dict[str, Stateful]:
        return {**super()._parts(), "tuner": ControllerState(self.tuner, self.runtime)}
