"""Implementations of `PolicyLoss`."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import Bound
from rlnn_core.arrays import A, Array
from rlnn_core.maths.kl import Estimator
from rlnn_core.maths.policy_losses import PPO_CLIP, Per, check_axes, policy_loss
from rlnn_core.maths.reductions import REDUCTIONS, Reduce
from rlnn_core.maths.surrogates import Level, LogRatioClip, RatioClip, Surrogate
from rlnn_core.records import Loss


class _PolicyLoss(Bound):
    def __call__(
        self,
        log_probs: A,
        old_log_probs: A,
        advantages: A,
        mask: A | None = None,
        *,
        weights: A | None = None,
        ref_log_probs: A | None = None,
        denominator: A | float | None = None,
    ) -> Loss[A]:
        def loss(**arrays: Array) -> Loss[Array]:
            return policy_loss(**arrays, **self._settings())

        return self._run(
            loss,
            log_probs=log_probs,
            old_log_probs=old_log_probs,
            advantages=advantages,
            mask=mask,
            weights=weights,
            ref_log_probs=ref_log_probs,
            denominator=denominator,
        )


@dataclass(frozen=True)
class SurrogateLoss(_PolicyLoss):
    """A policy loss built from parts: `policy_loss`, with its settings held.

    - `surrogate`: each token's loss from its ratio and advantage, such as `RatioClip` or `CISPO`.
    - `ratio`: a probability ratio for each `"token"`, or for each `"row"`. `"row_token"` has the
      row's value and each token's own gradient.
    - `advantages_per`: whether an advantage comes for each `"token"` or each `"row"`.
    - `kl_coef`: the weight of the KL divergence from `ref_log_probs`.
    - `kl_estimator`: which of `reference_kl_penalty`'s estimates of that divergence to use.
    - `kl_cap`: the most that one token's estimate may be.
    - `reduce`: how the tokens' losses become one, as in `aggregate`.
    """

    surrogate: Surrogate = field(default_factory=RatioClip)
    _: KW_ONLY
    ratio: Level = "token"
    advantages_per: Per = "token"
    kl_coef: float = 0.0
    kl_estimator: Estimator = "k3"
    kl_cap: float | None = None
    reduce: Reduce = "token_mean"

    def __post_init__(self) -> None:
        check_axes(self.surrogate, self.ratio, self.advantages_per, self.kl_estimator)
        checks.settings(self, kl_coef=checks.NON_NEGATIVE)
        checks.choice("reduce", self.reduce, REDUCTIONS)
        if self.kl_cap is not None:
            checks.settings(self, kl_cap=checks.LIMIT)

    @classmethod
    def gspo(cls, *, clip_eps: float = 3e-4, clip_eps_high: float = 4e-4, **settings: Any) -> Self:
        """GSPO (Zheng et al. 2025): each row's ratio is clipped, and rows weigh the same."""
        clip = RatioClip(clip_eps, clip_eps_high=clip_eps_high)
        return cls(clip, **{"ratio": "row", "reduce": "row_mean", **settings})

    @classmethod
    def gmpo(
        cls, *, clip_eps: float = 0.4, clip_eps_high: float | None = None, **settings: Any
    ) -> Self:
        """GMPO (Zhao et al. 2025): tokens are clipped in log space before their row's mean."""
        clip = LogRatioClip(clip_eps, clip_eps_high=clip_eps_high)
        return cls(clip, **{"ratio": "row", "reduce": "row_mean", **settings})


# Torch 2.11 cannot compile a constructor with an object as a default, hence the factory. It also
# hashes an instance before building it, which reads this.
SurrogateLoss.surrogate = PPO_CLIP


@dataclass(frozen=True)
class ClippedPolicyLoss(_PolicyLoss):
    """PPO's clipped loss, as in `ppo_policy_loss`, with the metrics of `policy_loss`.

    - `clip_eps`: how far the probability ratio may move from 1.
    - `clip_eps_high`: how far it may rise, if not by `clip_eps`.
    - `dual_clip`: if given, a negative advantage A costs at most −dual_clip · A (Ye et al. 2020).
    - `advantages_per`: whether an advantage comes for each `"token"` or each `"row"`.
    - `reduce`: how the tokens' losses become one, as in `aggregate`.
    """

    clip_eps: float = 0.2
    _: KW_ONLY
    clip_eps_high: float | None = None
    dual_clip: float | None = None
    advantages_per: Per = "token"
    reduce: Reduce = "token_mean"

    def __post_init__(self) -> None:
        SurrogateLoss(**self._settings())

    def _settings(self) -> dict[str, Any]:
        clip = RatioClip(self.clip_eps, clip_eps_high=self.clip_eps_high, dual_clip=self.dual_clip)
        return {"surrogate": clip, "advantages_per": self.advantages_per, "reduce": self.reduce}
