"""What the adapters share: an outcome's advantages, and a micro-batch's part of a loss."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import torch

from rlnn_core.blocks import adapting
from rlnn_core.blocks.adapting import require_loss
from rlnn_core.errors import ArgumentTypeError
from rlnn_core.maths.whitening import whiten
from rlnn_core.records import Loss, Trajectory
from rlnn_torch.engine import ENGINE


def require_estimator(estimator: object, host: str, fields: Collection[str]) -> None:
    adapting.require_fields_of(estimator, host, fields)
    require_torch("estimator", estimator)


def require_torch(name: str, block: object) -> None:
    if (engine := getattr(block, "engine", ENGINE)).name != ENGINE.name:
        raise ArgumentTypeError(f"{name} is the {engine.name} backend's; take it from rlnn_torch")


def require_weights(loss: Callable[..., object], setting: str) -> None:
    called = loss.forward if isinstance(loss, torch.nn.Module) else loss
    try:
        inspect.signature(called).bind_partial(weights=None)
    except TypeError:
        raise ArgumentTypeError(
            f"{setting} weights each token, so policy_loss must take weights="
        ) from None


def outcome_advantages(
    estimator: Any,
    scores: torch.Tensor,
    mask: torch.Tensor,
    groups: torch.Tensor,
    baselines: torch.Tensor | None = None,
) -> torch.Tensor:
    """From one score a row, where NaN is unscored.

    Both hosts compare a row with its group even when all of its tokens are masked.
    """
    counted = mask.bool() & ~scores.isnan()[:, None]
    compared, whitens = counted.clone(), False
    if "group_ids" in getattr(estimator, "requires", ()):
        compared[:, 0] |= ~counted.any(dim=1) & ~scores.isnan()
        plain = adapting.with_settings(estimator, whiten=False)
        estimator, whitens = plain, plain is not estimator and getattr(estimator, "whiten", False)
    last = compared & (compared.cumsum(dim=1) == compared.sum(dim=1, keepdim=True))
    rewards = torch.where(last, scores[:, None], 0.0)
    trajectory = Trajectory(rewards, mask=compared, group_ids=groups, baselines=baselines)
    advantages = torch.where(counted, estimator(trajectory).advantages, 0.0)
    return whiten(advantages, counted, ddof=estimator.ddof) if whitens else advantages


def share_of(
    loss: Callable[..., object],
    arrays: tuple[torch.Tensor, ...],
    weights: torch.Tensor | None,
    denominator: torch.Tensor | float | None,
) -> Loss[torch.Tensor]:
    """The loss of the protocol's four `arrays`, over the whole batch's `denominator` if given."""
    options = {} if weights is None else {"weights": weights}
    result = require_loss("policy_loss", loss(*arrays, **options))
    if denominator is None:
        return result
    own = adapting.divisor(arrays[3], adapting.reduction_of(loss))
    return result._replace(value=result.value * own / denominator)
