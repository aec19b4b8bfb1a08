"""Rows that hold their replies: conversations and completions to learn, and pairs to rank."""

import hashlib
import json
from collections.abc import Mapping, Sequence

from rlnn_core.batching import shared_length
from rlnn_core.errors import DataError, suggestion
from rlnn_core.language.data import columns, messages
from rlnn_core.language.data.columns import PROMPT_COLUMNS, SYSTEM_COLUMNS, Columns, is_empty
from rlnn_core.language.data.examples import Example, Prompt, Prompts, key_of
from rlnn_core.language.data.messages import TEMPLATE_COLUMNS
from rlnn_core.language.data.rows import Landmarks, plain_name
from rlnn_core.language.data.splits import Split
from rlnn_core.language.data.tables import Row, Table, read_table

_REPLY_COLUMNS = ("completion", "response", "output", "solution", "answer", "target")
_CHAT_COLUMNS = ("messages", "conversations", "conversation")
_PAIRS = (
    ("chosen", "rejected"),
    ("chosen_response", "rejected_response"),
    ("response_chosen", "response_rejected"),
)


def read_conversations(
    source: Split, name: str, prompt_column: str | None, completion_column: str | None
) -> list[Example]:
    """A chat, all of whose assistant turns are learnt; a prompt and its completion; or text."""
    usual = columns.landmarks(prompt_column, completion_column)
    table = read_table(source, name, usual)
    present = table.spellings
    if completion_column and plain_name(completion_column) not in present:
        raise DataError(
            f"{table.places[0]}: completion_column is {completion_column!r}, but no row has it; "
            f"{suggestion(plain_name(completion_column), present)}"
        )
    chat = next((x for x in _CHAT_COLUMNS if x in present), None)
    if chat and not (prompt_column or completion_column or "completion" in present):
        prompt_column, reply = chat, None
        beside = next((x for x in _REPLY_COLUMNS if x in present), None)
    else:
        named = [plain_name(completion_column)] if completion_column else _REPLY_COLUMNS
        reply = beside = next((x for x in named if x in present), None)
    reader = _Rows(table, prompt_column, reply)
    is_text = not messages.is_chat(table.fields[0].get(reader.names[0])) and not chat
    if reply is None and is_text and (prompt_column or reader.names == ("text",)):
        return [
            reader.example(row, "", [reader.prompt(row, bare=True)], plain=True)
            for row in table.rows()
        ]
    examples = []
    for row in table.rows():
        prompt = reader.prompt(row)
        is_open = not isinstance(prompt, str) and prompt[-1]["role"] != "assistant"
        if beside and (reply or (is_open and not is_empty(row.fields.get(beside)))):
            examples.append(
                reader.example(row, prompt, [_after(prompt, reader.reply(row, beside))])
            )
            continue
        if isinstance(prompt, str):
            raise DataError(
                f"{row.place}: there is no column of replies among {', '.join(row.fields):.200}; "
                "name one completion, or set completion_column"
            )
        turns = [at for at, x in enumerate(prompt) if x["role"] == "assistant" and at > 0]
        if not turns:
            raise DataError(f"{row.place}: the conversation has no assistant turn to learn from")
        example = reader.example(row, prompt[: turns[0]], [prompt[turns[0] : turns[-1] + 1]])
        examples.append(example._replace(known_key=key_of(prompt[: turns[-1]], example.columns)))
    return examples


def read_pairs(source: Split, name: str, prompt_column: str | None) -> list[Example]:
    """Without a column of prompts, the prompt is what the two replies start with."""
    usual = columns.landmarks(prompt_column, None)
    chosen, rejected = ({*side} for side in zip(*_PAIRS, strict=True))
    table = read_table(source, name, Landmarks({*usual.prompts, *chosen}, rejected))
    if (sides := next((x for x in _PAIRS if table.spellings.keys() >= {*x}), None)) is None:
        lacking = "rejected" if table.spellings.keys() & chosen else "chosen"
        raise DataError(
            f"{table.places[0]}: there is no column {lacking} among "
            f"{', '.join(table.spellings):.200}; a pair needs chosen and rejected"
        )
    reader, examples = _Rows(table, prompt_column, sides[0], optional=True), []
    for row in table.rows():
        better, worse = (reader.reply(row, side) for side in sides)
        if isinstance(better, str) != isinstance(worse, str):
            raise DataError(f"{row.place}: {' and '.join(sides)} must both be text, or both chats")
        is_whole = not isinstance(better, str) and better[0]["role"] != "assistant"
        if reader.names and not is_whole:
            prompt, plain = reader.prompt(row), False
        elif isinstance(better, str):
            shared = better[: shared_length(better, worse)]
            prompt, plain = shared.rpartition(" ")[0], True  # Not the start of a word.
            better, worse = better[len(prompt) :], worse[len(prompt) :]
        else:
            shared_turns = shared_length(better[:-1], worse[:-1])
            if not shared_turns:
                raise DataError(f"{row.place}: the two chats do not start with one prompt")
            prompt, plain = reader.with_system(row, better[:shared_turns]), False
            better, worse = better[shared_turns:], worse[shared_turns:]
        for side, reply in zip(sides, (better, worse), strict=True):
            if not isinstance(reply, str) and reply[-1]["role"] != "assistant":
                raise DataError(f"{row.place}: {side} does not end with the assistant's reply")
        examples.append(reader.example(row, prompt, [better, worse], plain=plain))
    return examples


class _Rows:
    def __init__(
        self, table: Table, prompt_column: str | None, reply: str | None, *, optional: bool = False
    ) -> None:
        self._table, self.names = table, tuple[str, ...]()
        self._system = next((x for x in SYSTEM_COLUMNS if x in table.spellings), None)
        for row in table.rows():
            for name in row.fields.keys() & TEMPLATE_COLUMNS:
                row.fields[name] = messages.template_value(self._cell(row, name), row.place, name)
        if prompt_column or not optional or table.spellings.keys() & set(PROMPT_COLUMNS):
            self.names = columns.choose(table, prompt_column, None).prompt
            self._prompts = Prompts(table, Columns(self.names, reply))
            spellings = {
                k: x
                for k, x in table.spellings.items()
                if k not in (self._system, *_CHAT_COLUMNS) or k in self.names
            }
            columns.report_unused(table._replace(spellings=spellings), Columns(self.names, reply))

    def prompt(self, row: Row, *, bare: bool = False) -> Prompt:
        prompt = self._prompts(row).prompt
        return prompt if bare else self.with_system(row, prompt)

    def with_system(self, row: Row, prompt: Prompt) -> Prompt:
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
        text = row.fields.get(self._system or "")
        if is_empty(text) or chat[0]["role"] == "system":
            return prompt
        return [{"role": "system", "content": columns.as_text(text)}, *chat]

    def reply(self, row: Row, column: str) -> Prompt:
        cell = self._cell(row, column)
        if is_empty(cell):
            raise DataError(f"{row.place}: there is no {column} reply")
        if chat := messages.chat_of(
            [cell] if isinstance(cell, Mapping) else cell, row.place, column
        ):
            if not any(x["role"] == "assistant" for x in chat):
                raise DataError(f"{row.place}: {column} has no assistant turn")
            return chat
        return messages.require_encodable(columns.as_text(cell), row.place)

    def example(
        self, row: Row, prompt: Prompt, replies: Sequence[Prompt], *, plain: bool = False
    ) -> Example:
        """Its answer is a digest of the replies, so that a change in them is noticed."""
        digest = hashlib.sha256(json.dumps(replies, default=str).encode()).hexdigest()[:16]
        key = key_of(prompt, row.fields) if prompt else digest
        own = Example(prompt, digest, row.fields, row.place, self._table.spellings, key)
        return own._replace(replies=tuple(replies), is_plain=plain)

    def _cell(self, row: Row, name: str) -> object:
        cell = row.fields.get(name)
        cell = cell.tolist() if hasattr(cell, "tolist") else cell  # type: ignore[union-attr]
        return messages.without_nulls(cell) if self._table.from_arrow else cell


def _after(prompt: Prompt, reply: Prompt) -> Prompt:
    """A completion may repeat its prompt."""
    chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return reply[len(chat) :] if reply[: len(chat)] == chat else reply
