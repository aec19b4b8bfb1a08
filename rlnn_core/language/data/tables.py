"""Rows of a JSONL, JSON, CSV or Parquet file, each with its place in the file."""

import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

from rlnn_core.errors import DataError, require_extra

Source: TypeAlias = str | PathLike[str] | Iterable[Mapping[str, object]]
"""A file, or its rows."""

MAX_FILE_BYTES = 2**30
MAX_ROW_CHARACTERS = 2**20
_DELIMITERS = ",;\t|"
_LINES_ABOVE_HEADER = 20
_AMBIGUOUS = re.compile(r"\s*-?\d{1,3},\d{3}\s*")
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Row(NamedTuple):
    place: str
    """Such as `data.csv, line 7`."""
    fields: dict[str, Any]
    """Under names that `plain_name` has made alike."""


class Table(NamedTuple):
    rows: list[Row]
    spellings: dict[str, str]
    """The source's own spelling of each column that any row has."""
    from_arrow: bool
    """If so, a None inside a cell may stand for a field that was never there."""


def plain_name(column: object) -> str:
    return re.sub(r"[\s-]+", "_", str(column).strip().lower())


def rows_of(source: Source, name: str, landmarks: Collection[str]) -> list[Row]:
    return read_table(source, name, landmarks).rows


def read_table(source: Source, name: str, landmarks: Collection[str]) -> Table:
    """Errors call rows that are not from a file `name`."""
    if isinstance(source, str | PathLike):
        return _read_file(Path(source).expanduser(), landmarks)
    return _table(((f"{name}, row {n}", row) for n, row in enumerate(source, 1)), name, False)


def _table(found: Iterable[tuple[str, Any]], name: str, from_arrow: bool) -> Table:
    table = Table([], {}, from_arrow)
    for place, fields in found:
        table.rows.append(named_row(place, fields))
        for column in fields:
            table.spellings.setdefault(plain_name(column), str(column))
    if not table.rows:
        raise DataError(f"{name} has no rows")
    return table


def _read_file(path: Path, landmarks: Collection[str]) -> Table:
    """A CSV's header is the first line with a column among `landmarks`."""
    try:
        size = path.stat().st_size
        _require_size(path, size)
        with path.open("rb") as file:
            is_parquet = file.read(4) == b"PAR1"
        text = "" if is_parquet else _decoded(path, path.read_bytes())
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror}") from error
    if is_parquet:
        found = _of_parquet(path)
    elif path.suffix.lower() in (".json", ".jsonl", ".ndjson") or text.lstrip()[:1] in ("{", "["):
        found = _of_json(path, text, landmarks)
    elif path.suffix.lower() == ".parquet":
        raise DataError(f"{path} is not a Parquet file")
    else:
        found = _of_csv(path, text, landmarks)
    return _table(found, str(path), is_parquet)


def named_row(place: str, fields: object) -> Row:
    if not isinstance(fields, dict):
        raise DataError(f"{place}: a row must be an object with named fields, got {fields!r:.60}")
    named = {plain_name(name): value for name, value in fields.items()}
    if len(named) < len(fields):
        raise DataError(f"{place}: two of the columns {', '.join(fields)} have the same name")
    return Row(place, named)


def _require_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise DataError(
            f"{path} holds {size:,} bytes, and the limit is {MAX_FILE_BYTES:,}; split it"
        )


def _require_row_size(place: str, characters: int) -> None:
    if characters > MAX_ROW_CHARACTERS:
        raise DataError(
            f"{place}: the row has {characters:,} characters; the limit is {MAX_ROW_CHARACTERS:,}"
        )


def _decoded(path: Path, content: bytes) -> str:
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise DataError(f"{path}, line {line}: this is not UTF-8; save the file as that") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _of_json(path: Path, text: str, landmarks: Collection[str]) -> Iterator[tuple[str, object]]:
    """One array of rows, rows one after another, or one object that holds rows or columns."""
    body = text.rstrip()
    start = len(body) - len(body.lstrip())
    is_array = body[start : start + 1] == "[" and body.endswith("]")
    values = list(_json_values(path, body[:-1] if is_array else body, start + is_array))
    whole = values[0][2] if not is_array and len(values) == 1 else None
    if (inner := _held_rows(whole, landmarks)) is not None:
        yield from _numbered(path, inner)
        return
    for place, characters, value in values:
        _require_row_size(place, characters)
        yield place, value


def _json_values(path: Path, text: str, position: int) -> Iterator[tuple[str, int, object]]:
    decoder, line, counted = json.JSONDecoder(), 1, 0
    while (position := _BETWEEN_VALUES.match(text, position).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, position), position
        try:
            value, position = decoder.raw_decode(text, position)
        except json.JSONDecodeError as error:
            where = f"line {error.lineno}, column {error.colno}"
            raise DataError(f"{path}, line {line}: not JSON: {error.msg} ({where})") from None
        except (RecursionError, ValueError) as error:
            raise DataError(f"{path}, line {line}: cannot be read: {error}") from None
        yield f"{path}, line {line}", position - counted, value


def _held_rows(document: object, landmarks: Collection[str]) -> Sequence[object] | None:
    """The rows of `{"data": [rows]}`, or of `{column: [values]}`. None if it is one row itself."""
    if not isinstance(document, dict):
        return None
    if any(plain_name(name) in landmarks and isinstance(x, str) for name, x in document.items()):
        return None
    if document and all(isinstance(x, dict) for x in document.values()):  # As pandas writes it.
        labels = next(iter(document.values()))
        return [{name: column.get(label) for name, column in document.items()} for label in labels]
    lists = [x for x in document.values() if isinstance(x, list) and x]
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        return None if "role" in lists[0][0] else lists[0]
    if lists and len(lists) == len(document) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, values, strict=True)) for values in zip(*lists, strict=True)]
    return None


def _numbered(path: Path, rows: Sequence[object]) -> Iterator[tuple[str, object]]:
    for number, row in enumerate(rows, 1):
        _require_row_size(f"{path}, row {number}", len(str(row)))
        yield f"{path}, row {number}", row


def _of_parquet(path: Path) -> Iterator[tuple[str, object]]:
    require_extra("llm", "pyarrow")
    from pyarrow import ArrowException, parquet

    try:
        file = parquet.ParquetFile(path)
        groups = (file.metadata.row_group(i) for i in range(file.num_row_groups))
        _require_size(path, sum(group.total_byte_size for group in groups))
        rows = file.read().to_pylist()
    except (ArrowException, OSError) as error:
        raise DataError(f"{path} is cut short or damaged: {error}") from error
    return _numbered(path, rows)


def _of_csv(path: Path, text: str, landmarks: Collection[str]) -> Iterator[tuple[str, object]]:
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        delimiter, above = _find_header(text, landmarks)
        return iter(list(_csv_rows(path, text, delimiter, above, landmarks)))
    finally:
        csv.field_size_limit(usual_limit)


def _find_header(text: str, landmarks: Collection[str]) -> tuple[str, int]:
    """The delimiter, and how many lines of titles come first."""
    best = (0, ",", 0)
    for above, line in enumerate(text[: 2**16].split("\n")[:_LINES_ABOVE_HEADER]):
        for delimiter in _DELIMITERS:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if (known := sum(plain_name(name) in landmarks for name in names)) > best[0]:
                best = known, delimiter, above
        if best[0] > 1:
            break
    return best[1:]


def _csv_rows(
    path: Path, text: str, delimiter: str, above: int, landmarks: Collection[str]
) -> Iterator[tuple[str, object]]:
    lines = io.StringIO(text.split("\n", above)[-1])
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    while True:
        place = f"{path}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(f"{place}: not CSV: {error}; check its quotes") from None
        if cells is None:
            return
        if not "".join(cells).strip() or cells == header:
            continue
        _require_row_size(place, sum(map(len, cells)))
        if not header:
            header, named = cells, [plain_name(name) for name in cells if name.strip()]
            if len(set(named)) < len(named):
                raise DataError(
                    f"{place}: two of the columns {', '.join(cells)} have the same name"
                )
        elif "".join(cells[len(header) :]).strip():
            raise DataError(
                f"{place}: {len(cells)} cells under {len(header)} columns; "
                f"put quotes around a cell that holds {delimiter!r}"
            )
        else:
            cells += [""] * (len(header) - len(cells))
            row = {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
            for name, cell in row.items():
                if (
                    delimiter == ";"
                    and plain_name(name) in landmarks
                    and _AMBIGUOUS.fullmatch(cell)
                ):
                    raise DataError(
                        f"{place}: is {cell} in thousands? Drop its comma, or use a point"
                    )
            yield place, row
