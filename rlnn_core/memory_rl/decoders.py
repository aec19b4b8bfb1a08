"""A `MemoryModel` as the `Decoder` that the token sampler drives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.language.protocols import Sampling
from rlnn_core.language.sampling.generation import Decoder, Drawn, draw
from rlnn_core.memory_rl.batches import Padded, Rows, with_mask
from rlnn_core.memory_rl.parts import TrainedParts
from rlnn_core.memory_rl.protocols import CachedMemoryModel, MemoryModel, Parts

_Pass: TypeAlias = Callable[[Sampling], Callable[..., tuple[Drawn, object]]]


def decoder_for(
    trained: TrainedParts, model: MemoryModel, max_seq_len: int
) -> Callable[[Array], Decoder[Any]]:
    """From a memory to the decoder that answers from it."""
    runtime = trained.runtime
    cached = model if _caches_its_own_decode(model) else None

    def start(
        sampling: Sampling, parts: Parts, memory: Array, rows: Padded, last: Array, uniform: Array
    ) -> tuple[Drawn, object]:
        ids, mask = runtime.split(rows)
        if isinstance(cached, CachedMemoryModel):
            room = sampling.max_new_tokens - 1
            hidden, state = cached.decode_prompt(parts, memory, ids, mask, room)
        else:
            hidden, state = model.decode(parts, memory, ids, mask)[0], ()
        logits = at_places(runtime.engine, hidden, last)[:, 0, :] @ model.head(parts).T
        return draw(logits, sampling, uniform), state

    def staged(fn: Callable[..., tuple[Drawn, object]]) -> _Pass:
        return cache(lambda sampling: trained.staged(partial(fn, sampling)))

    if not isinstance(cached, CachedMemoryModel):
        return partial(_Rereading, staged(start), max_seq_len)
    decode_next = cached.decode_next

    def advance(
        sampling: Sampling, parts: Parts, state: object, ids: Array, uniform: Array
    ) -> tuple[Drawn, object]:
        hidden, state = decode_next(parts, state, runtime.split(ids))
        return draw(hidden[:, 0, :] @ model.head(parts).T, sampling, uniform), state

    return partial(_Caching, staged(start), staged(advance))


def _caches_its_own_decode(model: MemoryModel) -> bool:
    """A subclass or a wrapper that decodes in its own way must not get another's cache."""
    for members in (getattr(model, "__dict__", {}), *map(vars, type(model).__mro__)):
        if "decode_prompt" in members or "decode" in members:
            return "decode_prompt" in members
    return False


def at_places(engine: BaseEngine, hidden: Array, places: Array) -> Array:
    """From [batch, time, features] and [batch, n] to [batch, n, features]."""
    places = engine.xp.broadcast_to(places[..., None], (*places.shape, hidden.shape[2]))
    return engine.xp.take_along_axis(hidden, engine.as_index(places), axis=1)


def _with_last(rows: Rows) -> tuple[Padded, HostArray]:
    return with_mask(rows), np.array([[len(row) - 1] for row in rows], np.int32)


@dataclass(frozen=True)
class _Caching:
    first: _Pass
    following: _Pass
    memory: Array

    def start(self, prompts: Rows, sampling: Sampling, uniform: HostArray) -> tuple[Drawn, object]:
        return self.first(sampling)(self.memory, *_with_last(prompts), uniform)

    def advance(
        self, token_ids: HostArray, state: object, sampling: Sampling, uniform: HostArray
    ) -> tuple[Drawn, object]:
        return self.following(sampling)(state, token_ids, uniform)

    def shrink(self, state: object, live: HostArray) -> None:
        return None


@dataclass(frozen=True)
class _Rereading:
    """Its state is the tokens so far."""

    read: _Pass
    max_seq_len: int
    memory: Array

    def start(self, prompts: Rows, sampling: Sampling, uniform: HostArray) -> tuple[Drawn, Rows]:
        return self.read(sampling)(self.memory, *_with_last(prompts), uniform)[0], prompts

    def advance(
        self, token_ids: HostArray, state: Rows, sampling: Sampling, uniform: HostArray
    ) -> tuple[Drawn, Rows]:
        # A finished row goes on growing, so it is cut to what the model can read.
        pairs = zip(state, token_ids.tolist(), strict=True)
        longer: Sequence[Sequence[int]] = [(*x, *y)[: self.max_seq_len - 1] for x, y in pairs]
        return self.start(longer, sampling, uniform)

    def shrink(self, state: Rows, live: HostArray) -> None:
        return None
