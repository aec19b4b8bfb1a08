"""The `QFunction` and `ContinuousQFunction` protocols."""

from __future__ import annotations

import numpy as np

from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.blocks.adapting import require_loss
from rlnn_core.control.networks import outputs
from rlnn_core.control.networks.network import Network
from rlnn_core.control.networks.protocols import TDStep
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths.distributions import pick
from rlnn_core.maths.value_losses import squared_value_loss
from rlnn_core.protocols import ValueLoss
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Adam, Module
from rlnn_core.tensor_data import TensorData


class _Critic(Network):
    _value_loss: ValueLoss | None

    def _regress(self, values: Array, targets: Array, weights: Array = None) -> Array:
        if self._value_loss is None:
            return squared_value_loss(values, targets, scale=1.0, weights=weights)
        options = {} if weights is None else {"weights": weights}
        old_values = self.engine.stop_gradient(values)
        loss = self._value_loss(values, old_values, targets, None, **options)
        return require_loss("value_loss", loss).value


class QFunction(_Critic):
    """The values of discrete actions, with a target copy, for DQN.

    Args:
        q: A module from observations to [batch, actions].
        learning_rate: The optimiser's, until `set_learning_rate`.
        adam: An `Adam(...)` with its other settings.
        value_loss: Replaces the mean squared error. It is given `weights=` when there are any.
        device: Where the modules go. By default, the best device present.
    """

    q: Module
    target_q: Module

    def __init__(
        self,
        q: Module,
        *,
        learning_rate: float = 3e-4,
        adam: Adam | None = None,
        value_loss: ValueLoss | None = None,
        device: str | None = None,
    ) -> None:
        super().__init__(
            {"q": q}, targets=True, learning_rate=learning_rate, adam=adam, device=device
        )
        self._value_loss = value_loss

    def q_values(self, observations: A) -> A:
        return self._run(self._all, observations=observations)  # type: ignore[no-any-return]

    def target_q_values(self, observations: A) -> A:
        return self._with_target().q_values(observations)

    def q_value_at(self, observations: A, actions: A) -> A:
        return self._run(self._at, observations=observations, actions=actions)  # type: ignore[no-any-return]

    def td_step(
        self, observations: A, actions: A, targets: A, weights: A | None = None
    ) -> TDStep[A]:
        """One step on mean(weights · (Q − targets)²)."""
        if isinstance(actions, TensorData):  # Compiled code could not refuse a stray action.
            self.q_value_at(observations, actions)
        batch = {"actions": actions, "targets": targets, "weights": weights}
        return self._train(QFunction._td_step, observations=observations, **batch)

    def hard_update_target(self) -> None:
        self._update_targets(1.0)

    def soft_update_target(self, tau: float) -> None:
        """target ← τ · online + (1 − τ) · target."""
        self._update_targets(tau)

    def _all(self, observations: Array) -> Array:
        return outputs.rows("q", self.q(self._fed(observations)), observations)

    def _at(self, observations: Array, actions: Array) -> Array:
        table = self._all(observations)
        call = Call(q_values=table, actions=actions)
        call.has_shape("actions", table.shape[:-1])
        return pick(call, table, call.integers("actions", below=table.shape[-1]))

    def _td_step(
        self, observations: Array, actions: Array, targets: Array, weights: Array
    ) -> TDStep[Array]:
        def loss_fn(network: QFunction) -> Loss[Array]:
            values = network._at(observations, actions)
            return Loss(self._regress(values, targets, weights), {"errors": values - targets})

        loss, grad_norm = self._minimize(loss_fn)
        return TDStep(loss.value, loss.metrics["errors"], grad_norm)


class ContinuousQFunction(_Critic):
    """Twin values of continuous actions, with target copies, for SAC and TD3.

    Args:
        q1, q2: Modules from (observations, actions) to [batch] or [batch, 1].
        learning_rate: The optimiser's, until `set_learning_rate`.
        adam: An `Adam(...)` with its other settings.
        value_loss: Replaces the mean squared error.
        device: Where the modules go. By default, the best device present.
    """

    q1: Module
    q2: Module
    target_q1: Module
    target_q2: Module

    def __init__(
        self,
        q1: Module,
        q2: Module,
        *,
        learning_rate: float = 3e-4,
        adam: Adam | None = None,
        value_loss: ValueLoss | None = None,
        device: str | None = None,
    ) -> None:
        twins = {"q1": q1, "q2": q2}
        super().__init__(twins, targets=True, learning_rate=learning_rate, adam=adam, device=device)
        first, second = (self._runtime.weights(module) for module in (q1, q2))
        if first.keys() == second.keys() and all(
            np.array_equal(x, second[k]) for k, x in first.items()
        ):
            raise ArgumentValueError(
                "q1 and q2 have the same weights, and would stay so; give each its own seed"
            )
        self._value_loss = value_loss

    def q_value(self, observations: A, actions: A) -> A:
        """The first critic's."""
        return self._run(self._first, observations=observations, actions=actions)  # type: ignore[no-any-return]

    def twin_q_values(self, observations: A, actions: A) -> tuple[A, A]:
        return self._run(self._both, observations=observations, actions=actions)

    def target_twin_q_values(self, observations: A, actions: A) -> tuple[A, A]:
        return self._with_target().twin_q_values(observations, actions)

    def critic_step(self, observations: A, actions: A, targets: A) -> dict[str, A]:
        """One step on the sum of `q1_loss` and `q2_loss`. `critic_loss` is their mean."""
        batch = {"observations": observations, "actions": actions, "targets": targets}
        return self._train(ContinuousQFunction._critic_step, **batch)

    def soft_update_targets(self, tau: float) -> None:
        """target ← τ · online + (1 − τ) · target."""
        self._update_targets(tau)

    def _first(self, observations: Array, actions: Array) -> Array:
        outputs.require_actions(actions, observations)
        return outputs.one_per_row("q1", self.q1(self._fed(observations), actions), observations)

    def _both(self, observations: Array, actions: Array) -> tuple[Array, Array]:
        first = self._first(observations, actions)
        return first, outputs.one_per_row(
            "q2", self.q2(self._fed(observations), actions), observations
        )

    def _critic_step(self, observations: Array, actions: Array, targets: Array) -> dict[str, Array]:
        def loss_fn(network: ContinuousQFunction) -> Loss[Array]:
            first, second = (
                self._regress(q, targets) for q in network._both(observations, actions)
            )
            return Loss(first + second, {"q1_loss": first, "q2_loss": second})

        loss, grad_norm = self._minimize(loss_fn)
        return {"critic_loss": loss.value / 2, **loss.metrics, "critic_grad_norm": grad_norm}
