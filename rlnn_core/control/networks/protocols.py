"""The five roles that a network plays. `A` is a native array or `TensorData`.

Observations are [batch, ...]. Discrete actions are [batch], and continuous ones [batch, actions].
A step takes one optimiser step, and returns measurements from before it.
"""

from __future__ import annotations

from typing import Generic, NamedTuple, Protocol, runtime_checkable

from rlnn_core.arrays import A
from rlnn_core.storage.files import Location


class Sample(NamedTuple, Generic[A]):
    """The `actions` that a policy drew, and their `log_probs`, one for each row."""

    actions: A
    log_probs: A


class Evaluation(NamedTuple, Generic[A]):
    """For each row: the `log_probs` of its action, the policy's `entropy`, and critic `values`."""

    log_probs: A
    entropy: A
    values: A


class TDStep(NamedTuple, Generic[A]):
    """What one `td_step` measured.

    `loss` is a scalar, `td_errors` is Q − target for each row, and `grad_norm` is before clipping.
    """

    loss: A
    td_errors: A
    grad_norm: A


class PPOStepConfig(NamedTuple):
    """The settings of one `ppo_step`. Changing a number compiles nothing again.

    Args:
        clip_eps: How far the probability ratio may move from 1.
        value_coef: The value loss's weight.
        entropy_coef: The entropy bonus's weight.
        max_grad_norm: A longer gradient is scaled down to this.
        clip_value: Whether values are clipped too, by the same `clip_eps`.
    """

    clip_eps: float = 0.2
    value_coef: float = 0.5
    entropy_coef: float = 0.01
    max_grad_norm: float = 0.5
    clip_value: bool = True


class _Trainable(Protocol):
    @property
    def learning_rate(self) -> float:
        """The optimiser's learning rate."""

    def set_learning_rate(self, learning_rate: float, /) -> None:
        """Use this learning rate from the next step on."""

    def save(self, path: Location, /) -> None:
        """Write the weights."""

    def load(self, path: Location, /) -> None:
        """Read the weights."""


@runtime_checkable
class ActorCritic(_Trainable, Protocol):
    """A policy and a state value, for PPO."""

    def act(self, observations: A, /) -> Sample[A]:
        """An action drawn from the policy for each observation, and its log-probability."""

    def value(self, observations: A, /) -> A:
        """The critic's value of each observation, [batch]."""

    def evaluate(self, observations: A, actions: A, /) -> Evaluation[A]:
        """The log-probabilities of `actions`, with the policy's entropy and the critic's values."""

    def ppo_step(
        self,
        observations: A,
        actions: A,
        old_log_probs: A,
        advantages: A,
        returns: A,
        old_values: A,
        config: PPOStepConfig = ...,
        /,
    ) -> dict[str, A]:
        """One step on PPO's policy loss, value loss and entropy bonus."""


@runtime_checkable
class QFunction(Protocol):
    """A value for each discrete action, with a target copy, for DQN."""

    def q_values(self, observations: A, /) -> A:
        """The value of every action, [batch, actions]."""

    def target_q_values(self, observations: A, /) -> A:
        """`q_values` from the target copy."""

    def q_value_at(self, observations: A, actions: A, /) -> A:
        """The value of each row's own action, [batch]."""

    def td_step(
        self, observations: A, actions: A, targets: A, weights: A | None = None, /
    ) -> TDStep[A]:
        """One step of Q towards `targets`. `weights` are for prioritised replay."""

    def hard_update_target(self) -> None:
        """Copy the online network's weights to the target."""


@runtime_checkable
class ContinuousQFunction(Protocol):
    """Twin critics with target copies, for SAC and TD3. Gradients reach native `actions`."""

    def q_value(self, observations: A, actions: A, /) -> A:
        """The first critic's value, [batch]."""

    def twin_q_values(self, observations: A, actions: A, /) -> tuple[A, A]:
        """Both critics' values, each [batch]."""

    def target_twin_q_values(self, observations: A, actions: A, /) -> tuple[A, A]:
        """`twin_q_values` from the target copies."""

    def critic_step(self, observations: A, actions: A, targets: A, /) -> dict[str, A]:
        """One step of both critics towards `targets`."""

    def soft_update_targets(self, tau: float, /) -> None:
        """target ← τ · online + (1 − τ) · target."""


@runtime_checkable
class StochasticPolicy(_Trainable, Protocol):
    """A Gaussian squashed into [−1, 1], for SAC."""

    def sample_actions(self, observations: A, /) -> Sample[A]:
        """An action drawn for each observation, and its log-density."""

    def deterministic_action(self, observations: A, /) -> A:
        """The tanh of the Gaussian's mean."""

    def actor_step(
        self, observations: A, critic: ContinuousQFunction, alpha: float, /
    ) -> dict[str, A]:
        """One step on SAC's actor loss, with `alpha` as the entropy's weight."""


@runtime_checkable
class DeterministicPolicy(_Trainable, Protocol):
    """One bounded action for each observation, with a target copy, for TD3."""

    def act(self, observations: A, /) -> A:
        """The action for each observation, with no exploration noise."""

    def target_act(self, observations: A, /) -> A:
        """`act` from the target copy."""

    def actor_step(self, observations: A, critic: ContinuousQFunction, /) -> dict[str, A]:
        """One step towards actions that `critic` values more."""

    def soft_update_target(self, tau: float, /) -> None:
        """target ← τ · online + (1 − τ) · target."""
