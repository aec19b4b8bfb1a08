"""Shipped settings for families of tasks. Each is a TOML file in this folder.

`[all]` holds what its algorithms share, and a table of each one's name holds the rest.
"""

import tomllib
from dataclasses import fields
from fnmatch import fnmatchcase
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from rlnn_core.config.settings import Settings
from rlnn_core.config.sources import S, merge
from rlnn_core.errors import ConfigError, suggestion

_FOLDER = Path(__file__).parent


class Recipe(NamedTuple):
    name: str
    text: str
    about: str
    suits: list[str]
    """Patterns of the environments that it is suggested for."""
    algorithms: dict[str, dict[str, Any]]


def recipe_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


@cache
def recipe(name: str) -> Recipe:
    if name not in recipe_names():
        raise ConfigError(f"unknown recipe {name!r}; {suggestion(str(name), recipe_names())}")
    tables = tomllib.loads(text := (_FOLDER / f"{name}.toml").read_text("utf-8"))
    about, suits, shared = tables.pop("about"), tables.pop("suits"), tables.pop("all", {})
    return Recipe(name, text, about, suits, {k: shared | own for k, own in tables.items()})


def apply_recipe(config: S, name: str) -> S:
    """`config` with a shipped recipe's settings, less those of a run if it is a learner's.

    >>> from rlnn_core import PPOConfig
    >>> apply_recipe(PPOConfig(), "memory").network
    'gru'
    """
    tables, algorithm = recipe(name).algorithms, _algorithm_of(config)
    if algorithm not in tables:
        raise ConfigError(f"the {name} recipe is for {' and '.join(tables)}, and not {algorithm}")
    own = {setting.name for setting in fields(config)}
    return merge(config, {key: x for key, x in tables[algorithm].items() if key in own})


def recipe_for(env: str, config: Settings) -> str | None:
    """The recipe that suits this id, and has settings for this algorithm."""
    last = env.rpartition(":")[2]
    for each in map(recipe, recipe_names()):
        suits = any(fnmatchcase(last, pattern) for pattern in each.suits)
        if suits and _algorithm_of(config) in each.algorithms:
            return each.name
    return None


def is_in_a_recipe(setting: str, value: object) -> bool:
    plain = list(value) if isinstance(value, tuple) else value
    tables = (table for name in recipe_names() for table in recipe(name).algorithms.values())
    return any(setting in table and table[setting] == plain for table in tables)


def _algorithm_of(config: Settings) -> str:
    own = next(x for x in type(config).__mro__ if x.__module__.startswith("rlnn_core."))
    return own.__name__.removesuffix("Config").removesuffix("Run").lower()
