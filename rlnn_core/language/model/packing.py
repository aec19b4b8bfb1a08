"""Prompts and completions as padded arrays in which each distinct prompt appears once."""

import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypeAlias

import numpy as np

from rlnn_core import batching
from rlnn_core.arrays import Array, HostArray
from rlnn_core.batching import padded, row_bucket, width_bucket
from rlnn_core.engine import BaseEngine
from rlnn_core.language.protocols import LanguageModel

Tokens: TypeAlias = Sequence[int]
_NARROWEST = 16
_CACHED_TOKENS_PER_TOKEN = 16
"""Each row copies its prompt's keys and values, a small part of what a trained token holds."""


class Packed(NamedTuple):
    prompt_ids: Array
    prompt_lengths: Array
    owners: Array
    """For each completion, the row of its prompt."""
    token_ids: Array
    mask: Array


class Shapes(NamedTuple):
    """How arrays are padded. With `bucketed`, a compiler meets few shapes."""

    bucketed: bool = False
    longest_prompt: int = 0
    longest_completion: int = 0
    longest_row: float = math.inf
    narrowest_completion: int = 1
    most_padding: float = math.inf
    """The tokens of it that cost more than another micro-batch would."""

    def rows(self, count: int) -> int:
        return row_bucket(count) if self.bucketed else count

    def with_padding_rows(self, values: Sequence[int]) -> HostArray:
        """One number for each row, and 0 for each row of padding."""
        return np.asarray(padded([values], (1, self.rows(len(values))), np.int32)[0])

    def prompt_width(self, longest: int) -> int:
        return self._width(longest, self.longest_prompt)

    def completion_width(self, longest: int) -> int:
        return self._width(max(longest, self.narrowest_completion), self.longest_completion)

    def _width(self, longest: int, limit: int) -> int:
        return (
            max(longest, min(width_bucket(longest, _NARROWEST), limit))
            if self.bucketed
            else longest
        )


EXACT = Shapes()


def pack(
    prompts: Sequence[Tokens], completions: Sequence[Tokens], shapes: Shapes = EXACT
) -> Packed:
    distinct: dict[tuple[int, ...], int] = {}
    owners = [distinct.setdefault(tuple(prompt), len(distinct)) for prompt in prompts]
    prompt_shape = shapes.rows(len(distinct)), shapes.prompt_width(max(map(len, distinct)))
    shape = shapes.rows(len(owners)), shapes.completion_width(max(map(len, completions)))
    return Packed(
        padded(list(distinct), prompt_shape, np.int32),
        np.maximum(shapes.with_padding_rows(list(map(len, distinct))), 1),
        shapes.with_padding_rows(owners),
        padded(completions, shape, np.int32),
        padded([[True] * len(tokens) for tokens in completions], shape, bool),
    )


class _Extent(NamedTuple):
    """Of a micro-batch, before padding."""

    rows: int = 0
    prompts: int = 0
    last_prompt: Tokens | None = None
    longest_prompt: int = 0
    longest_completion: int = 0
    tokens: int = 0


def micro_batches(
    prompts: Sequence[Tokens],
    completions: Sequence[Tokens],
    rows: Sequence[int],
    tokens: int,
    shapes: Shapes,
    together: int = 1,
) -> Iterator[list[int]]:
    """`rows` in parts of at most `tokens` once packed, or of one row. Groups stay together.

    Each run of `together` rows, such as a pair, stays whole and in order.
    """
    groups: dict[tuple[int, ...], list[int]] = {}
    for row in rows[::together]:
        groups.setdefault(tuple(prompts[row]), []).append(row)
    by_length = [sorted(x, key=lambda row: -len(completions[row])) for x in groups.values()]

    def add(before: _Extent, row: int) -> tuple[_Extent, int]:
        prompt, own = tuple(prompts[row]), list(map(len, completions[row : row + together]))
        now = _Extent(
            before.rows + together,
            before.prompts + (prompt != before.last_prompt),
            prompt,
            max(before.longest_prompt, len(prompt)),
            max(before.longest_completion, *own),
            before.tokens + sum(own) + len(prompt) * (prompt != before.last_prompt),
        )
        area = now.prompts * now.longest_prompt + now.rows * now.longest_completion
        if area - now.tokens > shapes.most_padding + len(prompt) * (prompt == before.last_prompt):
            return now, tokens + 1
        if now.longest_prompt + now.longest_completion > shapes.longest_row:
            return now, tokens + 1  # Padding would lie beyond the model's last position.
        widest = shapes.prompt_width(now.longest_prompt)
        each = shapes.completion_width(now.longest_completion) + widest // _CACHED_TOKENS_PER_TOKEN
        return now, shapes.rows(now.prompts) * widest + shapes.rows(now.rows) * each

    for part in batching.micro_batches(chain.from_iterable(by_length), tokens, _Extent(), add):
        yield [first + offset for first in part for offset in range(together)]


def prompt_states(
    engine: BaseEngine, model: LanguageModel, packed: Packed, room: int
) -> tuple[Array, Array]:
    """For each completion, its prompt's last hidden state and cache. Each prompt is run once."""
    hidden, cache = model.prefill(packed.prompt_ids, packed.prompt_lengths, room)
    owners = engine.as_index(packed.owners)
    last = hidden[owners, engine.as_index(packed.prompt_lengths)[owners] - 1]
    return last, model.select(cache, owners)


def completion_hidden(engine: BaseEngine, model: LanguageModel, packed: Packed) -> Array:
    """The hidden state that predicts each completion token, [completions, width, features]."""
    room = packed.token_ids.shape[1] - 1
    first, cache = prompt_states(engine, model, packed, room)
    if room == 0:
        return first[:, None]
    rest, _ = model.extend(packed.token_ids[:, :-1], cache)
    return engine.xp.concat([first[:, None], rest], axis=1)
