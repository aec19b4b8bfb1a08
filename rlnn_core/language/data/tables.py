"""The rows of any source, under like names, and each with its place in the source."""

import marshal
import sys
from collections import defaultdict
from collections.abc import Iterable, Mapping
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rlnn_core.errors import ArgumentTypeError, DataError
from rlnn_core.language.data import arrow_rows, files
from rlnn_core.language.data.rows import MAX_FILE_BYTES as MAX_FILE_BYTES
from rlnn_core.language.data.rows import MAX_ROWS, Found, Landmarks, numbered, require_size
from rlnn_core.language.data.rows import plain_name as plain_name
from rlnn_core.language.data.splits import Split, chosen_split, is_dataset

Rows: TypeAlias = Iterable[Mapping[str, object]]
Source: TypeAlias = str | PathLike[str] | Rows | Mapping[str, Rows]
"""A file, a folder or hub name of a data set, rows such as a `Dataset`, or a `DatasetDict`."""

_REMEMBERED = 2**17
"""How many distinct values of a column are looked for among later rows."""


class Row(NamedTuple):
    place: str
    """Such as `data.csv, line 7`."""
    fields: dict[str, Any]
    """Under names that `plain_name` has made alike. Rows may share a value, so change none."""


class Table(NamedTuple):
    rows: list[Row]
    spellings: dict[str, str]
    """The source's own spelling of each column that any row has."""
    from_arrow: bool
    """If so, a None inside a cell may stand for a field that was never there."""


def read_table(source: Source | Split, name: str, landmarks: Landmarks) -> Table:
    """Errors call rows that are not from a file `name`."""
    rows, name, _ = source if isinstance(source, Split) else chosen_split(source, name)
    if isinstance(rows, str | PathLike):
        path = Path(rows).expanduser()
        with files.opened(path, landmarks) as (found, from_arrow):
            return _table(found, str(path), from_arrow)
    if is_dataset(rows):
        return _table(arrow_rows.of_dataset(rows, name), name, True)
    if not (isinstance(rows, Iterable) or hasattr(rows, "__getitem__")):
        raise ArgumentTypeError(f"{name} must be a file, a data set or rows, got {rows!r:.60}")
    return _table(numbered(name, rows), name, False, shares=False)


def named_row(place: str, fields: object) -> Row:
    if not isinstance(fields, Mapping):
        raise DataError(f"{place}: a row must be an object with named fields, got {fields!r:.60}")
    named = {sys.intern(plain_name(name)): value for name, value in fields.items()}
    if len(named) < len(fields):
        names = ", ".join(map(str, fields))
        raise DataError(f"{place}: two of the columns {names} have the same name")
    return Row(place, named)


def _table(found: Found, name: str, from_arrow: bool, *, shares: bool = True) -> Table:
    """`shares` is for values that a reader made. A caller's own objects stay as they are."""
    table = Table([], {}, from_arrow)
    seen: defaultdict[str, dict[object, object]] = defaultdict(dict)
    layouts: dict[tuple[object, ...], list[tuple[str, dict[object, object]]]] = {}
    for place, fields in found:
        if not isinstance(fields, dict):
            named_row(place, fields)
            fields = dict(fields)  # type: ignore[call-overload]
        if (layout := layouts.get(spelt := tuple(fields))) is None:
            layout = layouts[spelt] = [(x, seen[x]) for x in named_row(place, fields).fields]
            for (column, _), spelling in zip(layout, spelt, strict=True):
                table.spellings.setdefault(column, str(spelling))
        cells = zip(layout, fields.values(), strict=True)
        named = {column: _shared(x, known) if shares else x for (column, known), x in cells}
        table.rows.append(Row(place, named))
        if len(table.rows) > MAX_ROWS:
            require_size(name, rows=len(table.rows))
    if not table.rows:
        raise DataError(f"{name} has no rows")
    return table


def _shared(value: object, seen: dict[object, object]) -> object:
    """An equal value of an earlier row, if there is one: some files hold each row 100 times."""
    if (kind := type(value)) is str:
        key = value
    elif kind is list or kind is dict:
        try:
            # Unlike ==, this tells 1 from 1.0 and True. Version 2 ignores objects' identities.
            key = marshal.dumps(value, 2)  # type: ignore[arg-type]
        except ValueError:
            return value
    else:
        return value
    if len(seen) > _REMEMBERED:
        seen.clear()
    return seen.setdefault(key, value)
