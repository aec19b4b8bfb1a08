"""The `ActorCritic` protocol."""

from __future__ import annotations

import math
from collections.abc import Mapping

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import bind
from rlnn_core.arguments.shortcut import shortcut
from rlnn_core.arrays import A, Array
from rlnn_core.blocks.adapting import require_loss
from rlnn_core.blocks.policy_losses import ClippedPolicyLoss
from rlnn_core.blocks.value_losses import ClippedValueLoss
from rlnn_core.control.networks import outputs
from rlnn_core.control.networks.network import Network
from rlnn_core.control.networks.protocols import Evaluation, PPOStepConfig, Sample
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError
from rlnn_core.maths.discrete import MaskedCategorical
from rlnn_core.maths.distributions import Categorical, Gaussian
from rlnn_core.maths.kinks import MAX_LOG_RATIO
from rlnn_core.maths.reductions import aggregate, never_zero
from rlnn_core.protocols import PolicyLoss, ValueLoss
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Module
from rlnn_core.tensor_data import TensorData

_DEFAULTS = PPOStepConfig()
_RANGES = {
    "clip_eps": checks.LIMIT,
    "value_coef": checks.NON_NEGATIVE,
    "entropy_coef": checks.NON_NEGATIVE,
    "max_grad_norm": checks.POSITIVE_LIMIT,
}
_FUSED_METRICS = (
    *("policy_loss", "value_loss", "entropy"),
    *("clip_fraction", "approx_kl", "value_clip_fraction"),
)


class ActorCritic(Network):
    """An actor and a critic under one optimiser. They may share layers.

    Args:
        actor: A module that returns logits if `discrete`, and otherwise (mean, log_std), or the
            two side by side.
        critic: A module that returns [batch] or [batch, 1].
        discrete: Whether actions are indices.
        learning_rate: The optimiser's, until `set_learning_rate`.
        adam: An `Adam(...)` with its other settings.
        policy_loss, value_loss: These replace the clipped losses, and then keep their own ε.
        seed: Of the noise that actions are drawn with.
        device: Where the modules go. By default, the best device present.
        data_parallel: Each rank's step takes its own rows, and is that of all their rows together.
    """

    actor: Module
    critic: Module
    _beneath: Mapping[str, Module] = {}
    """Modules that both read."""
    _parts: outputs.Parts | None = None

    def __init__(
        self,
        actor: Module,
        critic: Module,
        *,
        discrete: bool = True,
        learning_rate: float = 3e-4,
        adam: Adam | None = None,
        policy_loss: PolicyLoss | None = None,
        value_loss: ValueLoss | None = None,
        seed: int = 0,
        device: str | None = None,
        data_parallel: bool = False,
    ) -> None:
        super().__init__(
            {"actor": actor, "critic": critic, **self._beneath},
            targets=False,
            learning_rate=learning_rate,
            adam=adam,
            seed=seed,
            device=device,
            data_parallel=data_parallel,
        )
        if adam is not None and adam.max_grad_norm < math.inf:
            raise ArgumentValueError("set max_grad_norm in each step's PPOStepConfig, not in adam")
        self._discrete = checks.switch("discrete", discrete)
        self._policy_loss, self._value_loss = policy_loss, value_loss

    def act(self, observations: A, *, noise: A | None = None) -> Sample[A]:
        """A draw, and its log-probability. `noise` is what the distribution's `sample` takes."""

        def act(observations: Array, noise: Array) -> Sample[Array]:
            policy = self._policy(observations)
            noise = self._noise(policy[0], uniform=self._discrete) if noise is None else noise
            actions = self.engine.stop_gradient(policy.sample(noise))
            return Sample(actions, policy.log_prob(actions))

        return self._run(act, observations=observations, noise=noise)

    def deterministic_action(self, observations: A) -> A:
        """The likeliest action."""
        return self._run(self._mode, observations=observations)  # type: ignore[no-any-return]

    def value(self, observations: A) -> A:
        return self._run(self._value, observations=observations)  # type: ignore[no-any-return]

    def evaluate(self, observations: A, actions: A) -> Evaluation[A]:
        return self._run(self._evaluate, observations=observations, actions=actions)

    def ppo_step(
        self,
        observations: A,
        actions: A,
        old_log_probs: A,
        advantages: A,
        returns: A,
        old_values: A,
        config: PPOStepConfig = _DEFAULTS,
        *,
        mask: A | None = None,
    ) -> dict[str, A]:
        """One step on policy_loss + value_coef · value_loss − entropy_coef · entropy.

        The advantages are used as given. The metrics are those three terms, `loss`, `grad_norm`
        and the losses' own, such as `approx_kl` and `clip_fraction`.
        """
        if not isinstance(config, PPOStepConfig):
            raise ArgumentTypeError(f"config must be a PPOStepConfig, got {config!r}")
        checks.settings(config, **_RANGES)
        if isinstance(actions, TensorData):  # Compiled code could not refuse a stray action.
            self.evaluate(observations, actions)
        numbers = {name: getattr(config, name) for name in _RANGES}
        numbers["value_clip_eps"] = config.clip_eps if config.clip_value else math.inf
        return self._train(
            ActorCritic._ppo_step,
            observations=observations,
            actions=actions,
            old_log_probs=old_log_probs,
            advantages=advantages,
            returns=returns,
            old_values=old_values,
            mask=mask,
            config={name: float(x) if checks.is_number(x) else x for name, x in numbers.items()},
        )

    def _features(self, observations: Array) -> tuple[Array, Array]:
        """What the actor and the critic are given, and any recurrent state after this step."""
        return self._fed(observations), None

    def _policy(
        self, observations: Array, features: Array = None
    ) -> outputs.Choice | Gaussian[Array]:
        output = self.actor(self._features(observations)[0] if features is None else features)
        if not self._discrete:
            return outputs.gaussian(output, observations)
        free = outputs.categorical(output, observations)
        mask = None if self._layout is None else self._layout.action_mask(observations)
        if self._parts is not None:
            return self._parts.distribution(self.engine.xp, free.logits, mask)
        return free if mask is None else MaskedCategorical(free.logits, mask)

    def _decide(self, observations: Array, noise: Array = None) -> tuple[Array, Array]:
        """A draw, or with no `noise` the mode, and any recurrent state."""
        features, state = self._features(observations)
        policy = self._policy(observations, features)
        return policy.mode() if noise is None else policy.sample(noise), state

    def _mode(self, observations: Array) -> Array:
        return self._policy(observations).mode()

    def _value(self, observations: Array, features: Array = None) -> Array:
        output = self.critic(self._features(observations)[0] if features is None else features)
        return outputs.one_per_row("critic", output, observations)

    def _evaluate(self, observations: Array, actions: Array) -> Evaluation[Array]:
        features, _ = self._features(observations)
        policy, values = self._policy(observations, features), self._value(observations, features)
        return Evaluation(policy.log_prob(actions), policy.entropy(), values)

    def _ppo_step(self, config: dict[str, Array], **batch: Array) -> dict[str, Array]:
        xp, runtime, batch = self.engine.xp, self._runtime, self._runtime.split(batch)
        if runtime.ranks.size == 1:
            loss, grad_norm = self._minimize(
                lambda net: net._loss(config, **batch), config["max_grad_norm"]
            )
            return {"loss": loss.value, "grad_norm": grad_norm, **loss.metrics}
        rows = aggregate(xp.ones_like(batch["returns"]), batch["mask"], reduce="sum")
        share = rows / never_zero(xp, runtime.total(rows))

        def own_share(network: ActorCritic) -> Loss[Array]:
            value, metrics = network._loss(config, **batch)
            return Loss(value * share, {"loss": value, **metrics})

        loss, grad_norm = self._minimize(own_share, config["max_grad_norm"])
        names = sorted(loss.metrics)  # A kernel may serve only some ranks, and in another order.
        # Through the norm, so that a lazy framework sums in one order on every rank.
        totals = runtime.total(xp.stack([loss.metrics[x] for x in names]) * share + 0 * grad_norm)
        return {"grad_norm": grad_norm, **dict(zip(names, totals, strict=True))}

    def _loss(self, config: dict[str, Array], mask: Array, **batch: Array) -> Loss[Array]:
        observations, actions = batch["observations"], batch["actions"]
        features, _ = self._features(observations)
        values, own = self._value(observations, features), self._policy(observations, features)
        usual = self._policy_loss is None and self._value_loss is None
        if usual and (fused := self._fused(own, values, mask, config, batch)):
            return fused
        now = Evaluation(own.log_prob(actions), own.entropy(), values)
        policy_loss = self._policy_loss or bind(ClippedPolicyLoss, self.engine)(config["clip_eps"])
        value_loss = self._value_loss or bind(ClippedValueLoss, self.engine)(
            config["value_clip_eps"]
        )
        policy = require_loss(
            "policy_loss",
            policy_loss(now.log_probs, batch["old_log_probs"], batch["advantages"], mask),
        )
        value = require_loss(
            "value_loss", value_loss(now.values, batch["old_values"], batch["returns"], mask)
        )
        entropy = aggregate(now.entropy, mask)
        total = policy.value + config["value_coef"] * value.value
        if not (isinstance(config["entropy_coef"], float) and config["entropy_coef"] == 0):
            total = total - config["entropy_coef"] * entropy
        terms = {"policy_loss": policy.value, "value_loss": value.value, "entropy": entropy}
        value_metrics = {f"value_{name}": metric for name, metric in value.metrics.items()}
        metrics = {**policy.metrics, **value_metrics, **terms}
        return Loss(total, {k: x for k, x in metrics.items() if k not in ("count", "value_count")})

    def _fused(
        self,
        policy: outputs.Choice | Gaussian[Array],
        values: Array,
        mask: Array,
        config: dict[str, Array],
        batch: dict[str, Array],
    ) -> Loss[Array] | None:
        """The same from a kernel, which gives the gradients too. It has no second derivative."""
        xp, first, learnt = self.engine.xp, tuple(policy), tuple(policy)
        if isinstance(policy, Gaussian):
            kernel = "gaussian_ppo_loss"
        elif isinstance(policy, MaskedCategorical):
            kernel, learnt = "ppo_loss", first[:1]
        elif isinstance(policy, Categorical):
            kernel, first = "ppo_loss", (policy.logits, policy.logits > -math.inf)
        else:
            return None
        fixed = (batch[name] for name in ("old_log_probs", "advantages", "returns", "old_values"))
        settings = (config[k] for k in ("clip_eps", "value_clip_eps", "value_coef", "entropy_coef"))
        counted = values > -math.inf if mask is None else mask
        arrays = (*first, batch["actions"], counted, values, *fixed)
        if not (found := shortcut(kernel, arrays, *settings, MAX_LOG_RATIO)):
            return None
        (total, *means), for_values, *gradients = found
        linear = xp.sum(values * for_values)
        for x, gradient in zip(learnt, gradients, strict=True):
            linear = linear + xp.sum(x * gradient)
        value = linear - self.engine.stop_gradient(linear) + total
        return Loss(value, dict(zip(_FUSED_METRICS, means, strict=True)))
