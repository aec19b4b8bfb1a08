"""From GRPO's settings to its building blocks."""

from dataclasses import replace
from typing import Any, NamedTuple

from rlnn_core.arguments.binding import bind
from rlnn_core.blocks import adapting
from rlnn_core.blocks.group_estimator import GroupAdvantage
from rlnn_core.blocks.hosting import surrogate_of
from rlnn_core.blocks.policy_losses import SurrogateLoss
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.engine import BaseEngine
from rlnn_core.engine.numpy_engine import ENGINE as HOST
from rlnn_core.errors import ArgumentValueError, ConfigError
from rlnn_core.maths.kl import Estimator
from rlnn_core.maths.linear_losses import is_by_token
from rlnn_core.maths.reductions import Reduce
from rlnn_core.maths.surrogates import CISPO, SAPO, LogRatioClip, RatioClip, Reinforce, Surrogate
from rlnn_core.presets import PRESETS
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss

_ADVANTAGES: dict[str, dict[str, Any]] = {
    "group": {},
    "mean": {"scale": "none"},
    "batch": {"scale": "batch"},
    "leave_one_out": {"baseline": "leave_one_out", "scale": "none"},
    "whitened": {"scale": "none", "whiten": True},
}


class GRPOBlocks(NamedTuple):
    estimator: AdvantageEstimator
    policy_loss: PolicyLoss
    reduce: Reduce
    kl_estimator: Estimator
    kl_cap: float | None
    skips_idle_rows: bool
    """Whether a row with no advantage is known to have no gradient."""
    by_token: bool
    """Whether each token's slope is known to depend only on its own log-prob."""


def blocks_for(
    config: GRPOConfig,
    engine: BaseEngine,
    estimator: AdvantageEstimator | None = None,
    policy_loss: PolicyLoss | None = None,
) -> GRPOBlocks:
    preset = PRESETS[config.preset].settings if config.preset else {}
    usual = preset.get("policy_loss", {})
    by_row = config.loss in ("gspo", "gmpo")
    reduce: Any = config.aggregation or (
        "row_mean" if by_row else usual.get("reduce", "token_mean")
    )
    reduce = "sum" if reduce == "dr_grpo" else reduce
    if policy_loss is None:
        own = bind(SurrogateLoss, engine)
        policy_loss = own(
            _surrogate(config, preset), ratio="row" if by_row else "token", reduce=reduce
        )
    elif config.aggregation is not None or config.loss != "grpo":
        raise ArgumentValueError(
            "loss and aggregation cannot reach your own policy_loss; drop them"
        )
    if estimator is None:
        options = {**preset.get("group_advantages", {}), **_ADVANTAGES[config.advantage]}
        estimator = bind(GroupAdvantage, HOST)(**options)
    adapting.require_fields_of(estimator, "GRPO", ("mask", "group_ids"))
    policy_loss = adapting.per_token(policy_loss, "kl_coeff")
    kl = config.kl_estimator or usual.get("kl_estimator", "k3"), usual.get("kl_cap")
    known, reduce = surrogate_of(policy_loss), adapting.reduction_of(policy_loss)
    skips, by_token = (
        known is not None and config.kl_coeff == 0,
        bool(known and is_by_token(*known)),
    )
    return GRPOBlocks(estimator, policy_loss, reduce, *kl, skips, by_token)


def _surrogate(config: GRPOConfig, preset: Any) -> Surrogate:
    if config.loss == "gmpo":
        return LogRatioClip(config.clip_eps, clip_eps_high=config.clip_eps_high)
    if config.loss in ("grpo", "gspo"):
        clip = preset.get("policy_loss", {}).get("surrogate", RatioClip())
        clipped: Surrogate = replace(
            clip, clip_eps=config.clip_eps, clip_eps_high=config.clip_eps_high
        )
        return clipped
    if (config.clip_eps, config.clip_eps_high) != (GRPOConfig.clip_eps, None):
        raise ConfigError(f"clip_eps and clip_eps_high have no meaning for loss={config.loss!r}")
    kind: Any = {"cispo": CISPO, "sapo": SAPO, "reinforce": Reinforce}[config.loss]
    other: Surrogate = kind(**preset.get(kind.__name__, {}))
    return other
