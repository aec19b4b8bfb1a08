"""Prompts and completions as padded arrays in which each distinct prompt appears once."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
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


def row_bucket(rows: int) -> int:
    return 1 << (rows - 1).bit_length()


def width_bucket(width: int) -> int:
    """16, 24, 32, 48, 64 and so on: two shapes for each doubling, and at most a third padding."""
    whole = max(row_bucket(width), _NARROWEST)
    return whole * 3 // 4 if _NARROWEST < width <= whole * 3 // 4 else whole


class Shapes(NamedTuple):
    """How arrays are padded. With `bucketed`, a compiler meets few shapes."""

    bucketed: bool = False
    longest_prompt: int = 0
    longest_completion: int = 0

    def rows(self, count: int) -> int:
        return row_bucket(count) if self.bucketed else count

    def prompt_width(self, longest: int) -> int:
        return self._width(longest, self.longest_prompt)

    def completion_width(self, longest: int) -> int:
        return self._width(longest, self.longest_completion)

    def _width(self, longest: int, limit: int) -> int:
        return max(longest, min(width_bucket(longest), limit)) if self.bucketed else longest


EXACT = Shapes()


def padded(rows: Sequence[Any], shape: tuple[int, int], dtype: type) -> HostArray:
    table: HostArray = np.zeros(shape, dtype)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return table


def pack(
    prompts: Sequence[Tokens], completions: Sequence[Tokens], shapes: Shapes = EXACT
) -> Packed:
    distinct: dict[tuple[int, ...], int] = {}
    owners = [distinct.setdefault(tuple(prompt), len(distinct)) for prompt in prompts]
    prompt_shape = shapes.rows(len(distinct)), shapes.prompt_width(max(map(len, distinct)))
    shape = shapes.rows(len(owners)), shapes.completion_width(max(map(len, completions)))
    lengths = padded([list(map(len, distinct))], (1, prompt_shape[0]), np.int32)[0]
    return Packed(
        padded(list(distinct), prompt_shape, np.int32),
        np.maximum(lengths, 1),
        padded([owners], (1, shape[0]), np.int32)[0],
        padded(completions, shape, np.int32),
        padded([[True] * len(tokens) for tokens in completions], shape, bool),
    )


def micro_batches(
    prompts: Sequence[Tokens],
    completions: Sequence[Tokens],
    rows: Sequence[int],
    tokens: int,
    shapes: Shapes,
) -> Iterator[list[int]]:
    """`rows` in parts of at most `tokens` once packed, or of one row. Groups stay together."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for row in rows:
        groups.setdefault(tuple(prompts[row]), []).append(row)
    part: list[int] = []
    owners: set[tuple[int, ...]] = set()
    for prompt, group in groups.items():
        for row in sorted(group, key=lambda row: -len(completions[row])):
            wider, longest = owners | {prompt}, max(len(completions[r]) for r in (*part, row))
            widest = shapes.prompt_width(max(map(len, wider)))
            each = shapes.completion_width(longest) + widest // _CACHED_TOKENS_PER_TOKEN
            if (
                part
                and shapes.rows(len(wider)) * widest + shapes.rows(len(part) + 1) * each > tokens
            ):
                yield part
                part, wider = [], {prompt}
            part, owners = [*part, row], wider
    if part:
        yield part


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
