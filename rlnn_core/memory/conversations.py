"""Conversations, as text and as tokens."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from rlnn_core.errors import DataError
from rlnn_core.memory.protocols import TurnTokenizer
from rlnn_core.text.examples import report
from rlnn_core.text.tables import Row, Source, named_row, rows_of

_FIELDS = ("query", "answer", "interactions")


class Conversation(NamedTuple):
    turns: tuple[tuple[str, str], ...]
    """Each query with its answer. The first is given, and the rest are follow-ups."""
    place: str


class Turn(NamedTuple):
    """With their markers."""

    query: tuple[int, ...]
    answer: tuple[int, ...]

    def joined(self, limit: int) -> tuple[int, ...]:
        return (self.query + self.answer)[:limit]


Dialogue = tuple[Turn, ...]


def read_conversations(source: Source, name: str) -> list[Conversation]:
    return [_conversation(row) for row in rows_of(source, name, _FIELDS)]


def held_out_share(
    conversations: Sequence[Conversation], fraction: float, seed: int
) -> tuple[list[Conversation], list[Conversation]]:
    """By distinct first turn, so that no fact that is held out is trained on."""
    distinct = list(dict.fromkeys(each.turns[0] for each in conversations))
    if len(distinct) < 2:
        raise DataError(
            f"{conversations[0].place}: all conversations open alike, so none can be held out; "
            "set eval_data"
        )
    order = np.random.default_rng(seed).permutation(len(distinct))
    held = {distinct[i] for i in order[: max(1, int(len(distinct) * fraction))]}
    return (
        [each for each in conversations if each.turns[0] not in held],
        [each for each in conversations if each.turns[0] in held],
    )


def tokenized(
    conversations: Sequence[Conversation], tokenizer: TurnTokenizer, turns: int, limit: int
) -> list[Dialogue]:
    """The first so many turns of each. A query leaves room for its answer's first token."""
    markers, dialogues, cut = tokenizer.markers, [], []
    for conversation in conversations:
        whole = []
        for query, answer in conversation.turns[:turns]:
            try:
                asked, said = tokenizer.encode(query), tokenizer.encode(answer)
            except Exception as error:
                raise DataError(f"{conversation.place}: cannot tokenise it: {error}") from error
            whole.append(
                Turn((markers.begin, markers.query, *asked), (markers.answer, *said, markers.end))
            )
        cut += [conversation] * any(len(x.query + x.answer) > limit for x in whole)
        queries = [turn.query[: limit - 2] for turn in whole]
        dialogues.append(
            tuple(Turn(q, x.answer[: limit - len(q)]) for q, x in zip(queries, whole, strict=True))
        )
    report(cut, f"conversations have a turn over max_seq_len={limit} tokens, which loses its end")
    return dialogues


def _conversation(row: Row) -> Conversation:
    first, later = _turn(row.place, row.fields), _field(row.place, row.fields, "interactions")
    if isinstance(later, str):  # As a CSV holds it.
        with suppress(ValueError, RecursionError):
            later = json.loads(later)
    if not isinstance(later, list | tuple):
        raise DataError(f"{row.place}: interactions must be a list of turns, got {later!r:.60}")
    follow_ups = (named_row(f"{row.place}, interaction {n}", x) for n, x in enumerate(later, 1))
    return Conversation((first, *(_turn(*each) for each in follow_ups)), row.place)


def _turn(place: str, fields: Mapping[str, Any]) -> tuple[str, str]:
    texts = []
    for name in _FIELDS[:2]:
        text = _field(place, fields, name)
        text = str(text) if type(text) is int else text
        if not isinstance(text, str) or not text.strip():
            raise DataError(f"{place}: {name} must be text, and not empty, got {text!r:.60}")
        texts.append(text)
    return texts[0], texts[1]


def _field(place: str, fields: Mapping[str, Any], name: str) -> Any:
    if name not in fields:
        raise DataError(f"{place}: the field {name!r} is missing; it has {', '.join(fields)}")
    return fields[name]
