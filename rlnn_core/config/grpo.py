"""GRPO's settings. Files written for MLX-GRPO load as they are."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from rlnn_core.arguments.checks import NON_NEGATIVE, UNIT
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.settings import Settings, within
from rlnn_core.maths.kl import Estimator


@dataclass(frozen=True)
class EntropyFilterConfig(Settings):
    """Only tokens at or above a quantile of the update's entropies get a policy gradient."""

    enabled: bool = False
    top_entropy_quantile: float = within(0.8, UNIT)
    """0.8 keeps the top fifth. TRL's option of this name is the share that is kept."""


@dataclass(frozen=True, kw_only=True)
class GRPOConfig(LanguageConfig):
    _foreign_table: ClassVar[str] = "mlx_grpo"

    preset: Literal["trl", "verl", "tunix", "mlx-lm-lora"] | None = None
    """That library's conventions, for all that is not set here."""
    loss: Literal["grpo", "gspo", "gmpo", "cispo", "sapo", "reinforce"] = "grpo"
    advantage: Literal["group", "mean", "batch", "leave_one_out", "whitened"] = "group"
    aggregation: Literal["token_mean", "row_mean", "row_sum", "dr_grpo"] | None = None
    clip_eps_high: float | None = within(None, NON_NEGATIVE)
    kl_estimator: Estimator | None = None
    entropy_filter: EntropyFilterConfig = field(default_factory=EntropyFilterConfig)
    quantize_for_rollouts: bool = True
