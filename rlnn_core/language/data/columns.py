"""Which columns make the prompt and the answer, and which may be missing from the prompt."""

import json
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from rlnn_core.errors import DataError, suggestion
from rlnn_core.language.data.messages import TEMPLATE_COLUMNS, template_arguments
from rlnn_core.language.data.rows import Landmarks, plain_name
from rlnn_core.language.data.tables import Row, Table

PROMPT_COLUMNS = (
    *("prompt", "messages", "question", "problem", "query", "instruction"),
    *("conversation", "conversations", "input", "text"),
)
ANSWER_COLUMNS = (
    *("answer", "ground_truth", "final_answer", "reward_model", "solution", "target"),
    *("label", "output", "response", "completion", "reference"),
)
SYSTEM_COLUMNS = ("system", "system_prompt", "system_message")
CONTINUE = "continue_final_message"
_AFTER_THE_QUESTION = re.compile(r"input|(answer_)?(choice|option|ending)s?_?\w?|[a-e]")
_NOT_FOR_THE_MODEL = re.compile(
    r"(^|_)(id|uid|uuid|idx|index|key|url|file|path|date|time|split|source|dataset|license|author"
    r"|lang|language|level|difficulty|subject|topic|category|type|kind|domain|task|ability|tag|model"
    r"|meta|metadata|info|note|comment|version|score|reward|weight|test|answer|solution|target|truth"
    r"|label|output|response|reply|completion|generation|reference|expected|gold|chosen|rejected"
    r"|equation|rationale|explanation|reasoning|cot|unnamed)s?(_|:|$)"
)
_ROWS_SAMPLED = 50
_log = logging.getLogger("rlnn")


class Columns(NamedTuple):
    prompt: tuple[str, ...]
    """Those that are joined to make it."""
    answer: str | None


def landmarks(prompt_column: str | None, answer_column: str | None) -> Landmarks:
    prompts, answers = prompt_column or "", answer_column or ""
    return Landmarks(
        {*PROMPT_COLUMNS, *map(plain_name, [prompts, *prompts.split("+")])} - {""},
        {*ANSWER_COLUMNS, plain_name(answers)} - {""},
    )


def choose(table: Table, prompt_column: str | None, answer_column: str | None) -> Columns:
    present, first = table.spellings, next(table.rows())

    def named(setting: str, column: str) -> str:
        if (name := plain_name(column)) not in present:
            hint = suggestion(name, present)
            raise DataError(f"{first.place}: {setting} is {column!r}, but no row has it; {hint}")
        return name

    if prompt_column:
        parts = (
            [prompt_column] if plain_name(prompt_column) in present else prompt_column.split("+")
        )
        prompt = tuple(named("prompt_column", part) for part in parts)
    elif not (prompt := tuple(name for name in PROMPT_COLUMNS if name in present)[:1]):
        raise DataError(
            f"{first.place}: no column of prompts among {', '.join(first.fields):.200}; "
            f"name one {', '.join(PROMPT_COLUMNS[:3])} or set prompt_column"
        )
    if answer_column:
        return Columns(prompt, named("answer_column", answer_column))
    usual = (name for name in ANSWER_COLUMNS if name in present and name not in prompt[1:])
    return Columns(prompt, next(usual, None))


def is_empty(cell: object) -> bool:
    if isinstance(cell, str):
        return not cell.strip()
    return (
        cell is None
        or (isinstance(cell, float) and cell != cell)
        or (isinstance(cell, list) and not cell)
    )


def as_text(cell: object) -> str:
    """A cell that is joined to a prompt. A list, such as of choices, has an item on each line."""
    if isinstance(cell, list):
        return "\n".join(map(as_text, cell))
    is_table = isinstance(cell, Mapping)
    return json.dumps(cell, ensure_ascii=False, default=str) if is_table else str(cell)


def report_unused(table: Table, columns: Columns) -> None:
    """Warn of columns that may be part of the problem, and that the model does not see."""
    used = {*columns.prompt, columns.answer, CONTINUE, *TEMPLATE_COLUMNS}
    used |= {"input"} if columns.prompt == ("instruction",) else set()
    left_out = [x for x in table.spellings if x not in used and _is_lost(table, x, columns.prompt)]
    if left_out:
        order = sorted([*left_out, *columns.prompt], key=lambda x: _position(x, columns.prompt))
        _log.warning(
            "the prompt is the column %s alone, without %s; if the model needs more, "
            "join columns as in prompt_column=%s",
            *("+".join(columns.prompt), ", ".join(left_out), "+".join(order)),
        )
    for name in TEMPLATE_COLUMNS:
        filled = (x for x in _filled(table, name) if x.fields[name] != {})
        if row := next((x for x in filled if name not in template_arguments(x.fields)), None):
            form = "a list of JSON schemas" if name == "tools" else "an object"
            _log.warning(
                "%s: %s is not %s, so the chat template does not get it", row.place, name, form
            )


def _position(name: str, prompt: Sequence[str]) -> int:
    if name in prompt:
        return 2
    return 0 if name in SYSTEM_COLUMNS else 3 if _AFTER_THE_QUESTION.fullmatch(name) else 1


def _filled(table: Table, name: str) -> Iterator[Row]:
    rows = table.rows() if name in table.spellings else ()
    return islice((row for row in rows if not is_empty(row.fields.get(name))), _ROWS_SAMPLED)


def _is_lost(table: Table, name: str, prompt: Sequence[str]) -> bool:
    is_usual = name in PROMPT_COLUMNS or _AFTER_THE_QUESTION.fullmatch(name)
    if not is_usual and _NOT_FOR_THE_MODEL.search(name):
        return False
    for _, fields in _filled(table, name):
        if is_usual or isinstance(fields[name], str | list | dict):
            shown = " ".join(x for part in prompt for x in _texts(fields.get(part)))
            # A CSV's numbers are text too, and a lone one is seldom part of a problem.
            lost = (x for x in _texts(fields[name]) if x not in shown)
            if any(is_usual or x != fields[name] or not re.fullmatch(r"[-\d.]+", x) for x in lost):
                return True
    return False


def _texts(cell: object) -> Iterator[str]:
    if isinstance(cell, Mapping):
        cell = [x for name, x in cell.items() if name not in ("role", "from")]
    if isinstance(cell, list):
        for each in cell:
            yield from _texts(each)
    elif cell is not None:
        yield str(cell).strip()
