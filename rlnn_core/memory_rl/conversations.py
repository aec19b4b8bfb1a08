"""Conversations, as text and as tokens."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from rlnn_core.arguments import checks
from rlnn_core.errors import DataError
from rlnn_core.language.data.examples import report
from rlnn_core.language.data.rows import Landmarks
from rlnn_core.language.data.tables import Row, Source, named_row, read_table
from rlnn_core.memory_rl.protocols import TurnTokenizer

_FIELDS = ("query", "answer", "interactions")


class Conversation(NamedTuple):
    turns: tuple[tuple[str, str], ...]
    """Each query with its answer. The first is given, and the rest are follow-ups."""
    place: str

    @property
    def digest(self) -> str:
        """Equal for conversations that open alike."""
        return hashlib.sha256(json.dumps(self.turns[0]).encode()).hexdigest()[:16]


class Turn(NamedTuple):
    """With their markers."""

    query: tuple[int, ...]
    answer: tuple[int, ...]

    def joined(self, limit: int) -> tuple[int, ...]:
        return (self.query + self.answer)[:limit]


Dialogue = tuple[Turn, ...]


def read_conversations(source: Source, name: str) -> list[Conversation]:
    table = read_table(source, name, Landmarks(_FIELDS[:1], _FIELDS[1:]))
    return [_conversation(row) for row in table.rows()]


def openings_to_hold_out(
    conversations: Sequence[Conversation], fraction: float, seed: int
) -> set[tuple[str, str]]:
    """A share of the distinct first turns. Files that have turns in common choose much the same."""

    def rank(opening: tuple[str, str]) -> bytes:
        return hashlib.sha256(json.dumps([seed, *opening]).encode()).digest()

    distinct = sorted({each.turns[0] for each in conversations}, key=rank)
    if len(distinct) < 2:
        raise DataError(
            f"{conversations[0].place}: all conversations open alike, so none can be held out; "
            "set eval_data"
        )
    return set(distinct[: max(1, int(len(distinct) * fraction))])


def turns_of(history: object) -> tuple[tuple[str, str], ...]:
    """Each is a pair of texts, or has a `query` and an `answer`."""
    turns = []
    for number, turn in enumerate(checks.sequence("history", history), 1):
        if isinstance(turn, list | tuple) and len(turn) == 2:
            turn = dict(zip(_FIELDS, turn, strict=False))
        turns.append(_turn(*named_row(f"history, turn {number}", turn)))
    return tuple(turns)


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


def _turn(place: str, fields: Mapping[str, object]) -> tuple[str, str]:
    texts = []
    for name in _FIELDS[:2]:
        text = _field(place, fields, name)
        text = str(text) if type(text) is int else text
        if not isinstance(text, str) or not text.strip():
            raise DataError(f"{place}: {name} must be text, and not empty, got {text!r:.60}")
        texts.append(text)
    return texts[0], texts[1]


def _field(place: str, fields: Mapping[str, object], name: str) -> object:
    if name not in fields:
        raise DataError(f"{place}: the field {name!r} is missing; it has {', '.join(fields)}")
    return fields[name]
