"""Reading settings from a TOML file and from `key=value` text."""

import json
import tomllib
from collections.abc import Iterable, Mapping
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, get_origin

from rlnn_core.config.settings import Settings, without_none
from rlnn_core.errors import ConfigError, require_extra, suggestion

S = TypeVar("S", bound=Settings)

_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def merge(base: S, update: Mapping[str, Any], *, nulls: bool = False) -> S:
    """`base` with the entries of `update`, less any None unless `nulls`. Text is read by type."""
    kinds = {setting.name: setting.type for setting in fields(base)}
    changes = {}
    for key, value in update.items():
        if value is None and not nulls:
            continue
        if key not in kinds:
            raise ConfigError(f"unknown setting {key!r}; {suggestion(key, kinds)}")
        changes[key] = None if value is None else _coerced(key, value, kinds[key])
    return replace(base, **changes)


def merge_file(base: S, path: str | PathLike[str], algorithm: str | None = None) -> S:
    """`base` with a TOML file's settings, or those of a run's or `rlnn config`'s JSON."""
    file = Path(path).absolute()
    try:
        text = file.read_text(encoding="utf-8-sig")
        if not text.lstrip().startswith("{"):
            return merge(base, tomllib.loads(text))
        stored = json.loads(text)
        stored.pop("format_version", None)
        if (theirs := stored.pop("algorithm", algorithm)) != algorithm and algorithm is not None:
            raise ConfigError(f"these are settings of {theirs}, and not of {algorithm}")
        return merge(base, stored, nulls=True)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8, which TOML requires; save it as that") from error
    except (ValueError, RecursionError) as error:
        raise ConfigError(f"{file}: {error}") from error


def apply_overrides(base: S, overrides: Iterable[str]) -> S:
    """`base` with each `key=value` applied. The last repeat of a key wins."""
    update = {}
    for entry in overrides:
        key, equals, value = entry.partition("=")
        if not equals:
            raise ConfigError(f"override {entry!r} must have the form key=value")
        update[key.strip()] = value.strip()
    return merge(base, update)


def _coerced(key: str, value: Any, annotation: Any) -> Any:
    require_extra("train", "msgspec")
    import msgspec

    kind, optional = without_none(annotation)
    given = value
    if isinstance(value, str) and kind is not str:
        value = value.strip().lower()
        if optional and value == "none":
            return None
        if get_origin(kind) is tuple:
            items = (item.strip().strip("'\"") for item in given.strip().strip("[]()").split(","))
            value = [item for item in items if item]
        elif kind is bool:
            value = _WORDS.get(value, value)
        elif kind in (int, float):
            value = _as_number(value)
        else:
            return value
    try:
        return msgspec.convert(value, kind, strict=kind is bool and not isinstance(value, str))
    except msgspec.ValidationError as error:
        raise ConfigError(f"{key} cannot be {given!r}: {error}") from None


def _as_number(text: str) -> Any:
    """Python's spellings, such as `.5` and `+3`, which are wider than JSON's."""
    for parse in (int, float):
        try:
            return parse(text)
        except ValueError:
            continue
    return text
