"""Proximal policy optimisation (Schulman et al. 2017)."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import bind
from rlnn_core.arrays import Array, HostArray
from rlnn_core.blocks.estimators import GAE
from rlnn_core.blocks.value_losses import ClippedValueLoss
from rlnn_core.config.control import PPOConfig
from rlnn_core.control.env_learner import EnvLearner, Metrics
from rlnn_core.control.experience.normalizers import RewardScaler
from rlnn_core.control.experience.rollout import Rollout
from rlnn_core.control.experience.validation import checked_rollout
from rlnn_core.control.networks.actor_critic import ActorCritic
from rlnn_core.control.networks.network import stage
from rlnn_core.control.networks.protocols import PPOStepConfig
from rlnn_core.engine import numpy_engine
from rlnn_core.engine.cpu_kernels.host_engine import preload
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths.schedules import remaining_share
from rlnn_core.maths.whitening import whiten
from rlnn_core.nn.mlp import MLP
from rlnn_core.nn.policies import CategoricalPolicy, GaussianPolicy
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss, ValueLoss
from rlnn_core.records import Trajectory
from rlnn_core.runtime.contract import Adam, Forward, Module
from rlnn_core.storage.state import Stateful, nested
from rlnn_core.trees import map_leaves

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv


_WIDEST_ON_HOST = 256


class _Batch(NamedTuple):
    observations: Array
    actions: Array
    old_log_probs: Array
    advantages: Array
    returns: Array
    old_values: Array
    mask: Array


class PPO(EnvLearner[PPOConfig]):
    """Proximal policy optimisation, for Box or Discrete observations and actions.

    Args:
        env: A Gymnasium id, a function that makes an environment, one environment, or a vector
            environment in any reset mode.
        config: A `PPOConfig`.
        seed: Sets the weights, the noise and the episodes, alike on every backend.
        device: Where to train. By default, the best device present.
        actor, critic: Your own native modules, as `ActorCritic` describes them.
        estimator: An `AdvantageEstimator`, in place of GAE.
        policy_loss: A `PolicyLoss`, in place of the clipped one.
        value_loss: A `ValueLoss`, in place of the squared error.
    """

    algorithm = "ppo"
    _config_type = PPOConfig
    _vital = ("loss", "grad_norm")
    _structural = (*EnvLearner._structural, "normalize_observations")
    _adjustable = (
        *("learning_rate", "schedule", "clip_eps", "clip_schedule", "entropy_coef"),
        *("entropy_schedule", "epochs", "minibatch_size", "target_kl", "scale_rewards"),
    )
    _traced = ("value_coef", "max_grad_norm", "whiten_advantages")

    def __init__(
        self,
        env: AnyEnv,
        config: PPOConfig | None = None,
        *,
        seed: int = 0,
        device: str | None = None,
        actor: Module | None = None,
        critic: Module | None = None,
        estimator: AdvantageEstimator | None = None,
        policy_loss: PolicyLoss | None = None,
        value_loss: ValueLoss | None = None,
    ) -> None:
        self._configure(config)
        super().__init__(
            env,
            seed,
            device,
            normalize_observations=self.config.normalize_observations,
            data_parallel=self.config.data_parallel,
        )
        self._note_own(
            actor=actor,
            critic=critic,
            estimator=estimator,
            policy_loss=policy_loss,
            value_loss=value_loss,
        )
        config, decode = self.config, self._collector.decode
        copies = self._collector.envs.num_envs
        self._require_room_for(
            f"rollout_steps={config.rollout_steps} in {copies} copies",
            config.rollout_steps * copies,
        )
        if policy_loss is not None and config.clip_schedule != "constant":
            raise ArgumentValueError("clip_schedule cannot reach your own policy_loss; drop one")
        if value_loss is None and config.value_clip_eps is not None:
            value_loss = bind(ClippedValueLoss, self.engine)(config.value_clip_eps)
        head = CategoricalPolicy if decode.discrete else GaussianPolicy
        self.network = network = bind(ActorCritic, self.engine)(
            self._modules.make(actor, decode.size, gain=0.01, head=head),
            self._modules.make(critic, 1),
            discrete=decode.discrete,
            adam=Adam(eps=config.adam_eps),
            policy_loss=policy_loss,
            value_loss=value_loss,
            device=device,
            data_parallel=config.data_parallel,
        )
        if actor is not None:
            self._modules.probe("actor", lambda x: network._policy(x)[0], decode.size)
        if critic is not None:
            self._modules.probe("critic", network.value)
        self.actor, self.critic = network.actor, network.critic
        self._networks, self._interval = {"network": network}, config.rollout_steps
        self._estimator = estimator or bind(GAE, self.engine)(config.gamma, config.lam)
        self._scale_rewards = RewardScaler(config.gamma)

        def sample(network: ActorCritic, inputs: Array, noise: Array) -> Array:
            return network._policy(inputs).sample(noise)

        self._sample = stage(sample, network, only=["actor"])
        self._on_host = None if actor is not None else _small_definition(network.actor)
        preload()
        self._greedy = stage(ActorCritic.deterministic_action, network, only=["actor"])
        self._staged_batch = stage(self._batch, network, only=["actor", "critic"])
        self._staged_step = stage(self._step, network)

    def update(self, rollout: Rollout, *, progress: float = 0.0) -> dict[str, float]:
        """Train on a rollout of the current policy, and return metrics averaged over its steps.

        `progress`, from 0 to 1, is how far along the schedules are.
        """
        checks.number("progress", progress, checks.UNIT)
        return self._report(self._train_on(checked_rollout(rollout, self._collector), progress))

    def _explore(self, inputs: HostArray) -> HostArray:
        return self._sane(self.engine.to_numpy(self._sample(inputs, self._noise(len(inputs)))))

    def _explorer(self) -> Callable[[HostArray], HostArray]:
        """NumPy runs a small policy in less time than any framework takes to call it."""
        if (definition := self._on_host) is None:
            return self._explore
        weights = self.runtime.weights(self.actor)

        def explore(inputs: HostArray) -> HostArray:
            policy = definition(numpy_engine.ENGINE, weights, inputs)
            return self._sane(policy.sample(self._noise(len(inputs))))

        return explore

    def _noise(self, rows: int) -> HostArray:
        if (decode := self._collector.decode).discrete:
            return self._rng.random(rows, np.float32)
        return self._rng.standard_normal((rows, decode.size), np.float32)

    def _train_on(self, rollout: Rollout, progress: float) -> list[Metrics]:
        config, size = self.config, rollout.rewards.size
        rate = config.learning_rate * remaining_share(config.schedule, progress)
        self.network.set_learning_rate(rate)
        if config.scale_rewards:
            rollout = rollout._replace(rewards=self._scale_rewards(rollout))
        batch, scheduled = self._staged_batch(rollout), self._scheduled(progress)
        parts = math.ceil(size / config.minibatch_size)
        minibatches = (
            rows
            for _ in range(config.epochs)
            for rows in np.array_split(self._rng.permutation(size), parts)
        )
        history = []
        for rows in minibatches:
            history.append(self._staged_step(batch, rows, scheduled))
            if config.target_kl is not None and self._drift(history[-1]) > config.target_kl:
                break
        self.updates += 1
        metrics = self._report(history)
        self._require_finite(nested(self.network._trainable.weights(trained=True)))
        return [{**metrics, "learning_rate": rate, "optimizer_steps": len(history)}]

    def _scheduled(self, progress: float) -> dict[str, Array]:
        """The settings that move. The others stay Python numbers, which cost less."""
        config = self.config
        schedules = {
            "clip_eps": (config.clip_eps, config.clip_schedule),
            "entropy_coef": (config.entropy_coef, config.entropy_schedule),
        }
        return {
            name: self.runtime.asarray(np.array(start * remaining_share(schedule, progress), "f"))
            for name, (start, schedule) in schedules.items()
            if schedule != "constant"
        }

    def _drift(self, metrics: dict[str, Array]) -> float:
        if "approx_kl" not in metrics:
            raise ArgumentValueError("target_kl needs a policy_loss with the metric 'approx_kl'")
        return float(self.engine.to_numpy(metrics["approx_kl"]))

    def _batch(self, network: ActorCritic, rollout: Rollout) -> _Batch:
        xp, shape = self.engine.xp, rollout.rewards.shape

        def flat(x: Array) -> Array:
            return None if x is None else xp.reshape(x, (-1, *x.shape[2:]))

        observations, actions = flat(rollout.observations), flat(rollout.actions)
        log_probs, _, values = network.evaluate(observations, actions)
        trajectory = Trajectory(
            rollout.rewards,
            values=xp.reshape(values, shape),
            next_values=xp.reshape(network.value(flat(rollout.next_observations)), shape),
            terminated=rollout.terminated,
            truncated=rollout.truncated,
            mask=rollout.mask,
        )
        advantages, returns = map(flat, self._estimator(trajectory))
        return _Batch(
            observations, actions, log_probs, advantages, returns, values, flat(rollout.mask)
        )

    def _step(
        self, network: ActorCritic, batch: _Batch, rows: Array, scheduled: dict[str, Array]
    ) -> dict[str, Array]:
        config, minibatch = self.config, map_leaves(lambda x: None if x is None else x[rows], batch)
        if config.whiten_advantages:
            minibatch = minibatch._replace(advantages=whiten(minibatch.advantages, minibatch.mask))
        if self.runtime.ranks.size > 1:
            minibatch = self._own_rows(minibatch)
        settings = PPOStepConfig(
            config.clip_eps,
            config.value_coef,
            config.entropy_coef,
            config.max_grad_norm,
            clip_value=False,
        )
        return network.ppo_step(**minibatch._asdict(), config=settings._replace(**scheduled))

    def _own_rows(self, minibatch: _Batch) -> _Batch:
        """A rank with none takes one that is masked, since it must still join in the step."""
        own = self.runtime.ranks.share([1] * len(minibatch.returns))
        rows = own if own.stop > own.start else slice(0, 1)
        part: _Batch = map_leaves(lambda x: None if x is None else x[rows], minibatch)
        mask = self.engine.xp.ones_like(part.returns) > 0 if part.mask is None else part.mask
        return part._replace(mask=mask if rows is own else self.engine.xp.zeros_like(mask))

    def _end_episodes(self) -> None:
        self._scale_rewards.end_episodes()

    def _parts(self) -> dict[str, Stateful]:
        return {**super()._parts(), "rewards": self._scale_rewards}


def _small_definition(actor: Module) -> Forward | None:
    body = actor.definition.body
    return (
        actor.definition if isinstance(body, MLP) and max(body.sizes) <= _WIDEST_ON_HOST else None
    )
