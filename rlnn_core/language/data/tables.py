"""The rows of any source, under like names, and each with its place in the source."""

import marshal
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from operator import methodcaller
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias, cast

from rlnn_core.errors import ArgumentTypeError, DataError
from rlnn_core.language.data import arrow_rows, files
from rlnn_core.language.data.rows import MAX_FILE_BYTES as MAX_FILE_BYTES
from rlnn_core.language.data.rows import (
    Block,
    Landmarks,
    as_mapping,
    blocks,
    numbered,
    require_size,
)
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
    places: list[str]
    fields: list[dict[str, Any]]
    spellings: dict[str, str]
    """The source's own spelling of each column that any row has."""
    from_arrow: bool
    """If so, a None inside a cell may stand for a field that was never there."""

    def rows(self) -> Iterator[Row]:
        return map(Row, self.places, self.fields)

    def column(self, name: str) -> Iterator[Any]:
        return map(methodcaller("get", name), self.fields)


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
    return _table(blocks(numbered(name, rows)), name, False, shares=False)


def named_row(place: str, fields: object) -> Row:
    fields = as_mapping(place, fields)
    named = {plain_name(name): value for name, value in fields.items()}
    if len(named) < len(fields):
        names = ", ".join(map(str, fields))
        raise DataError(f"{place}: two of the columns {names} have the same name")
    return Row(place, named)


def _table(found: Iterable[Block], name: str, from_arrow: bool, *, shares: bool = True) -> Table:
    """`shares` is for values that a reader made. A caller's own objects stay as they are."""
    table = Table([], [], {}, from_arrow)
    pools: defaultdict[str, _Pool] = defaultdict(_Pool)
    layouts: dict[tuple[object, ...], list[str]] = {}
    for places, spelt, columns in found:
        if (names := layouts.get(spelt)) is None:
            names = layouts[spelt] = list(named_row(places[0], dict.fromkeys(spelt)).fields)
            for column, spelling in zip(names, spelt, strict=False):
                table.spellings.setdefault(column, str(spelling))
        if len(names) < len(spelt):
            raise DataError(f"{places[0]}: two of its columns have the same name")
        if shares:
            columns = [pools[x].shared(values) for x, values in zip(names, columns, strict=True)]
        cells = zip(*columns, strict=True) if columns else repeat((), len(places))
        table.places.extend(places)
        table.fields.extend(map(dict, map(zip, repeat(names), cells)))
        require_size(name, rows=len(table.places))
    if not table.places:
        raise DataError(f"{name} has no rows")
    return table


class _Pool:
    """Makes a column's equal values one object, since some files hold each row 100 times."""

    def __init__(self) -> None:
        self._seen: dict[object, object] = {}
        self._offered = 0
        self._pays = True

    def shared(self, values: Sequence[object]) -> Sequence[object]:
        if len(self._seen) > _REMEMBERED:
            self._pays = self._offered > 2 * _REMEMBERED
            self._seen, self._offered = {}, 0
        if not self._pays:
            return values
        self._offered += len(values)
        # Unlike ==, marshal tells 1 from 1.0 and True. Version 2 ignores objects' identities.
        is_text = set(map(type, values)) == {str}
        keys = values if is_text else map(marshal.dumps, cast(Any, values), repeat(2))
        try:
            return list(map(self._seen.setdefault, keys, values))
        except ValueError:  # A date, say.
            return values
