"""The settings of the learners of language models that train on rewards."""

import logging
import re
from contextlib import suppress
from dataclasses import dataclass, fields
from typing import Any, Literal
from urllib.parse import urlsplit

from rlnn_core.arguments.checks import NON_NEGATIVE, POSITIVE
from rlnn_core.config.help_text import lists_settings
from rlnn_core.config.model_training import LoRAConfig as LoRAConfig
from rlnn_core.config.model_training import ModelTrainingConfig, SamplingConfig
from rlnn_core.config.settings import COUNT, NATURAL, within
from rlnn_core.errors import ConfigError

_log = logging.getLogger("rlnn")


@lists_settings
@dataclass(frozen=True, kw_only=True)
class LanguageConfig(SamplingConfig):
    """The settings that all learners of language models from rewards share.

    A step is `batch_size` prompts, and an update is one round of training on several steps.
    """

    answer_column: str | None = None
    """The data's column of answers. None looks for the usual names."""
    rewards: tuple[str, ...] = ()
    """Each is `math`, `numeric`, `exact_match`, `format` or `module:function`. If empty, the
    answers decide."""
    reward_weights: tuple[float, ...] = ()
    """A weight for each reward. If empty, each weighs 1."""
    reward_model: str | None = None
    """A Hugging Face sequence classifier, whose score is one more reward, the last."""
    format_pattern: str = r"<(think|reasoning)>.*?</\1>\s*<answer>.*?</answer>"
    """The regular expression that a whole turn must match to earn the `format` reward."""

    tools: tuple[str, ...] = ()
    """Functions that the model may call, each as `module:function`."""
    environment_factory: str | None = None
    """A class or function, as `module:name`, that makes an environment for each episode."""
    max_turns: int = within(8, COUNT)
    """The most turns that the model takes in an episode."""
    tool_timeout: float = within(30.0, POSITIVE)
    """The seconds that a tool, or an environment's method, may take."""

    num_iterations: int = within(1, COUNT)
    """Optimiser steps on each update's completions."""
    clip_eps: float = within(0.2, NON_NEGATIVE)
    """The ratio of new to old probability is clipped to 1 ± `clip_eps`."""
    kl_coeff: float = within(0.0, NON_NEGATIVE)
    """The weight of the KL from the starting model. At 0 no reference model is kept."""

    eval_every_updates: int = within(25, NATURAL)
    """Updates between greedy scores on training prompts. 0 is none."""
    eval_subset_size: int = within(200, NATURAL)
    """The most training prompts in each score that `eval_every_updates` asks for."""
    eval_max_new_tokens: int = within(128, COUNT)
    """The most tokens in a reply, with any tools' results, in any evaluation."""
    eval_generations: int = within(0, NATURAL)
    """Replies that are sampled for each held-out prompt, for mean@k and pass@k. 0 is greedy."""

    sampler_url: str | None = None
    """A vLLM or llama.cpp server to sample from. It is given the weights of each update."""
    sampler_folder: str | None = None
    """Where weights are written for `sampler_url`, which must see them at the same path. None is
    this machine's temporary folder. For llama.cpp it is the server's `--models-dir`."""
    sampler_timeout: float = within(600.0, POSITIVE)
    """The seconds that the server may take over one request."""

    executor: Literal["local", "ray"] = "local"
    """Where the models run: in this process, or each in a Ray actor."""
    ray_address: str | None = None
    """A cluster to join. Without one, Ray is started for this machine alone."""
    ray_cpus: float = within(1.0, NON_NEGATIVE)
    """CPUs for each replica on Ray."""
    ray_gpus: float = within(0.0, NON_NEGATIVE)
    """GPUs for each replica on Ray."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("data_parallel", "shard", "sampler_url"):
            if self.executor == "ray" and getattr(self, name):
                raise ConfigError(f"{name} and executor='ray' cannot be combined; choose one")
        if self.executor != "ray" and (self.ray_address or self.ray_gpus):
            raise ConfigError("ray_address and ray_gpus need executor='ray'")
        if self.sampler_url is not None:
            _require_plain_url(self.sampler_url)
        elif self.sampler_folder or self.sampler_timeout != LanguageConfig.sampler_timeout:
            _log.warning("sampler_folder and sampler_timeout do nothing without a sampler_url")
        try:
            re.compile(self.format_pattern)
        except re.error as error:
            raise ConfigError(f"format_pattern is not a regular expression: {error}") from None


def _require_plain_url(url: str) -> None:
    """It is never shown here, as it may hold a key."""
    if re.search(r"[@?#]", url):
        raise ConfigError(
            "sampler_url is stored and logged, so it cannot hold a user, a password or a query; "
            "put the server's key in the environment variable RLNN_SAMPLER_API_KEY"
        )
    with suppress(ValueError):
        parts = urlsplit(url)
        is_plain = re.fullmatch(r"[!-~]+", url) and parts.port != 0
        if parts.scheme in ("http", "https") and parts.hostname and is_plain:
            return
    raise ConfigError("sampler_url must be an address such as http://127.0.0.1:8000")


def as_language_config(config: ModelTrainingConfig, **rest: Any) -> LanguageConfig:
    """For the parts that a learner with no rewards shares with those that have them."""
    if isinstance(config, LanguageConfig):
        return config
    base = SamplingConfig if isinstance(config, SamplingConfig) else ModelTrainingConfig
    return LanguageConfig(**{x.name: getattr(config, x.name) for x in fields(base)} | rest)
