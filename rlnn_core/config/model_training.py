"""The settings that every learner of language models has, and those of the ones that sample.

A step is `batch_size` prompts, and an update is one round of training on several steps.
"""

from dataclasses import dataclass, field
from typing import Any, Literal

from rlnn_core.arguments.checks import BELOW_ONE, NON_NEGATIVE, POSITIVE, UNIT
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.run import RunConfig
from rlnn_core.config.settings import COUNT, NATURAL, PROPER_SHARE, Settings, within
from rlnn_core.errors import ConfigError
from rlnn_core.maths.schedules import Schedule
from rlnn_core.maths.support import SHARE

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@lists_settings
@dataclass(frozen=True)
class LoRAConfig(Settings):
    """Low-rank adapters, which train in place of a language model's own weights."""

    rank: int = within(0, NATURAL)
    """The rank of each adapter. 0 adds none, and trains every weight."""
    alpha: float = within(16.0, POSITIVE)
    """Each adapter adds alpha / rank · B · A."""
    targets: tuple[str, ...] = _PROJECTIONS
    """The linear layers to adapt, by the last part of their names. The default names Llama's, and
    in a family with others it means every linear layer but the head and the routers."""


@dataclass(frozen=True, kw_only=True)
class ModelTrainingConfig(RunConfig):
    model_name: str = "Qwen/Qwen2.5-1.5B-Instruct"
    """A Hugging Face name, or the folder of a model or of an adapter."""
    revision: str | None = None
    """The branch, tag or commit of `model_name` on the hub. None is its main branch. A local
    folder has none."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The type of frozen weights and products. `auto` is float32 on a CPU. Trained weights stay
    float32."""
    load_in_4bit: bool = False
    """Whether Torch and MLX hold the base's linear layers in 4 bits, and train only adapters."""
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    """Low-rank adapters. By default there are none."""
    output_dir: str = "outputs/Qwen-1.5B-MLX-GRPO"
    """Without `--out`, a run is written to `output_dir/run_name`."""
    run_name: str = "Qwen-1.5B-MLX-GRPO-gsm8k"
    """The name of the run's folder in `output_dir`."""
    seed: int = within(0, NATURAL)
    """Seeds the order of the data, the held-out share and the sampling."""

    data: str | None = None
    """A file, a folder or a hub data set of rows. Without one, a learner with rewards takes the
    built-in addition task."""
    eval_data: str | None = None
    """Held-out prompts, in any form that `data` takes."""
    eval_fraction: float = within(0.1, PROPER_SHARE)
    """The share of the distinct prompts that is held out if there is no `eval_data`, and the data
    set has no split for evaluation."""
    prompt_column: str | None = None
    """The data's column of prompts, or several as `body+question`. None looks for the usual
    names."""
    system_prompt: str | None = None
    """Goes before each prompt that has no system message."""
    use_chat_template: bool = True
    """Whether a plain prompt becomes a user's message, if the tokenizer has a template."""
    chat_template: str | None = None
    """A template in place of the tokenizer's: its text, a `.jinja` file, or `chatml-tools`."""
    chat_template_kwargs: dict[str, Any] | None = field(default=None, hash=False)
    """Arguments for the chat template, such as `enable_thinking`. A column of this name overrides
    them for its row."""

    steps: int | None = within(None, COUNT)
    """Train for exactly this many updates, whatever `num_epochs` and `max_updates` say."""
    max_updates: int = within(0, NATURAL)
    """A cap on the number of updates. 0 is no cap."""
    num_epochs: int = within(1, COUNT)
    """Shuffled passes over the prompts."""
    max_train_samples: int = within(0, NATURAL)
    """A cap on the prompts in each pass. 0 is no cap."""
    batch_size: int = within(1, COUNT)
    """Prompts in a step."""
    gradient_accumulation_steps: int = within(4, COUNT)
    """Steps in an update."""
    micro_batch_tokens: int = within(4096, COUNT)
    """The most tokens in one backward pass, padding included. It changes no result."""
    activation_checkpointing: bool = False
    """Whether each layer runs again in the backward pass, so that it need not keep its activations.
    It changes no result."""
    use_compile: bool = True
    """Whether JAX and MLX compile the loss and its gradient. Torch runs eagerly."""
    data_parallel: bool = False
    """Split each update over the launcher's ranks, or over JAX's devices."""
    shard: bool = False
    """As `data_parallel`, with each device holding only its part of the weights, gradients and
    moments. It needs Torch or JAX."""

    learning_rate: float = within(1e-6, NON_NEGATIVE)
    """AdamW's learning rate at the end of the warm-up."""
    lr_scheduler_type: Schedule = "cosine"
    """How the learning rate changes after the warm-up."""
    warmup_ratio: float = within(0.1, UNIT)
    """The share of the updates over which the learning rate rises from 0."""
    max_grad_norm: float = within(0.1, POSITIVE)
    """The clip on the gradient's global norm."""
    adam_beta1: float = within(0.9, BELOW_ONE)
    """The decay of AdamW's mean of the gradients."""
    adam_beta2: float = within(0.999, BELOW_ONE)
    """The decay of AdamW's mean of the squared gradients."""
    weight_decay: float = within(0.0, NON_NEGATIVE)
    """AdamW's weight decay."""

    logging_steps: int = within(1, NATURAL)
    """Steps between lines on the terminal. 0 prints none."""
    log_jsonl: bool = True
    """Whether a run writes a line of JSON for each update."""
    save_steps: int = within(100, NATURAL)
    """Steps between checkpoints. 0 leaves only the one at the end."""
    eval_steps: int = within(50, NATURAL)
    """Steps between scores on held-out prompts. 0 is none."""
    eval_samples: int = within(200, NATURAL)
    """The most held-out prompts in a score. 0 is all."""
    export_merged: bool = True
    """Whether a LoRA run also writes the whole model, with its adapters merged in."""
    export_dtype: Literal["float32", "bfloat16"] = "float32"
    """The type of an exported model's weights. Adapters stay float32."""
    adapter_format: Literal["peft", "mlx-lm"] = "peft"
    """The library that loads an exported adapter."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.shard and self.load_in_4bit:
            raise ConfigError("shard and load_in_4bit cannot be combined; choose one")


@dataclass(frozen=True, kw_only=True)
class SamplingConfig(ModelTrainingConfig):
    max_prompt_length: int = within(512, COUNT)
    """The most tokens in a prompt. A longer prompt keeps its template and the end of its text."""
    num_generations: int = within(64, COUNT)
    """Completions of each prompt."""
    max_new_tokens: int = within(512, COUNT)
    """The most tokens in a completion, with any tools' results."""
    max_completion_length: int = within(1024, COUNT)
    """The most tokens of a completion that enter the loss. Later ones are left out."""
    temperature: float = within(0.7, POSITIVE)
    """Divides the logits, both in sampling and in the loss."""
    top_k: int = within(0, NATURAL)
    """Sample from only this many of the likeliest tokens. 0 keeps every token."""
    top_p: float = within(1.0, SHARE)
    """Sample from the likeliest tokens that hold this share of the probability."""
    sample_batch_size: int = within(64, COUNT)
    """The most completions that are sampled at once."""
    stop_strings: tuple[str, ...] = ()
    """Texts that end the model's turn. The token that completes one is kept."""
    log_samples: int = within(4, NATURAL)
    """How many of each update's completions a run writes to `samples.jsonl`."""

    @property
    def sequences_per_update(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps * self.num_generations

    def __post_init__(self) -> None:
        super().__post_init__()
        if "" in self.stop_strings:
            raise ConfigError("stop_strings cannot hold an empty text")
