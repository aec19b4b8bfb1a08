"""The settings of memory RL: the model, what all stages share, and each stage."""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlnn_core.arguments.checks import NON_NEGATIVE, POSITIVE, UNIT, Range
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.memory_reward import MemoryRewardConfig
from rlnn_core.config.run import RunConfig
from rlnn_core.config.settings import COUNT, NATURAL, PROPER_SHARE, Settings, within
from rlnn_core.config.unfreezing import read_schedule
from rlnn_core.errors import ConfigError
from rlnn_core.maths.support import SHARE

_ROOM_FOR_A_TURN = Range(4, float("inf"), "at least 4")


@lists_settings
@dataclass(frozen=True, kw_only=True)
class MemoryModelConfig(Settings):
    """The sizes and options of rlnn's small model with a memory, and of its critic."""

    dim: int = within(32, COUNT)
    """The size of the hidden states, and of each slot of the memory."""
    num_layers: int = within(1, COUNT)
    """Transformer layers, each with a memory of its own."""
    num_heads: int = within(2, COUNT)
    """Attention heads. `dim` must be a multiple of twice this."""
    num_slots: int = within(4, COUNT)
    """Slots in each layer's memory."""
    feed_forward: int = within(64, COUNT)
    """The hidden size of each feed-forward layer."""
    num_experts: int = within(1, COUNT)
    """More than 1 makes the decoder's feed-forward a mixture, which has an auxiliary loss."""
    norm_type: Literal["layer", "rms", "adaptive", "positional", "classic-rms"] = "rms"
    """How the memory is normalised before each write."""
    use_gated_residual: bool = False
    """Whether a gate mixes each write with the old memory, in place of a plain sum."""
    per_slot_gate: bool = False
    """Whether each slot has its own gate."""
    use_dynamic_gate: bool = False
    """Whether the gate also depends on the memory's content."""
    init_gate: float = 0.0
    """The gate at the start, before its sigmoid."""
    critic_activation: Literal["linear", "sigmoid", "tanh"] = "linear"
    """The activation on the critic's output."""
    critic_output_scale: float = within(1.0, POSITIVE)
    """Multiplies the critic's output."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dim % (2 * self.num_heads):
            raise ConfigError(
                f"dim={self.dim} must be a multiple of 2 × num_heads={self.num_heads}"
            )
        for name in ("per_slot_gate", "use_dynamic_gate"):
            if getattr(self, name) and not self.use_gated_residual:
                raise ConfigError(f"{name} needs use_gated_residual")


@lists_settings
@dataclass(frozen=True, kw_only=True)
class MRLStage(Settings):
    """One stage of a curriculum. A setting that is None takes its value from `MRLConfig`."""

    steps: int = within(1, COUNT)
    """Follow-ups in an episode."""
    epochs: int = within(5, COUNT)
    """Passes over the stage's data."""
    data: str | None = None
    """This stage's conversations."""
    eval_data: str | None = None
    """This stage's held-out conversations."""
    strategy: Literal["single_step", "multi_step", "long_range"] = "multi_step"
    """How follow-ups are scored. `long_range` scores the first as a change of topic, and the last
    against the first turn. The other two are the same."""
    teacher_forcing: bool = False
    """Whether the memory gets the data's answer. The sampled one is still scored."""
    unfreeze_epoch: Any = 0
    """The epoch from which all parts train. It may instead be the four epochs at which the phases
    `update`, `fetch`, `joint` and `all` begin, or a function of the epoch."""
    random_resets: bool = False
    """Whether the memory is reset only by chance, and otherwise kept from the last episode."""
    random_resets_from: int = within(0, NATURAL)
    """The epoch from which resets are by chance."""
    random_resets_ratio: float = within(0.5, UNIT)
    """The chance of a reset."""
    stop_reward: float | None = None
    """The stage ends when its evaluation is above this."""
    patience: int | None = within(None, COUNT)
    """The stage ends when its best evaluation is this many epochs old."""

    reward: MemoryRewardConfig | None = None
    """Replaces the shared settings of the reward, as a whole."""
    listeners: tuple[str, ...] | None = None
    """This stage's listeners, each as `module:function`."""
    update_epochs: int | None = within(None, COUNT)
    """This stage's PPO passes over collected episodes."""
    entropy_coef: float | None = within(None, NON_NEGATIVE)
    """This stage's weight of the entropy bonus."""
    gradient_writes: int | None = within(None, COUNT)
    """How many of the latest writes an answer's gradient reaches in this stage."""
    freeze_embeddings: bool | None = None
    """Whether the embedding is frozen in this stage."""
    separate_memory_lr: bool | None = None
    """Whether this stage uses `memory_lr`."""
    lr: float | None = within(None, NON_NEGATIVE)
    """This stage's learning rate for the actor."""
    memory_lr: float | None = within(None, NON_NEGATIVE)
    """This stage's learning rate for the memory attention and the cross-attentions."""
    embedding_lr: float | None = within(None, NON_NEGATIVE)
    """This stage's learning rate for the embedding."""
    critic_lr: float | None = within(None, NON_NEGATIVE)
    """This stage's learning rate for the critic."""
    critic_encoder_lr: float | None = within(None, NON_NEGATIVE)
    """This stage's learning rate for the critic's encoder."""
    weight_decay: float | None = within(None, NON_NEGATIVE)
    """This stage's weight decay for the actor."""
    critic_weight_decay: float | None = within(None, NON_NEGATIVE)
    """This stage's weight decay for the critic."""

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "unfreeze_epoch", read_schedule(self.unfreeze_epoch))


@lists_settings
@dataclass(frozen=True, kw_only=True)
class MRLConfig(RunConfig):
    """The settings of `MRL`: its model, its reward, its stages, and what those stages share."""

    stages: tuple[MRLStage, ...] = ()
    """The curriculum. If empty, it is one plain stage on `data`, or else the recall task's two."""
    steps: int | None = within(None, NATURAL)
    """Epochs in all, in place of the stages' sum. The last stage takes any more."""
    seed: int = within(0, NATURAL)
    """Seeds the weights, the order of the data and the sampling."""
    data: str | None = None
    """A file of conversations. Without one, the built-in recall task."""
    eval_data: str | None = None
    """A file of held-out conversations."""
    eval_fraction: float = within(0.1, PROPER_SHARE)
    """The share of the conversations that is held out if there is no `eval_data`."""
    tokenizer: str | None = None
    """A Hugging Face name or folder. None makes a vocabulary of the data's words."""
    model: MemoryModelConfig = field(default_factory=MemoryModelConfig)
    """The sizes and options of rlnn's own model."""
    reward: MemoryRewardConfig = field(default_factory=MemoryRewardConfig)
    """How answers are scored."""
    listeners: tuple[str, ...] = ()
    """Functions of the learner, an event's name and its details, each as `module:function`."""
    save_steps: int = within(10, NATURAL)
    """Epochs between checkpoints. 0 leaves only the one at the end."""
    data_parallel: bool = False
    """Split each batch over the launcher's ranks, or over JAX's devices."""

    batch_size: int = within(64, COUNT)
    """Conversations in an episode, over all ranks."""
    max_seq_len: int = within(256, _ROOM_FOR_A_TURN)
    """The most tokens in one turn."""
    critic_max_len: int = within(512, COUNT)
    """The most tokens that the critic reads, of the last turn and the new query."""
    max_new_tokens: int | None = within(None, COUNT)
    """The most tokens in an answer. None is the length of the stage's longest answer."""
    temperature: float = within(1.0, POSITIVE)
    """Divides the logits, both in sampling and in the loss."""
    top_k: int | None = within(None, COUNT)
    """Sample from only this many of the likeliest tokens. None keeps every token."""
    top_p: float = within(1.0, SHARE)
    """Sample from the likeliest tokens that hold this share of the probability."""

    memory_init: Literal["normal", "standard", "uniform", "ones", "zeros"] = "normal"
    """What the memory is filled with at a reset."""
    use_memory_warmup: bool = False
    """Whether the first turn is written once more after a reset, with no gradient."""
    gradient_writes: int = within(1, COUNT)
    """How many of the latest writes to the memory an answer's gradient reaches."""
    memory_aware_critic: bool = False
    """Whether the critic also reads the memory, as a constant."""
    use_moe_aux_loss: bool = False
    """Whether to add the auxiliary loss of a model with a mixture of experts."""
    moe_aux_loss_scale: float = within(0.01, NON_NEGATIVE)
    """The weight of the auxiliary loss that `use_moe_aux_loss` adds."""

    warm_start_epochs: int = within(0, NATURAL)
    """Supervised passes over each stage's data before any RL."""
    warm_start_lr: float = within(1e-3, POSITIVE)
    """The learning rate during `warm_start_epochs`."""

    update_epochs: int = within(10, COUNT)
    """PPO's passes over collected episodes."""
    clip_eps: float = within(0.2, NON_NEGATIVE)
    """The ratio of new to old probability is clipped to 1 ± `clip_eps`."""
    gae_gamma: float = within(0.99, UNIT)
    """The discount from one turn to the next."""
    gae_lambda: float = within(0.95, UNIT)
    """GAE's trace decay, λ."""
    entropy_coef: float = within(0.01, NON_NEGATIVE)
    """The weight of the entropy bonus."""
    max_grad_norm: float = within(1.0, POSITIVE)
    """The clip on the gradient's global norm."""
    freeze_embeddings: bool = False
    """Whether the embedding is frozen. Otherwise it trains in every phase."""
    separate_memory_lr: bool = False
    """Whether to use `memory_lr`."""
    lr: float = within(3e-4, NON_NEGATIVE)
    """The actor's learning rate."""
    memory_lr: float = within(5e-4, NON_NEGATIVE)
    """The learning rate of the memory attention and every cross-attention, with
    `separate_memory_lr`."""
    embedding_lr: float | None = within(None, NON_NEGATIVE)
    """The embedding's learning rate. None is `lr`."""
    critic_lr: float = within(1e-4, NON_NEGATIVE)
    """The critic's learning rate."""
    critic_encoder_lr: float | None = within(None, NON_NEGATIVE)
    """The learning rate of the critic's encoder. None is `critic_lr`."""
    weight_decay: float = within(0.01, NON_NEGATIVE)
    """The actor's weight decay."""
    critic_weight_decay: float = within(0.01, NON_NEGATIVE)
    """The critic's weight decay."""
