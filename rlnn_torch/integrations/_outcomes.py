"""The advantages of TRL's and verl's completions, each of which has one score."""

from typing import Any

import torch

from rlnn_core.blocks import adapting
from rlnn_core.maths.whitening import whiten
from rlnn_core.records import Trajectory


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
