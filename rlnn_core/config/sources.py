"""Reading settings from a mapping, a file, or `key=value` text."""

import json
import re
import tomllib
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import fields, replace
from os import PathLike
from pathlib import Path
from typing import Any, TypeGuard, TypeVar, get_args, get_origin

from rlnn_core.config.settings import Settings, without_none
from rlnn_core.config.trl_names import TRL_ONLY
from rlnn_core.errors import ConfigError, require_extra, suggestion

S = TypeVar("S", bound=Settings)

_WORDS = {"yes": "true", "on": "true", "no": "false", "off": "false"}


def merge(
    base: S,
    update: Mapping[str, object],
    *,
    nulls: bool = False,
    coerce: bool = True,
    on_unknown: Callable[[str], None] | None = None,
) -> S:
    """`base` with the entries of `update`, less any None unless `nulls`.

    A table's settings are given as a mapping, or under dotted keys.
    """
    if not isinstance(base, Settings) or not isinstance(update, Mapping):
        raise ConfigError(f"expected settings and a mapping, got {base!r:.40} and {update!r:.40}")
    base = _with_tables(base, update)
    kinds = dict(_kinds(base))
    changes: dict[str, Any] = {}
    for key, value in _flat(update, whole=(free := _free_tables(base))):
        if value is None and not nulls:
            continue
        table, _, entry = key.partition(".")
        if table in free and entry:
            held = changes.get(table, getattr(base, table))
            changes[table] = _with_entry(held, entry, _as_value(value) if coerce else value)
            continue
        if key in kinds:
            changes[key] = _coerced(key, value, kinds[key]) if coerce else value
            continue
        of_trl = key in TRL_ONLY and "model_name" in kinds
        hint = "it is TRL's, and rlnn convert FILE translates a whole recipe"
        message = f"unknown setting {key!r}; {hint if of_trl else suggestion(key, kinds)}"
        if on_unknown is None:
            raise ConfigError(message)
        on_unknown(message)
    return _replaced(base, changes)


def merge_file(base: S, path: str | PathLike[str], algorithm: str | None = None) -> S:
    """`base` with a TOML file's settings, or those of a run's or `rlnn config`'s JSON."""
    file = Path(path).absolute()
    try:
        text = file.read_text(encoding="utf-8-sig")
        if text.lstrip().startswith("{"):
            return merge(base, _of_json(text, algorithm), nulls=True)
        return _merge_toml(base, tomllib.loads(text), file)
    except OSError as error:
        raise ConfigError(f"cannot read {file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise ConfigError(f"{file} is not UTF-8, which TOML requires; save it as that") from error
    except (ValueError, RecursionError) as error:
        is_yaml = file.suffix.lower() in (".yaml", ".yml")
        hint = "; settings are TOML or JSON, so write each `key: value` as `key = value`" * is_yaml
        hint += ", or give a TRL recipe to rlnn convert" * is_yaml
        raise ConfigError(f"{file}: {error}{hint}") from error


def apply_overrides(config: S, overrides: Iterable[str]) -> S:
    """`config` with each `key=value` applied. The last repeat of a key wins."""
    if isinstance(overrides, str):
        raise ConfigError(f"overrides must be a list of key=value, got the text {overrides!r}")
    kinds, update = dict(_kinds(config)), {}
    for entry in overrides:
        key, equals, value = (part.strip() for part in str(entry).partition("="))
        if not equals:
            raise ConfigError(f"override {entry!r} must have the form key=value")
        if key in kinds:  # A bad entry fails even if a later one repeats its key.
            _coerced(key, value, kinds[key])
        update[key] = value
    return merge(config, update)


def _of_json(text: str, algorithm: str | None) -> dict[str, object]:
    stored: dict[str, object] = json.loads(text)
    stored.pop("format_version", None)
    if (theirs := stored.pop("algorithm", algorithm)) != algorithm and algorithm is not None:
        raise ConfigError(f"these are settings of {theirs}, and not of {algorithm}")
    return stored


def _merge_toml(base: S, document: dict[str, Any], file: Path) -> S:
    if (table := base._foreign_table) is None:
        return merge(base, document)

    def warn(message: str) -> None:
        warnings.warn(f"{file}: ignoring {message}", stacklevel=5)

    inner = document.pop(table) if isinstance(document.get(table), dict) else {}
    free = _free_tables(base)
    both = {**dict(_flat(document, whole=free)), **dict(_flat(inner, whole=free))}
    return merge(base, both, on_unknown=warn)


def _with_tables(base: S, update: Mapping[str, object]) -> S:
    """An optional table that `update` has keys of starts from its defaults."""
    wanted = {key.partition(".")[0] for key, _ in _flat(update) if "." in key}
    kinds = {x.name: without_none(x.type)[0] for x in fields(base) if x.name in wanted}
    absent = {k: x() for k, x in kinds.items() if _is_table(x) and getattr(base, k) is None}
    return replace(base, **absent)


def _is_table(kind: object) -> TypeGuard[type[Settings]]:
    return isinstance(kind, type) and issubclass(kind, Settings)


def _kinds(settings: Settings, prefix: str = "") -> Iterator[tuple[str, object]]:
    for setting in fields(settings):
        yield prefix + setting.name, setting.type
        if isinstance(table := getattr(settings, setting.name), Settings):
            yield from _kinds(table, f"{prefix}{setting.name}.")


def _free_tables(settings: Settings) -> set[str]:
    """The settings that are tables with keys of the user's choosing."""
    return {x.name for x in fields(settings) if get_origin(without_none(x.type)[0]) is dict}


def _with_entry(table: object, dotted: str, value: object) -> dict[str, object]:
    held = dict(table) if isinstance(table, Mapping) else {}
    key, _, rest = dotted.partition(".")
    return {**held, key: _with_entry(held.get(key), rest, value) if rest else value}


def _as_value(given: object) -> object:
    """Text is read as JSON if it can be, since a template takes the text "false" to be true."""
    if not isinstance(given, str):
        return given
    word = given.strip().lower()
    word = {**_WORDS, "none": "null"}.get(word, word)
    try:
        return json.loads(word if word in ("true", "false", "null") else given)
    except ValueError:
        return given


def _flat(
    update: Mapping[str, object], prefix: str = "", *, whole: Collection[str] = ()
) -> Iterator[tuple[str, object]]:
    for key, value in update.items():
        if isinstance(value, Mapping) and key not in whole:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _replaced(base: S, changes: Mapping[str, Any]) -> S:
    """A table's keys change together, as its checks may span several."""
    own = {key: value for key, value in changes.items() if "." not in key}
    for table in dict.fromkeys(key.partition(".")[0] for key in changes if "." in key):
        keys = {k.partition(".")[2]: x for k, x in changes.items() if k.startswith(f"{table}.")}
        try:
            own[table] = replace(own.get(table, getattr(base, table)), **keys)
        except ConfigError as error:
            raise ConfigError(f"{table}.{error}") from None
    return replace(base, **own)


def _tables(key: str, given: object, kind: type[Settings]) -> tuple[Settings, ...]:
    """An array of tables, such as `[[stages]]`. An error counts them from 1."""
    if not isinstance(given, list | tuple):
        raise ConfigError(f"{key} is a list of tables; write each as [[{key}]] in a TOML file")
    tables = []
    for number, table in enumerate(given, 1):
        try:
            tables.append(table if isinstance(table, kind) else merge(kind(), table, nulls=True))
        except ConfigError as error:
            raise ConfigError(f"{key.removesuffix('s')} {number}: {error}") from None
    return tuple(tables)


def _coerced(key: str, value: object, annotation: object) -> object:
    kind, optional = without_none(annotation)
    if kind is Any or (optional and value is None):
        return value
    if get_origin(kind) is tuple and _is_table(get_args(kind)[0]):
        return _tables(key, value, get_args(kind)[0])
    if _is_table(kind) and not isinstance(value, kind):
        raise ConfigError(f"{key} is a table; set its keys, such as {key}.{fields(kind)[0].name}")
    if optional and isinstance(value, str) and value.strip().lower() == "none":
        return None
    if get_origin(kind) is dict:
        if not isinstance(table := _as_value(value), Mapping):
            raise ConfigError(f"{key} is a table; give it as JSON, or as {key}.name=value")
        return table
    if value is None or type(value) is kind:
        return value
    require_extra("train", "msgspec")
    import msgspec

    given = value
    if isinstance(given, str):
        value = given.strip().lower()
        if get_origin(kind) is tuple:
            value = _as_list(given, get_args(kind)[0])
        elif kind is bool:
            value = _WORDS.get(value, value)
        elif kind in (int, float):
            value = _as_number(value)
        else:
            return value
    try:
        return msgspec.convert(value, kind, strict=kind is bool and not isinstance(value, str))
    except (msgspec.ValidationError, OverflowError) as error:
        raise ConfigError(f"{key} cannot be {given!r}: {error}") from None


def split_at_commas(text: str) -> list[str]:
    """Commas inside brackets stay, as do those in quotes there."""
    items, depth = [""], 0
    for piece in re.findall(r"""(?<=[=(\[, ])(?:'[^']*'|"[^"]*")|.""", text, re.DOTALL):
        depth += (piece in ("(", "[", "{")) - (piece in (")", "]", "}"))
        if piece == "," and depth <= 0:
            items.append("")
        else:
            items[-1] += piece
    return [item.strip() for item in items if item.strip()]


def _as_list(text: str, kind: object) -> list[object]:
    with suppress(ValueError):  # JSON can spell a newline, a comma or a space.
        if (
            kind is str
            and isinstance(found := json.loads(text), list)
            and {*map(type, found)} == {str}
        ):
            return found
    items = split_at_commas(text)
    enclosed = len(items) == 1 and items[0][0] + items[0][-1] in ("[]", "()")
    # One pair of brackets around numbers is a list's only item, if its items are lists.
    if enclosed and not (get_origin(kind) is tuple and items[0][1:].lstrip()[0].isdigit()):
        items = split_at_commas(f" {items[0][1:-1]}")
    if get_origin(kind) is tuple:
        return [_as_list(item, get_args(kind)[0]) for item in items]
    words = [word for item in items if (word := item.strip("'\""))]
    return [_as_number(word) if kind in (int, float) else word for word in words]


def _as_number(text: str) -> float | str:
    """Spellings wider than JSON's, such as `.5`, `+3` and `0x10`, but no separators."""
    if "_" not in text:
        with suppress(ValueError):
            return int(text, 0)
        with suppress(ValueError):
            return float(text)
    return text
