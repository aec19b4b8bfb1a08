"""GRPO's settings. Files written for MLX-GRPO load as they are."""

from dataclasses import dataclass, field
from typing import ClassVar, Literal

from rlnn_core.arguments.checks import NON_NEGATIVE, UNIT
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.settings import NATURAL, Settings, within
from rlnn_core.errors import ConfigError
from rlnn_core.maths.kl import Estimator


@lists_settings
@dataclass(frozen=True)
class EntropyFilterConfig(Settings):
    """Only tokens at or above a quantile of the update's entropies get a policy gradient."""

    enabled: bool = False
    """Whether to filter at all."""
    top_entropy_quantile: float = within(0.8, UNIT)
    """The quantile: 0.8 keeps the top fifth. TRL's option of this name is the share kept."""


@lists_settings
@dataclass(frozen=True, kw_only=True)
class GRPOConfig(LanguageConfig):
    """The settings of `GRPO`. A step is `batch_size` prompts, and an update is several steps."""

    _foreign_table: ClassVar[str] = "mlx_grpo"

    preset: Literal["trl", "verl", "tunix", "mlx-lm-lora"] | None = None
    """A library whose conventions apply to all that is not set here."""
    loss: Literal["grpo", "gspo", "gmpo", "cispo", "sapo", "reinforce"] = "grpo"
    """The policy loss."""
    advantage: Literal["group", "mean", "batch", "leave_one_out", "whitened"] = "group"
    """How a group's rewards become advantages. `group` is (r − mean) / std."""
    aggregation: Literal["token_mean", "row_mean", "row_sum", "dr_grpo"] | None = None
    """How tokens' losses are combined. None is by rows for GSPO and GMPO, else by tokens."""
    clip_eps_high: float | None = within(None, NON_NEGATIVE)
    """The clip on the ratio above 1, if that differs from `clip_eps`."""
    kl_estimator: Estimator | None = None
    """How the KL from the starting model is estimated. None is the preset's, or `k3`."""
    entropy_filter: EntropyFilterConfig = field(default_factory=EntropyFilterConfig)
    """Limits the policy gradient to the most uncertain tokens."""
    quantize_for_rollouts: bool = True
    """Whether MLX samples from a 4-bit copy of the model. Other backends never do, and the
    reference is never quantised."""
    dynamic_sampling_rounds: int = within(0, NATURAL)
    """How many more batches of prompts may be drawn to replace groups whose rewards are all equal.
    0 keeps those groups."""
    overlong_buffer: int = within(0, NATURAL)
    """How many tokens before `max_new_tokens` the overlong penalty begins. 0 is no penalty."""
    overlong_coef: float = within(1.0, NON_NEGATIVE)
    """What a completion of `max_new_tokens` loses, if there is an `overlong_buffer`."""
    mask_truncated_completions: bool = False
    """Whether a completion that was cut stays out of the loss. It still counts in its group."""
    max_staleness: int = within(0, NATURAL)
    """By how many updates sampling and rewards run ahead of training, and so beside it."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.overlong_buffer > self.max_new_tokens:
            raise ConfigError(
                f"overlong_buffer={self.overlong_buffer} is more than max_new_tokens="
                f"{self.max_new_tokens}; DAPO makes it a fifth of that"
            )
        if self.overlong_coef != 1 and not self.overlong_buffer:
            raise ConfigError("overlong_coef needs an overlong_buffer")
        if self.dynamic_sampling_rounds and self.num_generations == 1:
            raise ConfigError("dynamic_sampling_rounds needs num_generations above 1")
        if self.max_staleness and self.executor == "ray":
            raise ConfigError("max_staleness and executor='ray' cannot be combined; choose one")
