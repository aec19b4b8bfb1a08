"""The answer in a cell, which may be wrapped, or be more than one value."""

import math
import re
from collections.abc import Mapping
from datetime import datetime

import numpy as np

from rlnn_core.language.data import messages

_MOST_WORDS = 15
_TEXTS_AS_TEXT = re.compile(r"""\[\s*(["']).*\1\s*\]""", re.DOTALL)
_WRAPPED_AS_TEXT = re.compile(r"""\s*(\{.*["']ground_truth|\[\s*\{.*["']role)["']\s*:""", re.DOTALL)


def answer_in(cell: object) -> str | None:
    """None if there is no single answer. A table inside verl's wrapper comes as its text."""
    if isinstance(cell, Mapping) and "ground_truth" not in cell:
        return None
    value = _unwrapped(cell)
    if isinstance(value, list | None) or (
        isinstance(value, float | np.floating) and math.isnan(value)
    ):
        return None
    return str(value).strip() or None


def is_compound(cell: object) -> bool:
    """Whether the answer is a table or several values, which no reply can equal."""
    value = _unwrapped(cell)
    return isinstance(value, Mapping | list) and bool(value)


def looks_compound(answer: str) -> bool:
    """Whether the text spells a table, or a list of texts. `[1, 2]` may be an interval."""
    spelt = messages.TABLE_AS_TEXT.match(answer) or _TEXTS_AS_TEXT.fullmatch(answer)
    return bool(spelt) and messages.parsed(answer) is not None


def is_prose(answer: str) -> bool:
    """Whether the text is long, and marks no part of itself as the final answer."""
    return len(answer.split()) > _MOST_WORDS and not re.search(r"####|\\boxed|<answer>", answer)


def _unwrapped(cell: object) -> object:
    if isinstance(cell, str):
        if not _WRAPPED_AS_TEXT.match(cell):
            return cell
        cell = messages.parsed(cell) or cell
    if isinstance(cell, Mapping) and "ground_truth" in cell:  # As verl's files hold it.
        cell = cell["ground_truth"]
    if isinstance(cell, np.ndarray):
        cell = list(cell) if cell.ndim else cell[()]
    if isinstance(cell, list) and len(cell) == 1:
        (only,) = cell
        if isinstance(only, Mapping) and only.get("role") == "assistant":  # TRL's completion.
            only = only.get("content")
        cell = cell if isinstance(only, Mapping | list) else only
    if isinstance(cell, datetime):  # `datasets` reads the text of a date as its midnight.
        return str(cell).removesuffix(" 00:00:00")
    return cell.decode(errors="replace") if isinstance(cell, bytes) else cell
