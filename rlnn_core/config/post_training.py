"""The settings of the learners of language models that need no rewards."""

from dataclasses import dataclass, fields
from typing import Literal

from rlnn_core.arguments import checks
from rlnn_core.arguments.checks import NON_NEGATIVE, POSITIVE
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.model_training import ModelTrainingConfig, SamplingConfig
from rlnn_core.config.settings import COUNT, PROPER_SHARE, Settings, within
from rlnn_core.errors import ConfigError
from rlnn_core.maths.schedules import Schedule

_BELOW_HALF = checks.Range(0.0, 0.5, "at least 0 and below 0.5", open_high=True)


@dataclass(frozen=True, kw_only=True)
class OfflineConfig(ModelTrainingConfig):
    """Of the learners whose data holds the replies."""

    output_dir: str = "runs"
    batch_size: int = within(8, COUNT)
    gradient_accumulation_steps: int = within(1, COUNT)
    lr_scheduler_type: Schedule = "linear"
    warmup_ratio: float = within(0.0, checks.UNIT)
    max_grad_norm: float = within(1.0, POSITIVE)
    max_length: int = within(1024, COUNT)
    """The most tokens in a prompt and its reply together."""
    preset: Literal["trl"] | None = None
    """A library whose conventions apply. TRL gives plain text no chat template, trains on what a
    template writes after a turn's stop token, and does not train the padding token's embedding."""


@lists_settings
@dataclass(frozen=True, kw_only=True)
class SFTConfig(OfflineConfig):
    """The settings of `SFT`. A step is `batch_size` rows, and an update is several steps."""

    run_name: str = "sft"
    learning_rate: float = within(2e-5, NON_NEGATIVE)
    completion_column: str | None = None
    """The data's column of replies. None looks for the usual names."""


@lists_settings
@dataclass(frozen=True, kw_only=True)
class DPOConfig(OfflineConfig):
    """The settings of `DPO`. A step is `batch_size` pairs, and an update is several steps."""

    run_name: str = "dpo"
    loss: Literal["sigmoid", "robust", "ipo", "simpo", "orpo"] = "sigmoid"
    """The preference loss. `simpo` and `orpo` keep no reference model."""
    beta: float | None = within(None, POSITIVE)
    """The scale of the implicit reward, or ORPO's weight of the odds. None is 0.1, or 2 for
    SimPO."""
    label_smoothing: float = within(0.0, _BELOW_HALF)
    """The share of pairs that are taken to be the wrong way round."""
    simpo_margin: float = within(0.5, NON_NEGATIVE)
    """The lead that SimPO asks of the chosen reply, γ."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_effect(self, "simpo_margin", self.loss == "simpo", "loss='simpo'")
        smooths = self.loss in ("sigmoid", "robust", "simpo")
        _require_effect(self, "label_smoothing", smooths, "the loss sigmoid, robust or simpo")
        if self.label_smoothing and (self.preset, self.loss) == ("trl", "sigmoid"):
            raise ConfigError("TRL's sigmoid loss ignores label_smoothing; drop it or the preset")


@lists_settings
@dataclass(frozen=True, kw_only=True)
class RewardModelConfig(OfflineConfig):
    """The settings of `RewardModel`. A step is `batch_size` pairs, and an update is several."""

    run_name: str = "reward-model"
    learning_rate: float = within(2e-5, NON_NEGATIVE)
    center_rewards_coefficient: float = within(0.0, NON_NEGATIVE)
    """The weight of the square of each pair's summed scores, which keeps scores near 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.adapter_format != "peft":
            raise ConfigError("mlx-lm loads no reward models; drop adapter_format")


@lists_settings
@dataclass(frozen=True, kw_only=True)
class DistillConfig(SamplingConfig):
    """The settings of `Distill`. A step is `batch_size` prompts, and an update is several steps."""

    output_dir: str = "runs"
    run_name: str = "distill"
    batch_size: int = within(8, COUNT)
    gradient_accumulation_steps: int = within(1, COUNT)
    num_generations: int = within(1, COUNT)
    temperature: float = within(1.0, POSITIVE)
    micro_batch_tokens: int = within(1024, COUNT)
    learning_rate: float = within(2e-5, NON_NEGATIVE)
    lr_scheduler_type: Schedule = "linear"
    warmup_ratio: float = within(0.0, checks.UNIT)
    max_grad_norm: float = within(1.0, POSITIVE)
    teacher_name: str | None = None
    """The model to learn from, named as `model_name` is. It must have the student's tokens."""
    divergence: Literal["reverse_kl", "forward_kl", "jsd", "sampled"] = "reverse_kl"
    """The loss between the two models at each token. `sampled` estimates the reverse KL from the
    drawn token alone, and so needs no memory for the whole vocabulary."""
    jsd_beta: float = within(0.5, PROPER_SHARE)
    """The teacher's share of the mixture in `jsd`."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_effect(self, "jsd_beta", self.divergence == "jsd", "divergence='jsd'")
        if self.divergence == "sampled" and (self.top_k or self.top_p < 1):
            raise ConfigError("divergence='sampled' draws from every token; drop top_k and top_p")


def _require_effect(config: Settings, name: str, has_effect: bool, needs: str) -> None:
    usual = next(x.default for x in fields(config) if x.name == name)
    if not has_effect and getattr(config, name) != usual:
        raise ConfigError(f"{name} needs {needs}")
