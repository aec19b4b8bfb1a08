"""Fitting a user's estimator and policy loss to a trainer: rlnn's own, or an adapter's host."""

import dataclasses
import inspect
from collections.abc import Collection
from typing import TypeVar

from rlnn_core.arrays import Array
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError
from rlnn_core.maths.policy_losses import policy_loss
from rlnn_core.maths.reductions import Reduce, loss_denominator
from rlnn_core.protocols import PolicyLoss
from rlnn_core.records import Loss

Block = TypeVar("Block")


def require_fields_of(estimator: object, trainer: str, fields: Collection[str]) -> None:
    if isinstance(estimator, type) or not callable(estimator) or _is_maths(estimator):
        raise ArgumentTypeError(f"estimator must be an instance, such as GAE(), got {estimator!r}")
    if missing := [x for x in getattr(estimator, "requires", ()) if x not in fields]:
        raise ArgumentValueError(
            f"the estimator needs {', '.join(missing)}, which {trainer} cannot give; "
            f"it gives rewards, {', '.join(fields)}"
        )


def per_token(loss: Block, kl_setting: str, *, kl_coef: float = 0.0) -> Block:
    """`loss`, taking an advantage for each token, and leaving the KL term to the trainer."""
    gives_array = _is_maths(loss) and loss is not policy_loss
    if isinstance(loss, type) or not isinstance(loss, PolicyLoss) or gives_array:
        raise ArgumentTypeError(
            f"policy_loss must be an instance, such as ClippedPolicyLoss(), got {loss!r}"
        )
    if reduction_of(loss) == "none":
        raise ArgumentValueError("policy_loss must give one number, so reduce cannot be 'none'")
    if getattr(loss, "kl_coef", 0.0) not in (0.0, kl_coef):
        raise ArgumentValueError(f"policy_loss has a kl_coef; set the weight in {kl_setting}")
    return with_settings(loss, kl_coef=0.0, advantages_per="token")


def require_loss(name: str, result: object) -> Loss[Array]:
    if not isinstance(result, Loss):
        raise ArgumentTypeError(
            f"{name} must return a Loss, as ClippedPolicyLoss() and HuberValueLoss() do"
        )
    return result


def with_settings(block: Block, **settings: object) -> Block:
    """A copy with those of the settings that it has."""
    if not dataclasses.is_dataclass(block) or isinstance(block, type):
        return block
    own = {field.name for field in dataclasses.fields(block)}
    return dataclasses.replace(block, **{k: x for k, x in settings.items() if k in own})


def reduction_of(loss: object) -> Reduce:
    return getattr(loss, "reduce", "token_mean")


def divisor(mask: Array, reduce: Reduce) -> int | Array:
    """What a loss with this reduction divides by, so that a part of a batch can be rescaled."""
    return 1 if reduce == "sum" else loss_denominator(mask, reduce=reduce)


def _is_maths(block: object) -> bool:
    """Whether it is one of rlnn's functions of arrays, which is easily taken for its class."""
    return inspect.isfunction(block) and block.__module__.startswith("rlnn_core.maths.")
