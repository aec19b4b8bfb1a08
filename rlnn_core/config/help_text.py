"""Showing a config's settings in `help()`, from the docstrings under its fields.

Python discards those docstrings, so they are read from the source, and only when asked for.
"""

import ast
import inspect
from dataclasses import MISSING, Field, fields
from functools import cache
from itertools import pairwise
from typing import Literal, TypeVar, get_args, get_origin

from rlnn_core.config.settings import Settings, without_none

S = TypeVar("S", bound=Settings)

_WIDTH = 88


def lists_settings(config: type[S]) -> type[S]:
    """Makes the class's docstring end with each setting's default and meaning."""
    config.__doc__ = _Docstring(config.__doc__ or "")  # type: ignore[assignment]
    return config


class _Docstring:
    def __init__(self, summary: str) -> None:
        self._summary = summary

    def __get__(self, _: object, config: type[Settings]) -> str:
        entries = (_entry(config, setting) for setting in fields(config))
        return "\n".join([inspect.cleandoc(self._summary), "", "Settings:", *entries])


def meaning(config: type, name: str) -> str:
    """A class that only changes a setting's default inherits its meaning."""
    return next((own[name] for own in map(_meanings, config.__mro__) if name in own), "")


def _entry(config: type[Settings], setting: Field[object]) -> str:
    from textwrap import wrap  # Here, so that start-up does not pay for it.

    kind, _ = without_none(setting.type)
    is_table = setting.default_factory is not MISSING
    default = f"{kind.__name__}()" if is_table else repr(setting.default)
    text = meaning(config, setting.name)
    if get_origin(kind) is Literal:
        text += f" One of {', '.join(map(repr, get_args(kind)))}."
    elif allowed := setting.metadata.get("allowed"):
        text += f" Allowed: {allowed.wording}."
    lines = wrap(" ".join(text.split()), _WIDTH, break_on_hyphens=False)
    return "\n        ".join([f"    {setting.name} = {default}", *lines])


@cache
def _meanings(config: type) -> dict[str, str]:
    from textwrap import dedent

    try:
        (definition,) = ast.parse(dedent(inspect.getsource(config))).body
    except (OSError, TypeError):  # A built-in class, or an install with no source.
        return {}
    meanings = {}
    for statements in pairwise(ast.iter_child_nodes(definition)):
        match statements:
            case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                meanings[name] = text
    return meanings
