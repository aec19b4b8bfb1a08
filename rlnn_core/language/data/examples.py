"""From rows to prompts and answers."""

import ast
import json
import logging
import math
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol, TypeAlias

from rlnn_core.errors import DataError, suggestion
from rlnn_core.language.data.tables import Row, Source, plain_name, rows_of

Prompt: TypeAlias = str | list[dict[str, str]]
"""Plain text, or chat messages with a `role` and a `content`."""

PROMPT_COLUMNS = (
    *("prompt", "messages", "question", "problem", "query", "instruction"),
    *("conversation", "conversations", "input", "text"),
)
ANSWER_COLUMNS = (
    *("answer", "ground_truth", "final_answer", "reward_model", "solution", "target"),
    *("label", "output", "response", "completion", "reference"),
)
_CHAT_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content|from|value)["']""", re.IGNORECASE)
_LIKELY_CONTEXT = ("system", "system_prompt", "context", "passage", "choices", "options")
_PLACES_SHOWN = 3
_log = logging.getLogger("rlnn")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


class Example(NamedTuple):
    prompt: Prompt
    answer: str | None
    columns: dict[str, object]
    """The whole row, for reward functions."""
    place: str

    @property
    def key(self) -> str:
        """Equal for equal prompts."""
        return json.dumps(self.prompt, sort_keys=True)


def read_examples(
    source: Source, name: str, prompt_column: str | None, answer_column: str | None
) -> list[Example]:
    chosen = [plain_name(column) for column in (prompt_column, answer_column) if column]
    rows = rows_of(source, name, {*chosen, *PROMPT_COLUMNS, *ANSWER_COLUMNS})
    prompts = _column(rows, "prompt_column", prompt_column, PROMPT_COLUMNS)
    answers = _column(rows, "answer_column", answer_column, ANSWER_COLUMNS)
    if prompts is None:
        raise DataError(
            f"{rows[0].place}: no column of prompts among {', '.join(rows[0].fields):.200}; "
            f"name one {', '.join(PROMPT_COLUMNS[:3])} or set prompt_column"
        )
    if left_out := [name for name in _LIKELY_CONTEXT if name in rows[0].fields and name != prompts]:
        _log.warning("the prompt is the column %s alone, without %s", prompts, ", ".join(left_out))
    examples = [_example(row, prompts, answers) for row in rows]
    if answers is not None:
        pairs = zip(examples, rows, strict=True)
        cut = [
            x
            for x, row in pairs
            if isinstance(x.prompt, list) and len(x.prompt) < len(_prompt(row, prompts))
        ]
        report(cut, "chats end with the assistant's message, which is taken off")
    return examples


class Placed(Protocol):
    @property
    def place(self) -> str:
        """A row's file and line."""


def report(examples: Sequence[Placed], what: str) -> None:
    """Warn of some rows."""
    if examples:
        places = "; ".join(example.place for example in examples[:_PLACES_SHOWN])
        more = "; …" * (len(examples) > _PLACES_SHOWN)
        _log.warning("%d %s (%s%s)", len(examples), what, places, more)


def _column(
    rows: Sequence[Row], setting: str, chosen: str | None, usual: Sequence[str]
) -> str | None:
    present = dict.fromkeys(name for row in rows for name in row.fields)
    if not chosen:
        return next((name for name in usual if name in present), None)
    if (name := plain_name(chosen)) not in present:
        hint = suggestion(name, present)
        raise DataError(f"{rows[0].place}: {setting} is {chosen!r}, but no row has it; {hint}")
    return name


def _example(row: Row, prompts: str, answers: str | None) -> Example:
    prompt, answer = _prompt(row, prompts), row.fields.get(answers or "")
    if isinstance(prompt, list) and prompt[-1]["role"] == "assistant":
        *prompt, reply = prompt
        answer = reply["content"] if answer is None else answer
        if not prompt:
            raise DataError(f"{row.place}: {prompts} has only the assistant's message")
    elif prompts == "instruction" and isinstance(prompt, str) and row.fields.get("input"):
        prompt = f"{prompt}\n\n{row.fields['input']}"
    if isinstance(answer, dict):  # As verl's files hold it.
        answer = answer.get("ground_truth")
    missing = isinstance(answer, list | None) or (isinstance(answer, float) and math.isnan(answer))
    text = "" if missing else str(answer).strip()
    return Example(prompt, text or None, row.fields, row.place)


def _prompt(row: Row, column: str) -> Prompt:
    value = row.fields.get(column)
    if isinstance(value, str) and _CHAT_AS_TEXT.match(value):
        value = _parsed_chat(row, column, value)
    if isinstance(value, list) and value:
        return [_message(row, column, message) for message in value]
    if not (isinstance(value, str) and value.strip()):
        raise DataError(
            f"{row.place}: {column} must be text or a list of messages, got {value!r:.60}"
        )
    return _encodable(row, value)


def _parsed_chat(row: Row, column: str, text: str) -> object:
    """A CSV holds a chat as JSON, or as Python if pandas wrote it."""
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(re.sub(r"\}\n \{", "}, {", text.strip()))
    raise DataError(f"{row.place}: {column} starts as a list of messages, but is not one")


def _message(row: Row, column: str, message: object) -> dict[str, str]:
    fields = {plain_name(k): x for k, x in message.items()} if isinstance(message, dict) else {}
    role, content = (
        fields.get("role", fields.get("from")),
        fields.get("content", fields.get("value")),
    )
    if not (isinstance(role, str) and isinstance(content, str)):
        raise DataError(
            f"{row.place}: each message of {column} needs a role and a content, as text; "
            f"got {message!r:.80}"
        )
    role = role.strip().lower()
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": _encodable(row, content)}


def _encodable(row: Row, text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise DataError(f"{row.place}: the prompt holds half of a Unicode pair") from None
    return text
