"""Proximal policy optimisation (Schulman et al. 2017)."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import bind
from rlnn_core.arrays import Array, HostArray
from rlnn_core.blocks.estimators import GAE
from rlnn_core.blocks.value_losses import ClippedValueLoss
from rlnn_core.config.control import PPOConfig
from rlnn_core.control.env_learner import Decision, EnvLearner, Metrics
from rlnn_core.control.experience.normalizers import RewardScaler
from rlnn_core.control.experience.rollout import Rollout, rows_or_sequences
from rlnn_core.control.experience.validation import checked_rollout
from rlnn_core.control.networks.actor_critic import ActorCritic
from rlnn_core.control.networks.network import stage
from rlnn_core.control.networks.ppo_network import acting_modules, is_small, make_network, on_host
from rlnn_core.control.networks.protocols import PPOStepConfig
from rlnn_core.control.networks.trunk import TrunkActorCritic
from rlnn_core.engine.cpu_kernels.host_engine import preload
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths.schedules import remaining_share
from rlnn_core.maths.whitening import whiten
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss, ValueLoss
from rlnn_core.records import Trajectory
from rlnn_core.runtime.contract import Adam, Module, Repeating
from rlnn_core.storage.state import Stateful, nested
from rlnn_core.trees import map_leaves

if TYPE_CHECKING:
    from rlnn_core.control.envs.making import AnyEnv
    from rlnn_core.control.experience.collector import Explorer
    from rlnn_core.control.experience.native_collector import NativeCollector

_OF_RETURNS = ("rewards", "terminated", "truncated", "mask")
_MOST_COPIES_ON_HOST = 128
"""Beyond it NumPy's products start threads, which fight with the framework's."""


class _Batch(NamedTuple):
    observations: Array
    actions: Array
    old_log_probs: Array
    advantages: Array
    returns: Array
    old_values: Array
    mask: Array
    ended: Array
    """For a recurrent policy: whether the next step starts from a blank state."""


class PPO(EnvLearner[PPOConfig]):
    """Proximal policy optimisation, for Box, Discrete, MultiDiscrete or MultiBinary actions.

    Args:
        env: An id, a function that makes an environment, one environment, a vector environment
            in any reset mode, or a `FunctionalEnv`.
        config: A `PPOConfig`.
        seed: Sets the weights, the noise and the episodes, alike on every backend.
        device: Where to train. By default, the best device present.
        actor, critic: Your own native modules, as `ActorCritic` describes them.
        cell: Your own recurrent module, `(inputs, state) -> (outputs, state)`, in place of a GRU.
        estimator: An `AdvantageEstimator`, in place of GAE.
        policy_loss: A `PolicyLoss`, in place of the clipped one.
        value_loss: A `ValueLoss`, in place of the squared error.
    """

    algorithm = "ppo"
    _config_type = PPOConfig
    _vital = ("loss", "grad_norm")
    _structural = (*EnvLearner._structural, "shared_trunk")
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
        cell: Module | None = None,
    ) -> None:
        self._configure(config)
        config = self.config
        super().__init__(env, seed, device, data_parallel=config.data_parallel)
        copies = self._collector.stepper.copies
        self._require_room_for(
            f"rollout_steps={config.rollout_steps} in {copies} copies",
            config.rollout_steps * copies,
        )
        if policy_loss is not None and config.clip_schedule != "constant":
            raise ArgumentValueError("clip_schedule cannot reach your own policy_loss; drop one")
        self._interval = config.rollout_steps
        self._estimator = estimator or bind(GAE, self.engine)(config.gamma, config.lam)
        self._scale_rewards = RewardScaler(config.gamma)
        modules = {"actor": actor, "critic": critic, "cell": cell}
        losses = {"policy_loss": policy_loss, "value_loss": value_loss}
        make = partial(self._make, modules, device, **losses)
        self._assemble(make, **modules, estimator=estimator, **losses)
        preload()

    def _make(
        self,
        own: dict[str, Module | None],
        device: str | None,
        policy_loss: Any,
        value_loss: Any,
    ) -> None:
        config = self.config
        if value_loss is None and config.value_clip_eps is not None:
            value_loss = bind(ClippedValueLoss, self.engine)(config.value_clip_eps)
        self.network = network = make_network(
            self.engine,
            config,
            self._modules,
            self._collector,
            own,
            adam=Adam(eps=config.adam_eps),
            policy_loss=policy_loss,
            value_loss=value_loss,
            device=device,
            data_parallel=config.data_parallel,
        )
        self.actor, self.critic = network.actor, network.critic
        self._networks, acting = {"network": network}, acting_modules(network)
        self._acts_on_host = own["actor"] is own["cell"] is None and is_small(network)
        # A stranger's module might change a dtype at its first step, which a loop cannot carry.
        self._loops = isinstance(self.runtime, Repeating) and all(x is None for x in own.values())
        self._native: NativeCollector | None = None
        self._staged_decide = stage(type(network)._decide, network, only=acting)
        self._staged_batch = stage(self._batch, network, only=[*acting, "critic"])
        self._staged_step = stage(self._step, network)
        self._staged_steps = stage(self._steps, network)

    def update(self, rollout: Rollout, *, progress: float = 0.0) -> dict[str, float]:
        """Train on a rollout of the current policy, and return metrics averaged over its steps.

        `progress`, from 0 to 1, is how far along the schedules are.
        """
        checks.number("progress", progress, checks.UNIT)
        return self._report(self._train_on(checked_rollout(rollout, self._collector), progress))

    def _collect(self, length: int) -> Rollout:
        from rlnn_core.control.experience.native_collector import NativeCollector

        collector = self._collector
        self._draw_from(collector, afresh=not collector.running)
        if not collector.running:
            collector.start()
        if self.config.data_parallel or not NativeCollector.suits(collector, self.runtime):
            rollout = collector.collect(self._explorer(), length)
            self._environment.share_statistics()
            return rollout
        self._native = self._native or NativeCollector(collector, self.network, self.runtime)
        return self._native.collect(self._noise(self._rng, length, collector.stepper.copies))

    def _decide(self, inputs: HostArray, rng: np.random.Generator | None) -> Decision:
        noise = None if rng is None else self._noise(rng, len(inputs))
        actions, state = map(self._on_host, self._staged_decide(inputs, noise))
        return self._sane(actions), state

    def _explorer(self) -> Explorer:
        if not self._acts_on_host or self._collector.stepper.copies > _MOST_COPIES_ON_HOST:
            return self._explore
        network = on_host(self.network)

        def explore(inputs: HostArray) -> Decision:
            actions, state = network._decide(inputs, self._noise(self._rng, len(inputs)))
            return self._sane(actions), state

        return explore

    def _noise(self, rng: np.random.Generator, *rows: int) -> HostArray:
        decode = self._collector.decode
        draw = rng.random if decode.choices else rng.standard_normal
        return draw((*rows, *decode.shape), np.float32)

    def _deployed(self) -> tuple[dict[str, Module], Callable[[Array], tuple[Array, Array]]]:
        modules = self.network._trainable.modules
        return {name: modules[name] for name in acting_modules(self.network)}, self.network._decide

    def _train_on(self, rollout: Rollout, progress: float) -> list[Metrics]:
        config = self.config
        rate = config.learning_rate * remaining_share(config.schedule, progress)
        self.network.set_learning_rate(rate)
        if config.scale_rewards:
            read = {name: self._on_host(getattr(rollout, name)) for name in _OF_RETURNS}
            rollout = rollout._replace(rewards=self._scale_rewards(rollout._replace(**read)))
        batch, scheduled = self._staged_batch(rollout), self._scheduled(progress)
        length = config.sequence_length if self._collector.layout.memory else None
        copies, steps = rollout.rewards.shape
        units = rows_or_sequences(copies, steps, length)
        parts = min(math.ceil(units.size / config.minibatch_size), len(units))
        epochs = (units[self._rng.permutation(len(units))] for _ in range(config.epochs))
        minibatches = (rows for order in epochs for rows in np.array_split(order, parts))
        history = []
        if self._loops and config.target_kl is None and len(units) % parts == 0:
            every = np.concatenate(list(epochs)).reshape(
                config.epochs * parts, -1, *units.shape[1:]
            )
            stacked = self._staged_steps(batch, every, scheduled)
            columns = (self.engine.to_numpy(x).tolist() for x in stacked.values())
            history = [dict(zip(stacked, row, strict=True)) for row in zip(*columns, strict=True)]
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
        ended = None
        if self._collector.layout.memory:
            ended = xp.logical_or(rollout.terminated, rollout.truncated)
            ended = flat(ended if rollout.mask is None else xp.logical_or(ended, ~rollout.mask))
        return _Batch(
            observations, actions, log_probs, advantages, returns, values, flat(rollout.mask), ended
        )

    def _steps(
        self, network: ActorCritic, batch: _Batch, rows: Array, scheduled: dict[str, Array]
    ) -> dict[str, Array]:
        return network._repeat(lambda view, x: self._step(view, batch, x, scheduled), rows)

    def _step(
        self, network: ActorCritic, batch: _Batch, rows: Array, scheduled: dict[str, Array]
    ) -> dict[str, Array]:
        """`rows` are [rows], or [sequences, time] with −1 beyond a short sequence's end."""
        config, xp = self.config, self.engine.xp
        minibatch: _Batch = map_leaves(lambda x: None if x is None else x[rows], batch)
        if rows.ndim == 2:
            real = rows >= 0 if batch.mask is None else xp.logical_and(rows >= 0, minibatch.mask)
            minibatch = minibatch._replace(mask=real)
        if config.whiten_advantages:
            minibatch = minibatch._replace(advantages=whiten(minibatch.advantages, minibatch.mask))
        if self.runtime.ranks.size > 1:
            minibatch = self._own_rows(minibatch)
        *arrays, mask, ended = minibatch
        if isinstance(network, TrunkActorCritic) and ended is not None:
            carries = xp.concat([xp.ones_like(ended[:, :1]), ~ended[:, :-1]], axis=1)
            network = network.in_sequences(carries)
            *arrays, mask = (xp.reshape(x, (-1, *x.shape[2:])) for x in (*arrays, mask))
        settings = PPOStepConfig(
            config.clip_eps,
            config.value_coef,
            config.entropy_coef,
            config.max_grad_norm,
            clip_value=False,
        )
        named = dict(zip(_Batch._fields, arrays, strict=False))
        return network.ppo_step(**named, mask=mask, config=settings._replace(**scheduled))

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
