"""The settings of memory RL: the model, what all stages share, and each stage."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlnn_core.arguments.checks import NON_NEGATIVE, POSITIVE, UNIT, Range
from rlnn_core.config.memory_reward import MemoryRewardConfig
from rlnn_core.config.run import RunConfig
from rlnn_core.config.settings import COUNT, NATURAL, PROPER_SHARE, Settings, within
from rlnn_core.config.unfreezing import read_schedule
from rlnn_core.errors import ConfigError
from rlnn_core.maths.support import SHARE

_ROOM_FOR_A_TURN = Range(4, float("inf"), "at least 4")


@dataclass(frozen=True, kw_only=True)
class MemoryModelConfig(Settings):
    """The reference model and its critic."""

    dim: int = within(32, COUNT)
    num_layers: int = within(1, COUNT)
    num_heads: int = within(2, COUNT)
    num_slots: int = within(4, COUNT)
    feed_forward: int = within(64, COUNT)
    num_experts: int = within(1, COUNT)
    """More than 1 makes the decoder's feed-forward a mixture, which has an auxiliary loss."""
    norm_type: Literal["layer", "rms", "adaptive", "positional", "classic-rms"] = "rms"
    use_gated_residual: bool = False
    per_slot_gate: bool = False
    use_dynamic_gate: bool = False
    init_gate: float = 0.0
    critic_activation: Literal["linear", "sigmoid", "tanh"] = "linear"
    critic_output_scale: float = within(1.0, POSITIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % (2 * self.num_heads):
            raise ConfigError(
                f"dim={self.dim} must be a multiple of 2 × num_heads={self.num_heads}"
            )
        for name in ("per_slot_gate", "use_dynamic_gate"):
            if getattr(self, name) and not self.use_gated_residual:
                raise ConfigError(f"{name} needs use_gated_residual")


@dataclass(frozen=True, kw_only=True)
class MRLStage(Settings):
    """One stage of a curriculum. A setting that is None takes the shared value."""

    steps: int = within(1, COUNT)
    """Follow-ups in an episode."""
    epochs: int = within(5, COUNT)
    data: str | None = None
    eval_data: str | None = None
    strategy: Literal["single_step", "multi_step", "long_range"] = "multi_step"
    teacher_forcing: bool = False
    unfreeze_epoch: Any = 0
    random_resets: bool = False
    random_resets_from: int = within(0, NATURAL)
    random_resets_ratio: float = within(0.5, UNIT)
    stop_reward: float | None = None
    """The stage ends when its evaluation is above this."""
    patience: int | None = within(None, COUNT)
    """The stage ends when its best evaluation is so many epochs old."""

    reward: MemoryRewardConfig | None = None
    listeners: tuple[str, ...] | None = None
    update_epochs: int | None = within(None, COUNT)
    entropy_coef: float | None = within(None, NON_NEGATIVE)
    gradient_writes: int | None = within(None, COUNT)
    freeze_embeddings: bool | None = None
    separate_memory_lr: bool | None = None
    lr: float | None = within(None, NON_NEGATIVE)
    memory_lr: float | None = within(None, NON_NEGATIVE)
    embedding_lr: float | None = within(None, NON_NEGATIVE)
    critic_lr: float | None = within(None, NON_NEGATIVE)
    critic_encoder_lr: float | None = within(None, NON_NEGATIVE)
    weight_decay: float | None = within(None, NON_NEGATIVE)
    critic_weight_decay: float | None = within(None, NON_NEGATIVE)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "unfreeze_epoch", read_schedule(self.unfreeze_epoch))


@dataclass(frozen=True, kw_only=True)
class MRLConfig(RunConfig):
    stages: tuple[MRLStage, ...] = ()
    """None: the recall task's two without `data`, and one plain stage with it."""
    steps: int | None = within(None, NATURAL)
    """Epochs in all, in place of the stages' sum. The last stage takes any more."""
    seed: int = within(0, NATURAL)
    data: str | None = None
    eval_data: str | None = None
    eval_fraction: float = within(0.1, PROPER_SHARE)
    tokenizer: str | None = None
    """A Hugging Face name or folder. None makes a vocabulary of the data's words."""
    model: MemoryModelConfig = field(default_factory=MemoryModelConfig)
    reward: MemoryRewardConfig = field(default_factory=MemoryRewardConfig)
    listeners: tuple[str, ...] = ()
    """Functions of the learner, an event's name and its details, each as `module:function`."""
    save_steps: int = within(10, NATURAL)
    data_parallel: bool = False

    batch_size: int = within(64, COUNT)
    max_seq_len: int = within(256, _ROOM_FOR_A_TURN)
    critic_max_len: int = within(512, COUNT)
    max_new_tokens: int | None = within(None, COUNT)
    """None is the length of the stage's longest answer."""
    temperature: float = within(1.0, POSITIVE)
    top_k: int | None = within(None, COUNT)
    top_p: float = within(1.0, SHARE)

    memory_init: Literal["normal", "standard", "uniform", "ones", "zeros"] = "normal"
    use_memory_warmup: bool = False
    gradient_writes: int = within(1, COUNT)
    """How many of the latest writes to the memory an answer's gradient reaches."""
    memory_aware_critic: bool = False
    use_moe_aux_loss: bool = False
    moe_aux_loss_scale: float = within(0.01, NON_NEGATIVE)

    warm_start_epochs: int = within(0, NATURAL)
    """Supervised passes over each stage's data before any RL."""
    warm_start_lr: float = within(1e-3, POSITIVE)

    update_epochs: int = within(10, COUNT)
    clip_eps: float = within(0.2, NON_NEGATIVE)
    gae_gamma: float = within(0.99, UNIT)
    gae_lambda: float = within(0.95, UNIT)
    entropy_coef: float = within(0.01, NON_NEGATIVE)
    max_grad_norm: float = within(1.0, POSITIVE)
    freeze_embeddings: bool = False
    separate_memory_lr: bool = False
    lr: float = within(3e-4, NON_NEGATIVE)
    memory_lr: float = within(5e-4, NON_NEGATIVE)
    embedding_lr: float | None = within(None, NON_NEGATIVE)
    """None is `lr`."""
    critic_lr: float = within(1e-4, NON_NEGATIVE)
    critic_encoder_lr: float | None = within(None, NON_NEGATIVE)
    """None is `critic_lr`."""
    weight_decay: float = within(0.01, NON_NEGATIVE)
    critic_weight_decay: float = within(0.01, NON_NEGATIVE)
