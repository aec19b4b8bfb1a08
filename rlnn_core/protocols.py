"""The four roles that a learner lets its user fill."""

from typing import Protocol, runtime_checkable

from rlnn_core.arrays import A, Array
from rlnn_core.records import Estimate, Loss, Trajectory


@runtime_checkable
class AdvantageEstimator(Protocol):
    """Turns a `Trajectory` into advantages and returns of its rewards' shape."""

    @property
    def requires(self) -> tuple[str, ...]:
        """The `Trajectory` fields that must be present, besides `rewards`."""

    def __call__(self, trajectory: Trajectory[A], /) -> Estimate[A]: ...


@runtime_checkable
class PolicyLoss(Protocol):
    """A loss whose gradient flows to `log_probs` alone."""

    def __call__(
        self, log_probs: A, old_log_probs: A, advantages: A, mask: A | None = None, /
    ) -> Loss[A]: ...


@runtime_checkable
class ValueLoss(Protocol):
    """A loss whose gradient flows to `values` alone."""

    def __call__(
        self, values: A, old_values: A, returns: A, mask: A | None = None, /
    ) -> Loss[A]: ...


@runtime_checkable
class EntropyTuner(Protocol):
    """Adjusts the weight α of an entropy term, so that the policy's entropy meets a target."""

    def alpha(self) -> float:
        """The current weight."""

    def update(self, log_probs: Array, target_entropy: float, /) -> float:
        """Take one step, and return the loss from before it."""
