"""What the readers of all formats share: column names, blocks of rows, and limits."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from itertools import groupby, islice
from typing import NamedTuple, TypeAlias

from rlnn_core.errors import DataError

MAX_FILE_BYTES = 2**31
MAX_ROWS = 2**24
MAX_ROW_CHARACTERS = 2**20
BLOCK_ROWS = 256

Found: TypeAlias = Iterator[tuple[str, object]]
"""Each row's place, such as `data.csv, line 7`, with the row as its source spells it."""


class Block(NamedTuple):
    """Rows with the same fields, column by column, so that loops over cells can run in C."""

    places: Sequence[str]
    names: tuple[object, ...]
    columns: Sequence[Sequence[object]]


class Landmarks(NamedTuple):
    """The names by which a reader knows a table's header, as `plain_name` gives them."""

    prompts: Collection[str]
    answers: Collection[str]

    def has(self, column: object) -> bool:
        return (name := plain_name(column)) in self.prompts or name in self.answers


def plain_name(column: object) -> str:
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())


def numbered(name: object, rows: Iterable[object]) -> Found:
    return ((f"{name}, row {number}", row) for number, row in enumerate(rows, 1))


def as_mapping(place: str, row: object) -> Mapping[object, object]:
    if not isinstance(row, Mapping):
        raise DataError(f"{place}: a row must be an object with named fields, got {row!r:.60}")
    return row


def blocks(found: Found) -> Iterator[Block]:
    pairs = ((place, x if type(x) is dict else as_mapping(place, x)) for place, x in found)
    for names, alike in groupby(pairs, lambda pair: tuple(pair[1])):
        while batch := [(place, *row.values()) for place, row in islice(alike, BLOCK_ROWS)]:
            places, *columns = zip(*batch, strict=True)
            yield Block(places, names, columns)


def require_size(name: object, size: int = 0, rows: int = 0) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(
            f"{name} holds {size:,} bytes or more, unpacked, and the limit is "
            f"{MAX_FILE_BYTES:,}; split it"
        )
    if rows > MAX_ROWS:
        raise DataError(f"{name} has {rows:,} rows or more, and the limit is {MAX_ROWS:,}")


def require_row_size(place: str, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise DataError(
            f"{place}: the row has {characters:,} characters or more; "
            f"the limit is {MAX_ROW_CHARACTERS:,}"
        )
