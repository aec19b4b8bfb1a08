"""Rows of a CSV file: finding its header, and refusing numbers that can be read two ways."""

import csv
import io
import logging
import re
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TextIO

from rlnn_core.errors import DataError
from rlnn_core.language.data.rows import (
    MAX_ROW_CHARACTERS,
    Found,
    Landmarks,
    plain_name,
    require_row_size,
)

_DELIMITERS = ",;\t|"
_RECORDS_ABOVE_HEADER = 20
_NUMBER = re.compile(r"[^\w.,(\[{]*(\d+(?:[.,]\d+)+)[^\d.,]{0,12}")
_THOUSANDS = re.compile(r"[1-9]\d{0,2}[.,]\d{3}")
_log = logging.getLogger("rlnn")


class _Record(NamedTuple):
    """One of the first records, under the delimiter that suits it best."""

    above: int
    delimiter: str
    cells: list[str]
    known: int
    """How many of its cells are the names of usual columns."""


def of_csv(text: TextIO, path: Path, landmarks: Landmarks) -> Found:
    usual_limit = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        header = _find_header(text.read(2 * MAX_ROW_CHARACTERS), path, landmarks)
        text.seek(0)
        numbers = _Numbers(header.delimiter)
        for place, row in _rows(_lines(text, path), str(path), header):
            if header.delimiter != ",":
                for name in filter(lambda x: plain_name(x) in landmarks.answers, row):
                    numbers.note(place, name, row[name])
            yield place, row
        numbers.require_one_meaning()
    finally:
        csv.field_size_limit(usual_limit)


def _lines(text: TextIO, path: Path) -> Iterator[str]:
    longest = 4 * MAX_ROW_CHARACTERS  # With room for its quotes and delimiters.
    for number, line in enumerate(iter(lambda: text.readline(longest), ""), 1):
        if len(line) == longest:
            require_row_size(f"{path}, line {number}", longest)
        yield line


def _first_records(head: str, landmarks: Landmarks) -> Iterator[_Record]:
    """A quoted cell may run over several lines, none of which starts a record."""
    lines, above, usual = io.StringIO(head).readlines(), 0, None
    while above < len(lines):
        readings, lengths = [], {}
        for delimiter in _DELIMITERS:
            rest = islice(lines, above, None)
            reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
            try:
                cells, lengths[delimiter] = next(reader), reader.line_num
            except csv.Error:
                cells, lengths[delimiter] = [], 1
            cells = [cell for cell in cells if cell.strip()]
            readings.append(_Record(above, delimiter, cells, sum(map(landmarks.has, cells))))
        yield (best := max(readings, key=lambda x: (x.known, len(x.cells) * (not x.known))))
        usual = usual or (best.delimiter if best.known else None)
        above += lengths[usual] if usual else max(lengths.values())


def _find_header(head: str, path: Path, landmarks: Landmarks) -> _Record:
    """The first record with two usual names, or else with one. Titles may come before it."""
    records = list(islice(_first_records(head, landmarks), _RECORDS_ABOVE_HEADER))
    if not (named := [record for record in records if record.known]):
        return _Record(0, ",", [], 0)
    first, header = named[0], next((x for x in named if x.known > 1), named[0])
    between = [x for x in records if first.above < x.above < header.above]
    has_prompts = any(plain_name(cell) in landmarks.prompts for cell in first.cells)
    if has_prompts and between and all(len(x.cells) >= len(first.cells) > 1 for x in between):
        header = first  # A table was under way, and one of its rows holds words like "input".
    titles = [x for x in records if x.above < header.above]
    if any(x.known or len(x.cells) >= max(2, len(header.cells)) for x in titles):
        _log.warning(
            "%s, line %d is taken as the header, and the lines above it are skipped; "
            "if those are rows, set prompt_column and answer_column, or save the file as JSONL",
            *(path, header.above + 1),
        )
    return header


def _rows(lines: Iterable[str], name: str, first: _Record) -> Iterator[tuple[str, dict[str, str]]]:
    above, delimiter = first.above, first.delimiter
    rest = islice(lines, above, None)
    reader = csv.reader(rest, delimiter=delimiter, skipinitialspace=True, strict=True)
    header: list[str] = []
    last = "", ""
    while True:
        place = f"{name}, line {above + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise DataError(f"{place}: not CSV: {error}; check its quotes") from None
        if cells is None:
            if last[1].strip().lower() in ("total", "total:", "grand total"):
                _log.warning("%s: this row looks like a total, and is read as a prompt", last[0])
            return
        if not (joined := "".join(cells)).strip() or cells in (header, ["```"]):
            continue
        require_row_size(place, len(joined))
        if not header:
            header, named = cells, [plain_name(cell) for cell in cells if cell.strip()]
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
            last = place, cells[0]
            cells += [""] * (len(header) - len(cells))
            yield place, {x: cell for x, cell in zip(header, cells, strict=False) if x.strip()}


class _Numbers:
    """Where a comma is the decimal mark, spreadsheets write a thousand as 1.000 and use `;`."""

    def __init__(self, delimiter: str) -> None:
        self._likely = delimiter == ";"
        self._first: dict[str, dict[str, tuple[str, str]]] = {}
        """For each column, the place and text of its first number of each form."""

    def note(self, place: str, column: str, cell: str) -> None:
        if not (found := _NUMBER.fullmatch(cell.strip())):
            return
        if _THOUSANDS.fullmatch(number := found[1]):
            form = f"1{number[-4]}000"
        elif re.fullmatch(r"\d+,\d+|\d{1,3}(\.\d{3})+,\d+|\d{1,3}(\.\d{3}){2,}", number):
            form = "1,5"
        else:
            form = "1.5" if re.fullmatch(r"[\d,]+\.\d+", number) else "other"
        self._first.setdefault(column, {}).setdefault(form, (place, cell.strip()))

    def require_one_meaning(self) -> None:
        for forms in self._first.values():
            doubt = "1.5" not in forms and (self._likely or "1,5" in forms)
            if "1,000" in forms and (doubt or self._likely):
                place, cell = forms["1,000"]
                raise DataError(f"{place}: is {cell} in thousands? Drop its comma, or use a point")
            if "1.000" in forms and doubt:
                place, cell = forms["1.000"]
                raise DataError(
                    f"{place}: is {cell} in thousands? With this delimiter it is ambiguous. "
                    "Drop its point, or if it is a decimal, add a 0 after its last digit"
                )
            if "1,5" in forms and doubt:
                _log.warning(
                    "%s: %s is read as it stands; if it is a number, write it as in 1234.5",
                    *forms["1,5"],
                )
