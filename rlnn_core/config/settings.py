"""The base of every group of settings: a frozen dataclass that checks itself when it is made."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin

from rlnn_core.arguments import checks
from rlnn_core.errors import ConfigError, RlnnError

T = TypeVar("T")

COUNT = checks.Range(1, float("inf"), "at least 1")
NATURAL = checks.Range(0, float("inf"), "at least 0")
PROPER_SHARE = checks.Range(0.0, 1.0, "strictly between 0 and 1", open_low=True, open_high=True)


def within(default: T, allowed: checks.Range) -> T:
    """A numeric setting, or a tuple of them, and the range that it must lie in."""
    return field(default=default, metadata={"allowed": allowed})


@dataclass(frozen=True, kw_only=True)
class Settings:
    _foreign_table: ClassVar[str | None] = None
    """Set if files written for another program must load: it names the table that they may keep
    their keys in, and their unknown keys only warn."""

    def __post_init__(self) -> None:
        for setting in fields(self):
            allowed = setting.metadata.get("allowed", checks.FINITE)
            try:
                value = _checked(setting.name, getattr(self, setting.name), setting.type, allowed)
            except RlnnError as error:
                raise ConfigError(str(error)) from None
            object.__setattr__(self, setting.name, value)

    def __setstate__(self, state: dict[str, object]) -> None:
        """An older pickle lacks later settings, and the class has only their plain defaults."""
        made = {x.name: make() for x in fields(self) if callable(make := x.default_factory)}
        vars(self).update(made | state)


def without_none(annotation: object) -> tuple[Any, bool]:
    """`X | None` as X and True; anything else as itself and False."""
    if get_origin(annotation) not in (Union, UnionType):
        return annotation, False
    (inner,) = (member for member in get_args(annotation) if member is not NoneType)
    return inner, True


def _plain_table(name: str, value: object) -> object:
    """A copy, as a run's JSON will give it back."""
    if not (isinstance(value, Mapping) and all(isinstance(key, str) for key in value)):
        raise ConfigError(f"{name} must be a table of names and values, got {value!r:.60}")
    try:
        return json.loads(json.dumps(dict(value), allow_nan=False))
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"{name} must hold only what JSON can, such as 1e30 for inf: {error}"
        ) from None


def _checked(name: str, value: Any, annotation: object, allowed: checks.Range) -> object:
    kind, optional = without_none(annotation)
    if (value is None and optional) or kind is Any:
        return value
    if get_origin(kind) is Literal:
        checks.choice(name, value, get_args(kind))
    elif get_origin(kind) is tuple:
        if not isinstance(value, (tuple, list)):
            raise ConfigError(f"{name} must be a list, got {value!r}")
        return tuple(_checked(name, item, get_args(kind)[0], allowed) for item in value)
    elif get_origin(kind) is dict:
        return _plain_table(name, value)
    elif kind is float:
        return checks.number(name, value, allowed)
    elif kind is int and checks.is_number(value) and not isinstance(value, float):
        if not allowed.holds(value):
            raise ConfigError(f"{name} must be {allowed.wording}, got {value}")
        return checks.whole_number(name, value, least=None)
    elif type(value) is not kind:
        raise ConfigError(f"{name} must be of type {kind.__name__}, got {value!r}")
    return value
