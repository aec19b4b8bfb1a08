"""What the adapters for other libraries share, on every backend. Such a library is a host."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple

from rlnn_core.arrays import Array
from rlnn_core.blocks import adapting
from rlnn_core.blocks.policy_losses import ClippedPolicyLoss, SurrogateLoss
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError
from rlnn_core.maths.kl import Estimator, reference_kl_penalty
from rlnn_core.maths.surrogates import Level, Surrogate
from rlnn_core.records import Loss

STEP_FIELDS = ("values", "next_values", "terminated", "truncated")
"""What a host that steps environments gives an estimator."""


def require_backend(engine: BaseEngine, name: str, block: object) -> None:
    if (own := getattr(block, "engine", engine)).name != engine.name:
        raise ArgumentTypeError(
            f"{name} is the {own.name} backend's; take it from rlnn_{engine.name}"
        )


def require_estimator(
    engine: BaseEngine, estimator: object, host: str, fields: Collection[str]
) -> None:
    adapting.require_fields_of(estimator, host, fields)
    require_backend(engine, "estimator", estimator)


def require_step_estimator(engine: BaseEngine, estimator: object, host: str) -> None:
    """For rows that hold several episodes each."""
    require_estimator(engine, estimator, host, STEP_FIELDS)
    if "terminated" not in getattr(estimator, "requires", ()):
        raise ArgumentValueError(
            f"{type(estimator).__name__} reads no terminated, so would run across episodes"
        )


def require_row_estimator(engine: BaseEngine, estimator: object, host: str) -> None:
    """For a host that has one reward and one advantage for each completion, and no tokens."""
    require_estimator(engine, estimator, host, ("group_ids",))
    if "group_ids" not in getattr(estimator, "requires", ()) or getattr(estimator, "whiten", False):
        raise ArgumentValueError(
            f"{host} takes one advantage for each completion, and {estimator!r} works on tokens; "
            "use one that compares a group's rewards, such as GroupAdvantage without whiten"
        )


def require_weights(loss: Callable[..., object], setting: str) -> None:
    try:
        inspect.signature(getattr(loss, "forward", loss)).bind_partial(weights=None)
    except TypeError:
        raise ArgumentTypeError(
            f"{setting} weights each token, so policy_loss must take weights="
        ) from None


def refuse_replaced(host: str, part: str, config: object, defaults: Mapping[str, object]) -> None:
    """Refuse any setting that `part` replaces, if the user has moved it from its default."""
    for name, default in defaults.items():
        if (given := getattr(config, name, default)) != default:
            raise ArgumentValueError(no_effect(host, name, part, given))


def no_effect(host: str, name: str, part: str, given: object) -> str:
    return (
        f"{host}'s {name} has no effect beside rlnn's {part}; "
        f"drop {name}={given!r}, and set it on the {part}"
    )


def surrogate_of(loss: object) -> tuple[Surrogate, Level] | None:
    """The surrogate and ratio of one of rlnn's policy losses, or None for a user's own."""
    if not isinstance(loss, SurrogateLoss | ClippedPolicyLoss):
        return None
    if type(loss).__call__ is not SurrogateLoss.__call__:
        return None
    settings = loss._settings()
    return settings["surrogate"], settings.get("ratio", "token")


def share_of(
    loss: Callable[..., object],
    arrays: tuple[Array, ...],
    weights: Array | None,
    denominator: Array | float | None,
) -> Loss[Array]:
    """The loss of the protocol's four `arrays`, over the whole batch's `denominator` if given."""
    options = {} if weights is None else {"weights": weights}
    result = adapting.require_loss("policy_loss", loss(*arrays, **options))
    if denominator is None:
        return result
    own = adapting.divisor(arrays[3], adapting.reduction_of(loss))
    return result._replace(value=result.value * own / denominator)


class ReferenceKL(NamedTuple):
    """Each token's estimate of the KL divergence. The host keeps the weight of this term."""

    estimator: Estimator
    cap: float | None

    @classmethod
    def of(cls, loss: object, host: str, theirs: Estimator, beta: float) -> "ReferenceKL":
        """The loss's estimator if it has one, and otherwise the host's."""
        own: Estimator = getattr(loss, "kl_estimator", theirs)
        if beta != 0 and own != theirs:
            message = f"the loss's kl_estimator={own!r} replaces {host}'s {theirs!r}"
            warnings.warn(message, stacklevel=4)
        return cls(own, getattr(loss, "kl_cap", None))

    def __call__(self, log_probs: Array, old: Array, reference: Array, mask: Array) -> Array:
        return reference_kl_penalty(
            *(log_probs, reference, mask),
            estimator=self.estimator,
            old_log_probs=old if self.estimator == "k3_ratio" else None,
            cap=self.cap,
            reduce="none",
        )
