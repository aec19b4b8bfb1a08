"""From rows to prompts and answers."""

import hashlib
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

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

    @property
    def template_arguments(self) -> dict[str, Any]:
        """The row's `tools` and `chat_template_kwargs`, where it has any."""
        return messages.template_arguments(self.columns)

    @property
    def key(self) -> str:
        """Equal for equal prompts with equal template arguments."""
        return self.known_key or _key(self.prompt, self.columns)

    @property
    def digest(self) -> str:
        """A short hash of `key`, the same on every machine."""
        return hashlib.sha256(self.key.encode()).hexdigest()[:16]


def read_examples(
    source: Source | Split, name: str, prompt_column: str | None, answer_column: str | None
) -> list[Example]:
    table = read_table(source, name, columns.landmarks(prompt_column, answer_column))
    chosen = columns.choose(table, prompt_column, answer_column)
    maker = _Maker(table, chosen)
    examples = [maker.example(row) for row in table.rows]
    columns.report_unused(table, chosen)
    return _with_endings_settled(examples)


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


def _key(prompt: Prompt, fields: Mapping[str, object]) -> str:
    arguments = messages.template_arguments(fields)
    whole = {"prompt": prompt, **arguments} if arguments else prompt
    return json.dumps(whole, sort_keys=True, default=lambda x: getattr(x, "__name__", str(x)))


class _Maker:
    """Makes each distinct prompt and answer once. A table's equal cells are the same object."""

    def __init__(self, table: Table, chosen: columns.Columns) -> None:
        self._table, self._chosen = table, chosen
        self._arguments = [name for name in TEMPLATE_COLUMNS if name in table.spellings]
        self._is_alpaca = chosen.prompt == ("instruction",)
        self._read = (*chosen.prompt, *self._arguments, *["input"] * self._is_alpaca)
        self._prompts: dict[tuple[int, ...], tuple[Prompt, str, dict[str, object], object]] = {}
        self._answers: dict[int, tuple[str | None, bool]] = {}

    def example(self, row: Row) -> Example:
        place, fields = row
        cells = [*map(fields.get, self._read)]
        if (made := self._prompts.get(identity := tuple(map(id, cells)))) is None:
            prompt = self._prompt(row)
            arguments = {
                name: messages.template_value(self._cell(row, name), place, name)
                for name in self._arguments
            }
            # The cells are kept, or their ids could pass to other objects.
            made = self._prompts[identity] = prompt, _key(prompt, arguments), arguments, cells
        prompt, key, arguments, _ = made
        for name in arguments.keys() & fields.keys() if arguments else ():
            fields[name] = arguments[name]
        cell = fields.get(self._chosen.answer or "")
        if (answer := self._answers.get(id(cell))) is None:
            answer = answer_in(cell), is_compound(cell)
            if isinstance(cell, str | list | dict):
                self._answers[id(cell)] = answer
        return Example(prompt, answer[0], fields, place, self._table.spellings, key, answer[1])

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
    kept, answers, solutions = [], [], []
    shortened: dict[str, tuple[Prompt, str]] = {}
    for index, example in enumerate(examples):
        if (reply := _reply(example.prompt)) is None or _continues(example):
            continue
        if ending(example) in begun:
            kept.append(example)
            continue
        if (key := example.key) not in shortened:
            shortened[key] = example.prompt[:-1], _key(example.prompt[:-1], example.columns)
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
