"""Typed settings: defaults, then a TOML file, then `key=value`.

Each function returns fresh settings and leaves its input alone.

>>> apply_overrides(get_default_config(), ["num_generations=8"]).num_generations
8
"""

from collections.abc import Mapping
from os import PathLike

from rlnn_core.config import sources
from rlnn_core.config.grpo import EntropyFilterConfig, GRPOConfig
from rlnn_core.config.language import LoRAConfig
from rlnn_core.config.post_training import DistillConfig, DPOConfig, RewardModelConfig, SFTConfig
from rlnn_core.config.recipes import apply_recipe
from rlnn_core.config.sources import S, apply_overrides
from rlnn_core.errors import ConfigError

__all__ = [
    "ConfigError",
    "DPOConfig",
    "DistillConfig",
    "EntropyFilterConfig",
    "GRPOConfig",
    "LoRAConfig",
    "RewardModelConfig",
    "SFTConfig",
    "apply_overrides",
    "apply_recipe",
    "get_default_config",
    "load_toml_config",
    "merge_config",
]


def get_default_config() -> GRPOConfig:
    return GRPOConfig()


def load_toml_config(path: str | PathLike[str]) -> GRPOConfig:
    """The defaults with a file's settings. An unknown key warns, and names the nearest real one."""
    return sources.merge_file(GRPOConfig(), path, "grpo")


def merge_config(base: S, update: Mapping[str, object] | None = None) -> S:
    """`base` with the entries of `update` that are not None. They must be of the right type."""
    return sources.merge(base, update or {}, coerce=False)
