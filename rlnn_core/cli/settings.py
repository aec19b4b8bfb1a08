"""The arguments that several commands share, and the settings that they add up to."""

import argparse
import logging
from pathlib import Path

from rlnn_core.config.recipes import apply_recipe, recipe_for
from rlnn_core.config.run import RunConfig
from rlnn_core.config.sources import apply_overrides, merge, merge_file
from rlnn_core.errors import ConfigError, require_extra
from rlnn_core.runs.algorithms import ALGORITHMS

_FLAGS = ("env", "data", "eval_data", "steps", "seed", "backend", "device")
_LENGTHS = ("max_updates", "num_epochs")


def require_training() -> None:
    require_extra("train", "gymnasium", "msgspec", "psutil", "safetensors", "tqdm")


def add_hardware(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument("--backend", metavar="B", help=f"torch, jax or mlx (default: {default})")
    parser.add_argument("--device", metavar="D", help="see `rlnn backends` (default: the best)")


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="any setting")


def add_new_run(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("algorithm", choices=ALGORITHMS)
    parser.add_argument(
        "--env",
        metavar="ID",
        help="an id such as CartPole-v1, gymnax/ID or envpool/ID, or module:id or module:function",
    )
    parser.add_argument(
        "--data", metavar="FILE", help="prompts or conversations, as JSONL, JSON, CSV or Parquet"
    )
    parser.add_argument("--eval-data", metavar="FILE", help="(default: a share of --data)")
    parser.add_argument(
        "--steps",
        metavar="N",
        help="environment steps, a language model's updates, or mrl's epochs",
    )
    add_hardware(parser, "the best here")
    parser.add_argument("--recipe", metavar="NAME", help="shipped settings: see `rlnn recipes`")
    parser.add_argument(
        "--config", metavar="FILE", type=Path, help="settings, as TOML or as a run's JSON"
    )
    parser.add_argument("--seed", metavar="N", help="(default: 0)")
    add_overrides(parser)


def of_new_run(arguments: argparse.Namespace) -> RunConfig:
    config = ALGORITHMS[arguments.algorithm].config()
    if arguments.recipe is not None:
        config = apply_recipe(config, arguments.recipe)
    of_recipe = config
    if arguments.config is not None:
        config = merge_file(config, arguments.config, arguments.algorithm)
    config = _with_arguments(config, arguments, arguments.algorithm)
    for name in ("wrappers", "env_kwargs"):
        if lost := [x for x in getattr(of_recipe, name, ()) if x not in getattr(config, name)]:
            logging.getLogger("rlnn").warning(
                "your %s replace the recipe's, so this run lacks %s", name, ", ".join(lost)
            )
    return config


def suggest_recipe(arguments: argparse.Namespace, config: RunConfig) -> None:
    env = getattr(config, "env", None)
    if env and not (arguments.recipe or arguments.config) and (name := recipe_for(env, config)):
        logging.getLogger("rlnn").warning(
            "the default settings suit small tasks; for %s, add --recipe %s", env, name
        )


def of_stored_run(arguments: argparse.Namespace, algorithm: str, stored: RunConfig) -> RunConfig:
    """A run keeps its backend where that is installed, and its device is chosen afresh."""
    from rlnn_core.engine.registry import installed_backends

    backend = stored.backend if stored.backend in installed_backends() else None
    chosen = merge(stored, {"backend": backend, "device": None}, nulls=True)
    config = _with_arguments(chosen, arguments, algorithm)
    if any(getattr(config, name, None) != getattr(stored, name, None) for name in _LENGTHS):
        # A new length replaces the run's own `steps`, which would otherwise beat it.
        config = _with_arguments(merge(chosen, {"steps": None}, nulls=True), arguments, algorithm)
    return config


def _with_arguments(config: RunConfig, arguments: argparse.Namespace, algorithm: str) -> RunConfig:
    flags = {name: getattr(arguments, name, None) for name in _FLAGS}
    for name, value in flags.items():
        if value is not None and not hasattr(config, name):
            raise ConfigError(f"--{name.replace('_', '-')} does not apply to {algorithm}")
    if flags["data"] is not None:  # The file's evaluation set belongs to the file's task.
        config = merge(config, {"eval_data": None}, nulls=True)
    return merge(apply_overrides(config, arguments.overrides), flags)
