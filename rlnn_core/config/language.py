"""The settings that every learner of language models has.

A step is `batch_size` prompts, and an update is one round of training on several steps.
"""

import re
from dataclasses import dataclass, field
from typing import Literal

from rlnn_core.arguments.checks import BELOW_ONE, NON_NEGATIVE, POSITIVE, UNIT
from rlnn_core.config.run import RunConfig
from rlnn_core.config.settings import COUNT, NATURAL, PROPER_SHARE, Settings, within
from rlnn_core.errors import ConfigError
from rlnn_core.maths.schedules import Schedule
from rlnn_core.maths.support import SHARE

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


@dataclass(frozen=True)
class LoRAConfig(Settings):
    rank: int = within(0, NATURAL)
    """0 trains every weight."""
    alpha: float = within(16.0, POSITIVE)
    """Each adapter adds alpha / rank · B · A."""
    targets: tuple[str, ...] = _PROJECTIONS
    """The linear layers to adapt, by the last part of their names."""


@dataclass(frozen=True, kw_only=True)
class LanguageConfig(RunConfig):
    model_name: str = "Qwen/Qwen2.5-1.5B-Instruct"
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Of frozen weights and products. `auto` is float32 on a CPU. What trains stays float32."""
    lora: LoRAConfig = field(default_factory=LoRAConfig)
    output_dir: str = "outputs/Qwen-1.5B-MLX-GRPO"
    run_name: str = "Qwen-1.5B-MLX-GRPO-gsm8k"
    seed: int = within(0, NATURAL)

    data: str | None = None
    """A file of prompts. Without one, the built-in addition task."""
    eval_data: str | None = None
    eval_fraction: float = within(0.1, PROPER_SHARE)
    """The share of the distinct prompts that is held out if there is no `eval_data`."""
    prompt_column: str | None = None
    answer_column: str | None = None
    system_prompt: str | None = None
    use_chat_template: bool = True
    """Whether a plain prompt becomes a user's message, if the tokenizer has a template."""
    max_prompt_length: int = within(512, COUNT)

    rewards: tuple[str, ...] = ()
    """`numeric`, `exact_match`, `format` or `module:function`. None picks by the answers."""
    reward_weights: tuple[float, ...] = ()
    reward_model: str | None = None
    """A Hugging Face sequence classifier, whose score is one more reward, the last."""
    format_pattern: str = r"<(think|reasoning)>.*?</\1>\s*<answer>.*?</answer>"

    num_generations: int = within(64, COUNT)
    max_new_tokens: int = within(512, COUNT)
    max_completion_length: int = within(1024, COUNT)
    """Only the first so many tokens of a completion enter the loss."""
    temperature: float = within(0.7, POSITIVE)
    top_k: int = within(0, NATURAL)
    """0 keeps every token."""
    top_p: float = within(1.0, SHARE)
    sample_batch_size: int = within(64, COUNT)
    """The most completions that are sampled at once."""

    steps: int | None = within(None, COUNT)
    """Exactly so many updates, whatever `num_epochs` and `max_updates` say."""
    max_updates: int = within(0, NATURAL)
    num_epochs: int = within(1, COUNT)
    max_train_samples: int = within(0, NATURAL)
    batch_size: int = within(1, COUNT)
    gradient_accumulation_steps: int = within(4, COUNT)
    num_iterations: int = within(1, COUNT)
    """Optimiser steps on each update's completions."""
    micro_batch_tokens: int = within(4096, COUNT)
    """The most tokens in one backward pass, padding included. It changes no result."""
    use_compile: bool = True

    learning_rate: float = within(1e-6, NON_NEGATIVE)
    lr_scheduler_type: Schedule = "cosine"
    warmup_ratio: float = within(0.1, UNIT)
    max_grad_norm: float = within(0.1, POSITIVE)
    adam_beta1: float = within(0.9, BELOW_ONE)
    adam_beta2: float = within(0.999, BELOW_ONE)
    weight_decay: float = within(0.0, NON_NEGATIVE)
    clip_eps: float = within(0.2, NON_NEGATIVE)
    kl_coeff: float = within(0.0, NON_NEGATIVE)

    logging_steps: int = within(1, NATURAL)
    log_jsonl: bool = True
    save_steps: int = within(100, NATURAL)
    eval_steps: int = within(50, NATURAL)
    eval_samples: int = within(200, NATURAL)
    eval_every_updates: int = within(25, NATURAL)
    eval_subset_size: int = within(200, NATURAL)
    eval_max_new_tokens: int = within(128, COUNT)

    data_parallel: bool = False
    executor: Literal["local", "ray"] = "local"
    ray_address: str | None = None
    """A cluster to join. Without one, Ray is started for this machine alone."""
    ray_cpus: float = within(1.0, NON_NEGATIVE)
    ray_gpus: float = within(0.0, NON_NEGATIVE)
    """For each replica."""

    @property
    def sequences_per_update(self) -> int:
        return self.batch_size * self.gradient_accumulation_steps * self.num_generations

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.executor == "ray" and self.data_parallel:
            raise ConfigError("data_parallel and executor='ray' cannot be combined; choose one")
        if self.executor != "ray" and (self.ray_address or self.ray_gpus):
            raise ConfigError("ray_address and ray_gpus need executor='ray'")
        try:
            re.compile(self.format_pattern)
        except re.error as error:
            raise ConfigError(f"format_pattern is not a regular expression: {error}") from None
