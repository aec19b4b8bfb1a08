"""Rows of JSON text: one array of them, one after another, or one object that holds them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from pathlib import Path
from typing import TextIO

from rlnn_core.errors import DataError, is_installed
from rlnn_core.language.data.rows import (
    MAX_ROW_CHARACTERS,
    Found,
    Landmarks,
    numbered,
    require_row_size,
)

_NEXT_VALUE = re.compile(r"[^\s,]")
_LONGEST_WORD = len("-Infinity")
_AT_ONCE = 2**16
_AHEAD = MAX_ROW_CHARACTERS + 2 * _LONGEST_WORD


def of_json(text: TextIO, path: Path, landmarks: Landmarks) -> Found:
    reader = _Reader(text, path)
    values = reader.values()
    first = list(islice(values, 2))
    held = _held_rows(first[0][2], landmarks) if len(first) == 1 and not reader.is_array else None
    if held is not None:
        values, first = ((place, len(str(x)), x) for place, x in numbered(path, held)), []
    for place, characters, value in chain(first, values):
        if characters > MAX_ROW_CHARACTERS:
            require_row_size(place, characters)
        yield place, value


def _line_decoder() -> Callable[[str], object]:
    if not is_installed("msgspec"):
        return json.loads
    import msgspec  # Three times as quick.

    return msgspec.json.Decoder().decode


class _Reader:
    """Runs `json` over a window of the text, so as to know each value's line.

    Arrow's reader gives no lines, refuses a column of both 7 and "7", and turns text into dates.
    """

    def __init__(self, text: TextIO, path: Path) -> None:
        self._text, self._name, self._decode = text, str(path), json.JSONDecoder().raw_decode
        self._window, self._at, self._ended = "", 0, False
        self._line, self._counted, self._indent = 1, 0, 0
        self._is_regular, self._decode_line = True, _line_decoder()
        self.is_array = self._peek() == "["
        self._at += self.is_array

    def values(self) -> Iterator[tuple[str, int, object]]:
        """Each with its place and its length."""
        may_hold_rows = not self.is_array
        while (opening := self._peek()) and not (self.is_array and opening == "]"):
            yield self._value(may_hold_rows)
            may_hold_rows = False
            yield from self._whole_lines()
        if self.is_array and not opening:
            raise DataError(f"{self._place()}: not JSON: the file ends inside its list of rows")
        self._at += self.is_array
        if self._peek():
            raise DataError(
                f"{self._place()}: more follows the list of rows; "
                "a row must be an object with named fields"
            )

    def _whole_lines(self) -> Iterator[tuple[str, int, object]]:
        """The usual case, in a quicker loop: the next lines hold one value each."""
        while self._is_regular and self._window.startswith("\n{", self._at):
            end = self._window.rfind("}\n", self._at, self._at + _AT_ONCE) + 1
            lines = self._window[self._at + 1 : end].split("\n")
            try:
                values = list(map(self._decode_line, lines))
            except Exception:  # `_value` takes more, such as NaN, and explains the rest.
                self._is_regular = not end
                return
            self._place()
            first, self._line = self._line + 1, self._line + len(lines)
            self._at = self._counted = end
            places = [f"{self._name}, line {n}" for n in range(first, self._line + 1)]
            yield from zip(places, map(len, lines), values, strict=True)

    def _peek(self) -> str:
        """Go to the next value, with enough in the window for any row. Empty at the end."""
        while True:
            found = _NEXT_VALUE.search(self._window, self._at)
            self._at = found.start() if found else len(self._window)
            if self._ended or len(self._window) - self._at > _AHEAD:
                return found[0] if found else ""
            self._read(4 * _AHEAD)

    def _read(self, characters: int) -> None:
        self._place()
        newline = self._window.rfind("\n", 0, self._at)
        self._indent = self._at - newline - 1 + self._indent * (newline < 0)
        more = self._text.read(characters)
        self._window, self._ended = self._window[self._at :] + more, not more
        self._at, self._counted, self._is_regular = 0, 0, True

    def _place(self) -> str:
        self._line += self._window.count("\n", self._counted, self._at)
        self._counted = self._at
        return f"{self._name}, line {self._line}"

    def _value(self, may_hold_rows: bool) -> tuple[str, int, object]:
        place = self._place()
        while True:
            try:
                value, self._at = self._decode(self._window, self._at)
                return place, self._at - self._counted, value
            except json.JSONDecodeError as error:
                unread = len(self._window) - error.pos
                if self._ended or not (unread < _LONGEST_WORD or "Unterminated" in error.msg):
                    line = self._line + self._window.count("\n", self._at, error.pos)
                    column = error.colno + self._indent * (error.lineno == 1)
                    where = f"line {line}, column {column}"
                    raise DataError(f"{place}: not JSON: {error.msg} ({where})") from None
                require_row_size(place, unread if may_hold_rows else len(self._window) - self._at)
                self._read(3 * len(self._window))
            except (RecursionError, ValueError) as error:
                raise DataError(f"{place}: cannot be read: {error}") from None


def _held_rows(document: object, landmarks: Landmarks) -> Sequence[object] | None:
    """The rows of `{"data": [rows]}`, or of `{column: [values]}`. None if it is one row itself."""
    if not isinstance(document, dict):
        return None
    if any(landmarks.has(name) and isinstance(x, str) for name, x in document.items()):
        return None
    if document and all(isinstance(x, dict) for x in document.values()):  # As pandas writes it.
        labels = next(iter(document.values()))
        return [{name: column.get(label) for name, column in document.items()} for label in labels]
    lists = [x for x in document.values() if isinstance(x, list) and x]
    if any(
        isinstance(x[0], dict) and ("role" in x[0] or {"from", "value"} <= set(x[0])) for x in lists
    ):
        return None
    if len(lists) == 1 and isinstance(lists[0][0], dict):
        return lists[0]
    if lists and len(lists) == len(document) and len(set(map(len, lists))) == 1:
        return [dict(zip(document, values, strict=True)) for values in zip(*lists, strict=True)]
    return None
