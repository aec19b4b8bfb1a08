"""What every adapter needs: checking a block against its host, and scaling a loss for it."""

import dataclasses
import inspect
from collections.abc import Collection
from typing import Any

import torch

from rlnn_core.errors import ArgumentTypeError, ArgumentValueError
from rlnn_core.maths.reductions import loss_denominator
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss
from rlnn_core.records import Loss
from rlnn_torch.engine import ENGINE


def require_estimator(estimator: object, host: str, fields: Collection[str]) -> None:
    if isinstance(estimator, type) or not isinstance(estimator, AdvantageEstimator):
        raise ArgumentTypeError(
            f"estimator must be an instance, such as rlnn_torch.GAE(), got {estimator!r}"
        )
    if missing := [field for field in estimator.requires if field not in fields]:
        raise ArgumentValueError(
            f"{type(estimator).__name__} needs {', '.join(missing)}, which {host} cannot give; "
            f"it gives rewards, {', '.join(fields)}"
        )
    _require_torch("estimator", estimator)


def require_loss(loss: object) -> None:
    if isinstance(loss, type) or not isinstance(loss, PolicyLoss):
        raise ArgumentTypeError(
            f"policy_loss must be an instance, such as rlnn_torch.ClippedPolicyLoss(), got {loss!r}"
        )
    if getattr(loss, "reduce", None) == "none":
        raise ArgumentValueError("policy_loss must give one number, so reduce cannot be 'none'")
    _require_torch("policy_loss", loss)


def with_settings(loss: Any, **settings: Any) -> Any:
    """A copy with those of the settings that this loss has."""
    if not dataclasses.is_dataclass(loss) or isinstance(loss, type):
        return loss
    own = {field.name for field in dataclasses.fields(loss)}
    return dataclasses.replace(loss, **{k: x for k, x in settings.items() if k in own})


def share_of(
    loss: Any, arrays: tuple[torch.Tensor, ...], weights: torch.Tensor | None, denominator: Any
) -> Loss[torch.Tensor]:
    """A micro-batch's part of the whole batch's loss. `arrays` are the protocol's four.

    A loss that takes no `denominator` is taken to be a mean over its tokens.
    """
    accepted = inspect.signature(loss).parameters
    if weights is not None and "weights" not in accepted:
        raise ArgumentValueError(f"these settings weight each token, but {loss!r} takes no weights")
    options = {} if weights is None else {"weights": weights}
    if "denominator" in accepted:
        options["denominator"], denominator = denominator, None
    result: Loss[torch.Tensor] = loss(*arrays, **options)
    if denominator is None:
        return result
    return result._replace(value=result.value * loss_denominator(arrays[3]) / denominator)


def as_floats(metrics: dict[str, torch.Tensor]) -> dict[str, float]:
    """With one wait for the device."""
    values = torch.stack([x.detach().float() for x in metrics.values()]) if metrics else None
    return dict(zip(metrics, [] if values is None else values.tolist(), strict=True))


def _require_torch(name: str, block: object) -> None:
    if (engine := getattr(block, "engine", ENGINE)).name != ENGINE.name:
        raise ArgumentTypeError(f"{name} is the {engine.name} backend's; take it from rlnn_torch")
