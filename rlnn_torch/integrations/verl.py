"""rlnn's estimators and losses in verl's registries, each as `rlnn_` and verl's own name."""

from collections.abc import Callable, Hashable, Mapping
from importlib import import_module
from typing import Any, Protocol, TypedDict

import numpy as np
import torch
from numpy.typing import ArrayLike

from rlnn_core.blocks import adapting, hosting
from rlnn_core.errors import ArgumentValueError, suggestion
from rlnn_core.maths.reductions import aggregate
from rlnn_core.maths.surrogates import CISPO, SAPO, LogRatioClip, RatioClip
from rlnn_core.presets import preset
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss
from rlnn_core.records import Trajectory
from rlnn_torch import GroupAdvantage, ReinforcePlusPlus, ReMax, SurrogateLoss
from rlnn_torch.engine import ENGINE
from rlnn_torch.integrations._outcomes import outcome_advantages

__all__ = ["register_estimator", "register_policy_loss"]

_REDUCTIONS = {
    "token-mean": "token_mean",
    "token-sum": "sum",
    "seq-mean-token-mean": "row_mean",
    "seq-mean-token-sum": "row_sum",
    "seq-mean-token-sum-norm": "row_sum",
}


class _ActorConfig(Protocol):
    """The settings of verl's actor that rlnn's losses read."""

    clip_ratio: float
    clip_ratio_low: float | None
    clip_ratio_high: float | None
    clip_ratio_c: float
    tau_pos: float
    tau_neg: float


class _Clips(TypedDict):
    clip_eps: float
    clip_eps_high: float


def register_estimator(name: str, estimator: AdvantageEstimator) -> None:
    """Make `algorithm.adv_estimator=name` select `estimator`. Every worker must make this call."""
    hosting.require_estimator(ENGINE, estimator, "verl", ("mask", "group_ids", "baselines"))
    _register_estimator(name, lambda config: estimator)


def register_policy_loss(name: str, policy_loss: PolicyLoss) -> None:
    """Make `policy_loss.loss_mode=name` select it. A token mean follows `loss_agg_mode`."""
    hosting.require_backend(ENGINE, "policy_loss", policy_loss)
    loss, reduce = (
        adapting.per_token(policy_loss, "kl_loss_coef"),
        adapting.reduction_of(policy_loss),
    )
    own_mode = next(mode for mode, same in _REDUCTIONS.items() if same == reduce)
    _register_loss(name, lambda config: loss, None if reduce == "token_mean" else own_mode)


def _register(kind: str, name: str, function: Callable[..., object]) -> None:
    # Imported only now: verl may itself be importing a user's module, which imports this one.
    algorithms = import_module("verl.trainer.ppo.core_algos")
    registries = {
        "adv_est": algorithms.ADV_ESTIMATOR_REGISTRY,
        "policy_loss": algorithms.POLICY_LOSS_REGISTRY,
    }
    if name in registries[kind]:
        raise ArgumentValueError(f"verl already has {name!r}; choose another name")
    getattr(algorithms, f"register_{kind}")(name)(function)


def _register_estimator(name: str, make: Callable[[Any], AdvantageEstimator]) -> None:
    def estimate(
        token_level_rewards: torch.Tensor,
        response_mask: torch.Tensor,
        config: Any = None,
        index: ArrayLike | None = None,
        reward_baselines: torch.Tensor | None = None,
        **_: object,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        estimator, rewards, mask = make(config), token_level_rewards, response_mask
        if "group_ids" not in getattr(estimator, "requires", ()) or index is None:
            return estimator(Trajectory(rewards, mask=mask, baselines=reward_baselines))
        numbers: dict[Hashable, int] = {}
        ids = [numbers.setdefault(uid, len(numbers)) for uid in np.asarray(index).tolist()]
        # verl may mask the very token that holds an outcome's reward.
        scores, groups = rewards.sum(dim=-1), torch.tensor(ids, device=rewards.device)
        advantages = outcome_advantages(estimator, scores, mask, groups, reward_baselines)
        return advantages, advantages

    _register("adv_est", name, estimate)


def _register_loss(
    name: str, make: Callable[[_ActorConfig], PolicyLoss], fixed_mode: str | None = None
) -> None:
    def compute(
        old_log_prob: torch.Tensor,
        log_prob: torch.Tensor,
        advantages: torch.Tensor,
        response_mask: torch.Tensor,
        loss_agg_mode: str = "token-mean",
        config: Any = None,
        rollout_is_weights: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, dict[str, float]]:
        mode, batch = fixed_mode or loss_agg_mode, getattr(config, "global_batch_info", {})
        if mode not in _REDUCTIONS:
            raise ArgumentValueError(
                f"unknown loss_agg_mode {mode!r}; {suggestion(mode, _REDUCTIONS)}"
            )
        loss = adapting.with_settings(make(config), reduce=_REDUCTIONS[mode])
        if adapting.reduction_of(loss) != _REDUCTIONS[mode]:
            raise ArgumentValueError(
                f"{loss!r} has no reduce setting, so it cannot follow {mode!r}"
            )
        arrays = (log_prob, old_log_prob, advantages, response_mask)
        if rollout_is_weights is not None:
            hosting.require_weights(loss, "rollout_is_weights")
        value, metrics = hosting.share_of(
            loss, arrays, rollout_is_weights, _denominator(mode, batch)
        )
        if mode == "seq-mean-token-sum-norm":
            value = value / (batch.get("loss_scale_factor") or response_mask.shape[-1])
        shown = {k: x for k, x in metrics.items() if k != "count"}
        shown["ppo_kl"] = aggregate(old_log_prob - log_prob.detach(), response_mask)
        names = (f"actor/{name.replace('clip_fraction', 'pg_clipfrac')}" for name in shown)
        numbers = torch.stack([x.detach().float() for x in shown.values()]).tolist()
        # verl averages its ranks' gradients, and then adds to this tensor in place.
        return value * batch.get("dp_size", 1), dict(zip(names, numbers, strict=True))

    _register("policy_loss", name, compute)


def _denominator(mode: str, batch: Mapping[str, float]) -> float | None:
    if mode == "token-sum":
        return None
    key = "batch_num_tokens" if mode == "token-mean" else "global_batch_size"
    if batch.get(key) is None and batch.get("dp_size", 1) > 1:
        raise ArgumentValueError(f"global_batch_info needs {key} when dp_size is above 1")
    return batch.get(key)


def _clips(config: _ActorConfig) -> _Clips:
    low, high = (
        config.clip_ratio if x is None else x
        for x in (config.clip_ratio_low, config.clip_ratio_high)
    )
    return {"clip_eps": low, "clip_eps_high": high}


def _cispo(config: _ActorConfig) -> SurrogateLoss:
    clips = _clips(config)
    low, high = clips["clip_eps"], clips["clip_eps_high"]
    return SurrogateLoss(CISPO(min_ratio=max(1 - low, 0.0), max_ratio=1 + high))


def _grouped(**settings: Any) -> GroupAdvantage:
    return GroupAdvantage(**preset("verl")["group_advantages"], **settings)


_register_estimator(
    "rlnn_grpo",
    lambda c: _grouped(scale="group" if getattr(c, "norm_adv_by_std_in_grpo", True) else "none"),
)
_register_estimator("rlnn_rloo", lambda c: _grouped(baseline="leave_one_out", scale="none"))
_register_estimator("rlnn_reinforce_plus_plus", lambda c: ReinforcePlusPlus(gamma=c.gamma, ddof=1))
_register_estimator(
    "rlnn_reinforce_plus_plus_baseline", lambda c: _grouped(scale="none", whiten=True)
)
_register_estimator("rlnn_remax", lambda c: ReMax())

_register_loss(
    "rlnn_vanilla", lambda c: SurrogateLoss(RatioClip(**_clips(c), dual_clip=c.clip_ratio_c))
)
_register_loss("rlnn_gspo", lambda c: SurrogateLoss(RatioClip(**_clips(c)), ratio="row_token"))
_register_loss("rlnn_cispo", _cispo)
_register_loss(
    "rlnn_sapo",
    lambda c: SurrogateLoss(SAPO(tau_pos=c.tau_pos, tau_neg=c.tau_neg)),
    "seq-mean-token-mean",
)
_register_loss(
    "rlnn_geo_mean",
    lambda c: SurrogateLoss(LogRatioClip(**_clips(c)), ratio="row"),
    "seq-mean-token-mean",
)
