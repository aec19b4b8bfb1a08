"""From rows to prompts and answers."""

import hashlib
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import count
from typing import Any, NamedTuple, Protocol, TypeAlias, TypeVar

import numpy as np

from rlnn_core.errors import DataError
from rlnn_core.language.data import columns, messages
from rlnn_core.language.data.answers import answer_in, is_compound
from rlnn_core.language.data.columns import CONTINUE, SYSTEM_COLUMNS
from rlnn_core.language.data.endings import begun_replies
from rlnn_core.language.data.messages import TEMPLATE_COLUMNS, Message
from rlnn_core.language.data.splits import Split
from rlnn_core.language.data.tables import Row, Source, Table, read_table

Prompt: TypeAlias = str | list[Message]
"""Plain text, or chat messages. A last one from the assistant is a reply begun for the model."""

T = TypeVar("T")
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_PLACES_SHOWN = 3
_log = logging.getLogger("rlnn")


class Example(NamedTuple):
    prompt: Prompt
    answer: str | None
    columns: dict[str, object]
    """The whole row, for reward functions."""
    place: str
    spellings: Mapping[str, str] = {}
    """The file's own spelling of each name in `columns`."""
    known_key: str | None = None
    """`key`, worked out once for all the copies of a prompt."""
    has_compound_answer: bool = False
    """Its answer is a table, a list or a tool call, which only a reward function can check."""
    replies: tuple[Prompt, ...] = ()
    """What follows the prompt, where the data gives it: one to learn, or a better and a worse."""
    is_plain: bool = False
    """Its text is not a user's message, and so gets no chat template."""

    @property
    def template_arguments(self) -> dict[str, Any]:
        """The row's `tools` and `chat_template_kwargs`, where it has any."""
        return messages.template_arguments(self.columns)

    @property
    def key(self) -> str:
        """Equal for equal prompts with equal template arguments."""
        return self.known_key or key_of(self.prompt, self.columns)

    @property
    def digest(self) -> str:
        """A short hash of `key`, the same on every machine."""
        return hashlib.sha256(self.key.encode()).hexdigest()[:16]


def read_examples(
    source: Source | Split, name: str, prompt_column: str | None, answer_column: str | None
) -> list[Example]:
    table = read_table(source, name, columns.landmarks(prompt_column, answer_column))
    return examples_of(table, prompt_column, answer_column)


def examples_of(
    table: Table,
    prompt_column: str | None,
    answer_column: str | None,
    *,
    reports_unused: bool = True,
) -> list[Example]:
    chosen = columns.choose(table, prompt_column, answer_column)
    maker, column = Prompts(table, chosen), chosen.answer or ""
    prompts = _once_each(table, maker.read, maker)
    answers = _once_each(table, [column], partial(_answer, column=column))
    for name in maker.arguments:
        for fields, made in zip(table.fields, prompts, strict=True):
            if name in fields:
                fields[name] = made.arguments[name]
    if reports_unused:
        columns.report_unused(table, chosen)
    examples = [
        Example(prompt, answer, fields, place, table.spellings, key, compound)
        for (prompt, key, _), (answer, compound), fields, place in zip(
            prompts, answers, table.fields, table.places, strict=True
        )
    ]
    distinct = dict(zip(map(id, prompts), prompts, strict=True)).values()
    return _with_endings_settled(examples) if any(_reply(x.prompt) for x in distinct) else examples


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


def key_of(prompt: Prompt, fields: Mapping[str, object]) -> str:
    arguments = messages.template_arguments(fields)
    whole = {"prompt": prompt, **arguments} if arguments else prompt
    return json.dumps(whole, sort_keys=True, default=lambda x: getattr(x, "__name__", str(x)))


def _once_each(table: Table, names: Sequence[str], make: Callable[[Row], T]) -> list[T]:
    """`make` of each row, called once for rows whose cells in `names` are the same objects."""
    cells = zip(*(map(id, table.column(name)) for name in names), strict=True)
    seen: dict[tuple[int, ...], int] = {}
    firsts = list(map(seen.setdefault, cells, count()))
    made = {i: make(Row(table.places[i], table.fields[i])) for i in dict.fromkeys(firsts)}
    return list(map(made.__getitem__, firsts))


def _answer(row: Row, column: str) -> tuple[str | None, bool]:
    cell = row.fields.get(column)
    return answer_in(cell), is_compound(cell)


class _Made(NamedTuple):
    prompt: Prompt
    key: str
    arguments: dict[str, object]


class Prompts:
    """Makes a row's prompt from the columns `read`."""

    def __init__(self, table: Table, chosen: columns.Columns) -> None:
        self._table, self._chosen = table, chosen
        self.arguments = [name for name in TEMPLATE_COLUMNS if name in table.spellings]
        self._is_alpaca = chosen.prompt == ("instruction",)
        self.read = (*chosen.prompt, *self.arguments, *["input"] * self._is_alpaca)

    def __call__(self, row: Row) -> _Made:
        prompt = self._prompt(row)
        arguments = {
            name: messages.template_value(self._cell(row, name), row.place, name)
            for name in self.arguments
        }
        return _Made(prompt, key_of(prompt, arguments), arguments)

    def _cell(self, row: Row, name: str) -> object:
        cell = row.fields.get(name)
        if isinstance(cell, np.ndarray):  # As pandas holds a list.
            cell = cell.tolist()
        return messages.without_nulls(cell) if self._table.from_arrow else cell

    def _prompt(self, row: Row) -> Prompt:
        names, place = self._chosen.prompt, row.place
        if len(names) > 1:
            return self._joined(row)
        value = self._cell(row, names[0])
        if chat := messages.chat_of(value, place, names[0]):
            if len(chat) == 1 and _reply(chat):
                raise DataError(f"{place}: {names[0]} has only the assistant's message")
            return chat
        if not (isinstance(value, str) and value.strip()):
            raise DataError(
                f"{place}: {names[0]} must be text or a list of messages, got {value!r:.60}"
            )
        if self._is_alpaca and (more := row.fields.get("input")) and more == more:  # Not NaN.
            value = f"{value}\n\n{more}"
        return messages.require_encodable(value, place)

    def _joined(self, row: Row) -> Prompt:
        """Texts become paragraphs of one message, and a system column its own message."""
        chat: list[Message] = []
        paragraphs, is_chat = [], False
        for name in self._chosen.prompt:
            if columns.is_empty(cell := self._cell(row, name)):
                continue
            text = messages.require_encodable(columns.as_text(cell), row.place)
            if name in SYSTEM_COLUMNS:
                chat.append({"role": "system", "content": text})
            elif messages.is_chat(cell):
                chat += messages.chat_of(cell, row.place, name) or []
                is_chat = True
            else:
                paragraphs.append(text)
        if paragraphs:
            text = "\n\n".join(paragraphs)
            return [*chat, {"role": "user", "content": text}] if chat else text
        if not is_chat or (len(chat) == 1 and _reply(chat)):
            raise DataError(f"{row.place}: {'+'.join(self._chosen.prompt)} holds no prompt")
        return chat


def _reply(prompt: Prompt) -> Message | None:
    return prompt[-1] if isinstance(prompt, list) and prompt[-1]["role"] == "assistant" else None


def _continues(example: Example) -> bool | None:
    value = example.columns.get(CONTINUE)
    if (word := str(value).strip().lower().removesuffix(".0")) in ("none", "", "nan"):
        return None
    if word not in _TRUTHS:
        raise DataError(f"{example.place}: {CONTINUE} must be true or false, got {value!r:.60}")
    return _TRUTHS[word]


def _with_endings_settled(examples: list[Example]) -> list[Example]:
    """Keep each last message of the assistant as a begun reply, or take it off."""

    def ending(example: Example) -> tuple[str, str] | None:
        reply = _reply(example.prompt)
        if not (reply and example.answer) or "tool_calls" in reply:
            return None
        return (messages.text_of(reply), example.answer) if _continues(example) is None else None

    begun = begun_replies(set(filter(None, map(ending, examples))))
    kept: list[Example] = []
    answers: list[Example] = []
    solutions: list[Example] = []
    shortened: dict[str, tuple[Prompt, str]] = {}
    for index, example in enumerate(examples):
        if (reply := _reply(example.prompt)) is None or _continues(example):
            continue
        if ending(example) in begun:
            kept.append(example)
            continue
        if (key := example.key) not in shortened:
            shortened[key] = example.prompt[:-1], key_of(example.prompt[:-1], example.columns)
        prompt, key = shortened[key]
        answer = example.answer or messages.text_of(reply).strip() or None
        compound = example.has_compound_answer or (not answer and "tool_calls" in reply)
        examples[index] = example._replace(
            prompt=prompt, answer=answer, known_key=key, has_compound_answer=compound
        )
        (solutions if example.answer else answers).append(examples[index])
    ends = "chats end with the assistant's message, which is"
    report(answers, f"{ends} taken off and is the answer")
    report(
        solutions,
        f"{ends} taken off as a finished reply; a true {CONTINUE} column keeps it",
    )
    report(kept, f"{ends} kept for the model to continue; a false {CONTINUE} column takes it off")
    return examples
