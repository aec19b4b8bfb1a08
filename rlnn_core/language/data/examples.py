"""From rows to prompts and answers."""

import hashlib
import json
import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from rlnn_core.errors import DataError, suggestion
from rlnn_core.language.data import messages
from rlnn_core.language.data.endings import begun_replies
from rlnn_core.language.data.messages import TEMPLATE_COLUMNS, Message
from rlnn_core.language.data.tables import Row, Source, Table, plain_name, read_table

Prompt: TypeAlias = str | list[Message]
"""Plain text, or chat messages. A last one from the assistant is a reply begun for the model."""

PROMPT_COLUMNS = (
    *("prompt", "messages", "question", "problem", "query", "instruction"),
    *("conversation", "conversations", "input", "text"),
)
ANSWER_COLUMNS = (
    *("answer", "ground_truth", "final_answer", "reward_model", "solution", "target"),
    *("label", "output", "response", "completion", "reference"),
)
CONTINUE = "continue_final_message"
_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_LIKELY_CONTEXT = ("system", "system_prompt", "context", "passage", "choices", "options")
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
    source: Source, name: str, prompt_column: str | None, answer_column: str | None
) -> list[Example]:
    chosen = [plain_name(column) for column in (prompt_column, answer_column) if column]
    table = read_table(source, name, {*chosen, *PROMPT_COLUMNS, *ANSWER_COLUMNS})
    rows = table.rows
    prompts = _column(table, "prompt_column", prompt_column, PROMPT_COLUMNS)
    answers = _column(table, "answer_column", answer_column, ANSWER_COLUMNS)
    if prompts is None:
        raise DataError(
            f"{rows[0].place}: no column of prompts among {', '.join(rows[0].fields):.200}; "
            f"name one {', '.join(PROMPT_COLUMNS[:3])} or set prompt_column"
        )
    if left_out := [name for name in _LIKELY_CONTEXT if name in rows[0].fields and name != prompts]:
        _log.warning("the prompt is the column %s alone, without %s", prompts, ", ".join(left_out))
    return _with_endings_settled([_example(table, row, prompts, answers) for row in rows])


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


def _key(prompt: Prompt, columns: Mapping[str, object]) -> str:
    arguments = messages.template_arguments(columns)
    whole = {"prompt": prompt, **arguments} if arguments else prompt
    return json.dumps(whole, sort_keys=True, default=lambda x: getattr(x, "__name__", str(x)))


def _column(table: Table, setting: str, chosen: str | None, usual: Sequence[str]) -> str | None:
    if not chosen:
        return next((name for name in usual if name in table.spellings), None)
    if (name := plain_name(chosen)) not in table.spellings:
        hint = suggestion(name, table.spellings)
        place = table.rows[0].place
        raise DataError(f"{place}: {setting} is {chosen!r}, but no row has it; {hint}")
    return name


def _example(table: Table, row: Row, prompts: str, answers: str | None) -> Example:
    place, fields = row
    cleaned = messages.without_nulls if table.from_arrow else lambda x: x
    for name in TEMPLATE_COLUMNS:
        if name in fields:
            fields[name] = messages.template_value(cleaned(fields[name]), place, name)
    value, answer = cleaned(fields.get(prompts)), fields.get(answers or "")
    prompt: Prompt | None = messages.chat_of(value, place, prompts)
    if prompt is None:
        if not (isinstance(value, str) and value.strip()):
            raise DataError(
                f"{place}: {prompts} must be text or a list of messages, got {value!r:.60}"
            )
        prompt = messages.require_encodable(value, place)
        if prompts == "instruction" and fields.get("input"):
            prompt = f"{prompt}\n\n{fields['input']}"
    elif len(prompt) == 1 and _reply(prompt):
        raise DataError(f"{place}: {prompts} has only the assistant's message")
    if isinstance(answer, dict):  # As verl's files hold it.
        answer = answer.get("ground_truth")
    missing = isinstance(answer, list | None) or (isinstance(answer, float) and math.isnan(answer))
    text = "" if missing else str(answer).strip()
    return Example(prompt, text or None, fields, place, table.spellings)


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
        examples[index] = example._replace(prompt=prompt, answer=answer, known_key=key)
        (solutions if example.answer else answers).append(examples[index])
    ends = "chats end with the assistant's message, which is"
    report(answers, f"{ends} taken off and is the answer")
    report(
        solutions,
        f"{ends} taken off as a finished reply; a true {CONTINUE} column keeps it",
    )
    report(kept, f"{ends} kept for the model to continue; a false {CONTINUE} column takes it off")
    return examples
