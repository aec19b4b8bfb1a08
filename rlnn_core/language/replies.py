"""From a prompt and its given reply to the tokens that are trained on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.batching import shared_length
from rlnn_core.errors import DataError
from rlnn_core.language.chat.template import is_begun
from rlnn_core.language.data.examples import Example, Prompt
from rlnn_core.language.data.messages import Message, text_of
from rlnn_core.language.model.forward import Sequences
from rlnn_core.language.model.tokenizer import HubTokenizer

_OF_TOOLS = ("tools", "a message with tool_calls", "a message from 'tool'")


class Tokenized(NamedTuple):
    token_ids: HostArray
    counted: HostArray
    """Which of them the model wrote."""

    def cut(self, length: int) -> "Tokenized":
        return Tokenized(self.token_ids[:length], self.counted[:length])


def tokenized_turns(
    example: Example, reply: Prompt, tokenizer: HubTokenizer, *, as_trl: bool, whole: bool = False
) -> list[Tokenized]:
    """Each of the assistant's turns follows the tokens that the model would be given for it.

    They are one row, unless the template rewrites earlier turns, as Qwen3's drops their thinking.
    A turn is counted up to its stop token, and `as_trl` also what the template writes after that.
    With `whole`, there is one row, as a reward model is later given it.
    """
    prompt, row = example.prompt, example.template_arguments
    given, replies = _as_chat(prompt, "user"), _as_chat(reply, "assistant")
    is_text = isinstance(reply, str) or (len(replies) == 1 and not isinstance(prompt, str))
    if example.is_plain:
        before, after = map(tokenizer.encode_plain, (f"{prompt}", f"{prompt}{reply}"))
        return [_counted(before, after, tokenizer, trims=False)]
    if is_text and tokenizer.is_plain(prompt):
        after = tokenizer.encode_with_reply(prompt, text_of(replies[0]))
        ends = as_trl or not whole
        return [
            _counted(
                tokenizer.encode(prompt), after, tokenizer, trims=not (as_trl or whole), ends=ends
            )
        ]
    chat, begun = [*given, *replies], is_begun(given) and replies[0]["role"] == "assistant"
    if begun:
        content = text_of(given[-1]) + text_of(replies[0])
        chat = [*given[:-1], {**replies[0], "content": content}, *replies[1:]]
    if lost := [what for what in tokenizer.unused(chat, **row) if what in _OF_TOOLS]:
        raise DataError(
            f"{example.place} has {lost[0]}, which the chat template leaves out; set chat_template "
            "to one for tools, such as chatml-tools for a ChatML model"
        )
    if whole:
        after = tokenizer.encode_chat(chat, finished=True, **row)
        return [_counted([], after, tokenizer, trims=False, ends=False)]
    rows: list[Tokenized] = []
    for turn in range(len(given) - begun, len(chat)):
        if chat[turn]["role"] != "assistant":
            continue
        before, after = tokenizer.encode_turn(chat[: turn + 1], **row)
        if turn < len(given):
            before = tokenizer.encode(given, **row)
        ids, counted = _counted(before, after, tokenizer, trims=not as_trl, ends=not as_trl)
        if rows and shared_length(rows[-1].token_ids, ids) == len(rows[-1].token_ids):
            earlier = rows.pop().counted
            counted[: len(earlier)] |= earlier
        rows.append(Tokenized(ids, counted))
    return rows


def unused_parts(example: Example, tokenizer: Any) -> list[str]:
    """What the row has that its chat template never reads."""
    if all(isinstance(x, str) for x in (example.prompt, *example.replies)):
        return []
    chat = [*_as_chat(example.prompt, "user"), *_as_chat(example.replies[0], "assistant")]
    return list(tokenizer.unused(chat, **example.template_arguments))


def as_one_row(example: Example, rows: Sequence[Tokenized]) -> Tokenized:
    if len(rows) > 1:
        raise DataError(
            f"{example.place}: a reply has several turns, and the chat template rewrites the "
            "earlier ones; move them into the prompt, or set chat_template"
        )
    return rows[0]


def as_sequences(rows: Sequence[Tokenized], together: int) -> Sequences:
    """Each run of `together` rows shares, as its prompt, all that is alike and does not count."""
    starts = []
    for first in range(0, len(rows), together):
        own = rows[first : first + together]
        alike = shared_length(own[0].token_ids, own[-1].token_ids)
        starts += [min(alike, *(int(row.counted.argmax()) for row in own))] * together
    pairs = list(zip(rows, starts, strict=True))
    return Sequences(
        [row.token_ids[:start].tolist() for row, start in pairs],
        [row.token_ids[start:].tolist() for row, start in pairs],
        [row.counted[start:].tolist() for row, start in pairs],
        together,
    )


def _counted(
    before: list[int], after: list[int], tokenizer: HubTokenizer, *, trims: bool, ends: bool = True
) -> Tokenized:
    """It `trims` what follows the last stop token. It `ends` with one, so the model learns to."""
    start = shared_length(before, after)
    stops = [at for at in range(start, len(after)) if after[at] in tokenizer.stop_ids]
    if stops and trims:
        after = after[: stops[-1] + 1]
    elif ends and tokenizer.eos_id is not None and stops[-1:] != [len(after) - 1]:
        after = [*after, tokenizer.eos_id]
    return Tokenized(np.array(after, np.int32), np.arange(len(after)) >= max(start, 1))


def _as_chat(given: Prompt, role: str) -> list[Message]:
    return [{"role": role, "content": given}] if isinstance(given, str) else given
