"""Implementations of `ValueLoss`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import Bound
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.maths.metrics import token_means
from rlnn_core.maths.reductions import REDUCTIONS, Reduce
from rlnn_core.maths.value_losses import clipped_errors, huber, read_errors, reduce_weighted
from rlnn_core.records import Loss


@dataclass(frozen=True, kw_only=True)
class _ValueLoss(Bound, ABC):
    reduce: Reduce = "token_mean"

    def __post_init__(self) -> None:
        checks.choice("reduce", self.reduce, REDUCTIONS)

    def __call__(
        self,
        values: A,
        old_values: A,
        returns: A,
        mask: A | None = None,
        *,
        weights: A | None = None,
        denominator: A | float | None = None,
    ) -> Loss[A]:
        def loss(denominator: object, **arrays: Array) -> Loss[Array]:
            call = Call(**arrays)
            losses, clipped, counted = self._per_token(call)
            value = reduce_weighted(call, losses, counted, self.reduce, denominator)
            return Loss(value, token_means(call, losses, counted, {"clip_fraction": clipped}))

        arrays = {"values": values, "old_values": old_values, "returns": returns, "mask": mask}
        return self._run(loss, denominator=denominator, **arrays, weights=weights)

    @abstractmethod
    def _per_token(self, call: Call[object]) -> tuple[Array, Array, Array]:
        """Each position's loss, whether it was clipped, and the mask."""


@dataclass(frozen=True)
class ClippedValueLoss(_ValueLoss):
    """PPO's value loss, as in `clipped_value_loss`, with the metrics `clip_fraction` and `count`.

    - `clip_eps`: how far a value may move from its old value.
    - `scale`: the factor on the squared error.
    - `pessimistic`: take the larger of the clipped and unclipped errors, not just the clipped.
    - `reduce`: how the tokens' losses become one, as in `aggregate`.
    """

    clip_eps: float = 0.2
    _: KW_ONLY
    scale: float = 0.5
    pessimistic: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settings(self, clip_eps=checks.LIMIT, scale=checks.POSITIVE)
        checks.switch("pessimistic", self.pessimistic)

    def _per_token(self, call: Call[object]) -> tuple[Array, Array, Array]:
        return clipped_errors(call, self.clip_eps, self.scale, self.pessimistic)


@dataclass(frozen=True)
class HuberValueLoss(_ValueLoss):
    """A loss that is linear in large errors, as in `huber_value_loss`. It never reads `old_values`.

    - `delta`: the error at which it turns linear. At `math.inf` the loss is ½ · (V − R)². The
      metric `clip_fraction` is the share of errors beyond `delta`.
    - `reduce`: how the tokens' losses become one, as in `aggregate`.
    """

    delta: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        checks.settings(self, delta=checks.POSITIVE_LIMIT)

    def _per_token(self, call: Call[object]) -> tuple[Array, Array, Array]:
        errors, counted = read_errors(call, "returns")
        delta = call.setting("delta", self.delta, checks.POSITIVE_LIMIT)
        return huber(call, errors, delta), call.xp.abs(errors) > delta, counted
