"""The `StochasticPolicy` and `DeterministicPolicy` protocols.

Their steps take the critic itself and not its outputs, so the gradient passes through it to the
actor even when the observations are `TensorData`.
"""

from __future__ import annotations

from collections.abc import Callable

from rlnn_core.arguments import checks
from rlnn_core.arrays import A, Array
from rlnn_core.control.networks import outputs
from rlnn_core.control.networks.network import Network
from rlnn_core.control.networks.protocols import ContinuousQFunction, Sample
from rlnn_core.errors import ArgumentTypeError
from rlnn_core.maths import kinks
from rlnn_core.maths.actor_losses import sac_actor_loss, td3_actor_loss
from rlnn_core.maths.squashed import TanhGaussian
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Module

LOG_STD_BOUNDS = (-20.0, 2.0)


class _Actor(Network):
    def _a_critic(self, critic: ContinuousQFunction) -> ContinuousQFunction:
        if not hasattr(critic, "twin_q_values"):
            raise ArgumentTypeError(
                f"critic must be a ContinuousQFunction, got {type(critic).__name__}; "
                "its outputs alone would carry no gradient to the actor"
            )
        self._require_apart(critic)
        return critic


class StochasticPolicy(_Actor):
    """A Gaussian policy squashed by tanh, for SAC.

    Args:
        actor: A module that returns (mean, log_std), or the two side by side. log_std is held
            within [−20, 2].
        learning_rate: The optimiser's, until `set_learning_rate`.
        adam: An `Adam(...)` with its other settings.
        actor_loss: It is called as `sac_actor_loss` is.
        seed: Of the noise that actions are drawn with.
        device: Where the modules go. By default, the best device present.
    """

    actor: Module

    def __init__(
        self,
        actor: Module,
        *,
        learning_rate: float = 3e-4,
        adam: Adam | None = None,
        actor_loss: Callable[..., Array] = sac_actor_loss,
        seed: int = 0,
        device: str | None = None,
    ) -> None:
        super().__init__(
            {"actor": actor},
            targets=False,
            learning_rate=learning_rate,
            adam=adam,
            seed=seed,
            device=device,
        )
        self._actor_loss = actor_loss

    def sample_actions(self, observations: A, *, noise: A | None = None) -> Sample[A]:
        """A reparameterised draw. `noise` is standard normal, in the actions' shape."""
        return self._run(self._sample, observations=observations, noise=noise)

    def deterministic_action(self, observations: A) -> A:
        """tanh of the mean."""
        return self._run(self._mode, observations=observations)  # type: ignore[no-any-return]

    def actor_step(
        self, observations: A, critic: ContinuousQFunction, alpha: float, *, noise: A | None = None
    ) -> dict[str, A]:
        """One step on mean(α · log π − min(Q₁, Q₂)), which leaves the critic as it is.

        The metrics are `actor_loss`, `actor_grad_norm` and `entropy`, which is −mean(log π).
        """
        checks.setting("alpha", alpha, checks.NON_NEGATIVE)
        if noise is None:
            noise = self._run(lambda **x: self._noise(self._mode(**x)), observations=observations)
        return self._train(
            StochasticPolicy._actor_step,
            self._a_critic(critic),
            observations=observations,
            alpha=float(alpha) if checks.is_number(alpha) else alpha,
            noise=noise,
        )

    def _policy(self, observations: Array) -> TanhGaussian[Array]:
        mean, log_std = outputs.gaussian(self.actor(self._fed(observations)), observations)
        return TanhGaussian(mean, kinks.clip(self.engine.xp, log_std, *LOG_STD_BOUNDS))

    def _mode(self, observations: Array) -> Array:
        return self._policy(observations).mode()

    def _sample(self, observations: Array, noise: Array) -> Sample[Array]:
        policy = self._policy(observations)
        actions, log_probs, _ = policy.sample(self._noise(policy.mean) if noise is None else noise)
        return Sample(actions, log_probs)

    def _actor_step(
        self, critic: ContinuousQFunction, observations: Array, alpha: Array, noise: Array
    ) -> dict[str, Array]:
        def loss_fn(network: StochasticPolicy) -> Loss[Array]:
            actions, log_probs = network._sample(observations, noise)
            first, second = critic.twin_q_values(observations, actions)
            value = self._actor_loss(log_probs, first, alpha=alpha, twin_q_values=second)
            return Loss(value, {"entropy": -self.engine.xp.mean(log_probs)})

        loss, grad_norm = self._minimize(loss_fn)
        return {"actor_loss": loss.value, **loss.metrics, "actor_grad_norm": grad_norm}


class DeterministicPolicy(_Actor):
    """A policy that gives one action, with a target copy, for TD3.

    Args:
        actor: A module from observations to [batch, actions].
        max_action: An action is this times the tanh of what `actor` returns.
        learning_rate: The optimiser's, until `set_learning_rate`.
        adam: An `Adam(...)` with its other settings.
        actor_loss: It is called as `td3_actor_loss` is.
        device: Where the modules go. By default, the best device present.
    """

    actor: Module
    target_actor: Module

    def __init__(
        self,
        actor: Module,
        *,
        max_action: float = 1.0,
        learning_rate: float = 3e-4,
        adam: Adam | None = None,
        actor_loss: Callable[..., Array] = td3_actor_loss,
        device: str | None = None,
    ) -> None:
        super().__init__(
            {"actor": actor}, targets=True, learning_rate=learning_rate, adam=adam, device=device
        )
        self._max_action = checks.number("max_action", max_action, checks.POSITIVE)
        self._actor_loss = actor_loss

    def act(self, observations: A) -> A:
        return self._run(self._act, observations=observations)  # type: ignore[no-any-return]

    def target_act(self, observations: A) -> A:
        return self._with_target().act(observations)

    def actor_step(self, observations: A, critic: ContinuousQFunction) -> dict[str, A]:
        """One step on −mean Q₁, which leaves the critic as it is."""
        rule = DeterministicPolicy._actor_step
        return self._train(rule, self._a_critic(critic), observations=observations)

    def soft_update_target(self, tau: float) -> None:
        """target ← τ · online + (1 − τ) · target."""
        self._update_targets(tau)

    def _act(self, observations: Array) -> Array:
        unbounded = outputs.rows("actor", self.actor(self._fed(observations)), observations)
        return self._max_action * self.engine.xp.tanh(unbounded)

    def _actor_step(self, critic: ContinuousQFunction, observations: Array) -> dict[str, Array]:
        def loss_fn(network: DeterministicPolicy) -> Loss[Array]:
            return Loss(
                self._actor_loss(critic.q_value(observations, network._act(observations))), {}
            )

        loss, grad_norm = self._minimize(loss_fn)
        return {"actor_loss": loss.value, "actor_grad_norm": grad_norm}
