"""Sampling completions token by token, over a KV cache."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import DivergedError
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.model.packing import Packed, Shapes, Tokens, pack, prompt_states
from rlnn_core.language.protocols import (
    Completions,
    ExtendsInPlace,
    HasLogits,
    JoinsCaches,
    LanguageModel,
    PacksWeights,
    Retracts,
    Sampling,
    has_static_cache,
)
from rlnn_core.maths.distributions import Categorical
from rlnn_core.maths.token_scores import sample_tokens
from rlnn_core.runtime.contract import Module, Runtime
from rlnn_core.runtime.large import Spent

C = TypeVar("C")
Drawn: TypeAlias = tuple[Array, Array]
"""Each row's next token, and its log-probability."""
_SHRINKS_TO = 7 / 8
"""Rows leave by copying the cache, so they wait until so small a share is left."""


class Decoder(Protocol[C]):
    """One model's passes, where `C` is its cache. It may pad the batch with rows at the end."""

    def start(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> tuple[Drawn, C]: ...

    def advance(
        self, token_ids: HostArray, state: C, sampling: Sampling, uniform: HostArray
    ) -> tuple[Drawn, C]: ...

    def shrink(self, state: C, live: HostArray) -> tuple[C, HostArray] | None:
        """The cache of fewer rows, with the `live` ones first, and which they are. Or None."""


def sample_completions(
    engine: BaseEngine,
    decoder: Decoder[C],
    prompts: Sequence[Tokens],
    sampling: Sampling,
    uniform: HostArray,
    limits: Sequence[int] | None = None,
    refill: "Generator | None" = None,
) -> tuple[list[list[int]], list[list[float]]]:
    """Each prompt's tokens and their log-probs, up to a stop token or the row's limit.

    With `refill`, only its `batch_size` run at once, and waiting prompts replace those that finish.
    """
    token_ids: list[list[int]] = [[] for _ in prompts]
    log_probs: list[list[float]] = [[] for _ in prompts]
    most = np.array(limits or [sampling.max_new_tokens] * len(prompts))
    begun = size = len(prompts) if refill is None else min(refill.batch_size, len(prompts))
    state: Any
    drawn, state = decoder.start(prompts[:size], sampling, uniform[:size, 0])
    live = np.arange(drawn[0].shape[0]) < size
    rows, lengths = np.where(live, np.arange(len(live)), 0), np.zeros(len(prompts), int)
    while True:
        tokens, scores = on_host(engine, drawn, live)
        for row, token, score in zip(rows[live], tokens[live], scores[live], strict=True):
            token_ids[row].append(int(token))
            log_probs[row].append(float(score))
        lengths[rows] += 1
        live = live & ~np.isin(tokens, sampling.stop_ids) & (lengths[rows] < most[rows])
        if live.any():
            is_overdue = (lengths[rows] >= sampling.max_new_tokens).any()
            shrink = refill.shrink_now if refill and is_overdue else decoder.shrink
            if shrunk := shrink(state, live):
                state, kept = shrunk
                rows, tokens, live = rows[kept], tokens[kept], np.arange(len(kept)) < live.sum()
            noise = uniform[rows, np.where(live, lengths[rows], 0)]
            drawn, state = decoder.advance(tokens.astype(np.int32)[:, None], state, sampling, noise)
        elif begun == len(prompts):
            return token_ids, log_probs
        else:
            state, rows, live = None, rows[:0], live[:0]
        if refill is not None and len(new := np.arange(begun, len(prompts))[: size - len(rows)]):
            first, fresh = decoder.start([prompts[x] for x in new], sampling, uniform[new, 0])
            drawn, state = (
                refill.join((drawn, state), (first, fresh)) if len(rows) else (first, fresh)
            )
            rows, live, begun = np.r_[rows, new], np.r_[live, new >= 0], begun + len(new)


def on_host(engine: BaseEngine, drawn: Drawn, live: HostArray) -> tuple[HostArray, HostArray]:
    tokens, scores = map(engine.to_numpy, drawn)
    if (tokens[live] < 0).any():
        raise DivergedError(
            "training diverged: the model's logits are not finite; lower the learning rate"
        )
    return tokens, scores


def draw(logits: Array, sampling: Sampling, uniform: Array) -> Drawn:
    if sampling.temperature == 0:
        return Categorical(logits).mode(), uniform * 0
    _, _, temperature, top_k, top_p = sampling
    return sample_tokens(logits, uniform, temperature=temperature, top_k=top_k, top_p=top_p)


class Generator:
    """A `LanguageModel` as a `Decoder`. Each prompt is run once for its group.

    Finished rows leave the batch, and make way for waiting ones. A model that sets `static_cache`
    is compiled, and its rows then only leave, by halves.
    """

    def __init__(
        self, runtime: Runtime, model: Module, batch_size: int, longest_prompt: int
    ) -> None:
        self._runtime, self._model, self.engine = runtime, model, runtime.engine
        self.batch_size = batch_size
        compiled = runtime.compiles and has_static_cache(model)
        self._shapes = Shapes(compiled, longest_prompt, 1)
        self._in_place = isinstance(model, ExtendsInPlace)
        self._refills = not compiled and isinstance(model, JoinsCaches) and model.can_join()
        self._has_logits = isinstance(model, HasLogits)
        self._transform = LogitTransform.of(model)

        def staged(fn: Callable[..., Array], *settings: Sampling) -> Callable[..., Array]:
            return runtime.stage(partial(fn, *settings), model, compiled=compiled)

        self._staged = cache(staged)

    def __call__(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        token_ids, log_probs = [], []
        size = max(1, len(prompts)) if self._refills else self.batch_size
        with self.packing():
            for part in (slice(start, start + size) for start in range(0, len(prompts), size)):
                own = prompts[part], sampling, uniform[part]
                refill = self if self._refills else None
                tokens, scores = sample_completions(self.engine, self, *own, refill=refill)
                token_ids += tokens
                log_probs += scores
        return Completions(token_ids, log_probs)

    def packing(self) -> AbstractContextManager[None]:
        return self._model.packing() if isinstance(self._model, PacksWeights) else nullcontext()

    def join(self, *batches: tuple[Drawn, object]) -> tuple[Drawn, object]:
        drawn, state = self._staged(self._join)(*batches)
        return drawn, state

    def start(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> tuple[Drawn, object]:
        packed = pack(prompts, [[0]] * len(prompts), self._shapes)
        rows = self._shapes.with_padding_rows(range(len(prompts)))
        drawn, state = self._staged(self._prefill, sampling)(packed, uniform[rows])
        return drawn, state

    def advance(
        self, token_ids: HostArray, state: object, sampling: Sampling, uniform: HostArray
    ) -> tuple[Drawn, object]:
        state = Spent(state) if self._in_place else state
        drawn, state = self._staged(self._extend, sampling)(token_ids, state, uniform)
        return drawn, state

    def can_retract(self, prompt: int, room: int) -> bool:
        model, slots = self._model, self._shapes.prompt_width(prompt) + room
        return isinstance(model, Retracts) and model.can_retract(slots)

    def resume(
        self,
        token_ids: HostArray,
        lengths: HostArray,
        idle: HostArray,
        state: object,
        sampling: Sampling,
        uniform: HostArray,
    ) -> tuple[Drawn, object]:
        """Take back each row's last `idle` tokens, and read on through its `lengths` new ones."""
        drawn, state = self._staged(self._read_on, sampling)(
            token_ids, lengths, idle, state, uniform
        )
        return drawn, state

    def shrink(self, state: object, live: HostArray) -> tuple[object, HostArray] | None:
        repays = self._shapes.rows(int(live.sum())) <= _SHRINKS_TO * len(live)
        return self._only(state, live) if repays else None

    def shrink_now(self, state: object, live: HostArray) -> tuple[object, HostArray] | None:
        """For when a finished row must not ride on past the model's last position."""
        repays = self._shapes.rows(int(live.sum())) < len(live)
        return self._only(state, live) if repays else None

    def _only(self, state: object, live: HostArray) -> tuple[object, HostArray]:
        kept = self._shapes.with_padding_rows(np.flatnonzero(live).tolist())
        return self._staged(self._select)(state, kept), kept

    def _prefill(
        self, sampling: Sampling, model: LanguageModel, packed: Packed, uniform: Array
    ) -> tuple[Drawn, object]:
        packed, room = self._runtime.split(packed), sampling.max_new_tokens - 1
        hidden, state = prompt_states(self._runtime.engine, model, packed, room)
        return draw(self._logits(model, hidden), sampling, uniform), state

    def _extend(
        self, sampling: Sampling, model: LanguageModel, ids: Array, state: object, uniform: Array
    ) -> tuple[Drawn, object]:
        hidden, state = self._read(model, ids, state.value if isinstance(state, Spent) else state)
        return draw(self._logits(model, hidden[:, 0]), sampling, uniform), state

    def _read_on(
        self,
        sampling: Sampling,
        model: Module,
        ids: Array,
        lengths: Array,
        idle: Array,
        state: object,
        uniform: Array,
    ) -> tuple[Drawn, object]:
        hidden, state = self._read(model, ids, model.retract(state, idle))
        rows = self.engine.as_index(self.engine.arange(ids.shape[0], ids))
        logits = self._logits(model, hidden[rows, self.engine.as_index(lengths) - 1])
        return draw(logits, sampling, uniform), model.retract(state, ids.shape[1] - lengths)

    def _read(self, model: Module, ids: Array, state: object) -> tuple[Array, object]:
        extend = model.extend_in_place if self._in_place else model.extend
        hidden, state = extend(self._runtime.split(ids), state)
        return hidden, state

    def _join(self, model: Module, *batches: tuple[Drawn, object]) -> tuple[Drawn, object]:
        drawn, states = zip(*batches, strict=True)
        tokens, scores = (self.engine.xp.concat(list(x), axis=0) for x in zip(*drawn, strict=True))
        return (tokens, scores), model.join(*states)

    def _select(self, model: LanguageModel, state: object, rows: Array) -> object:
        return model.select(state, self._runtime.engine.as_index(rows))

    def _logits(self, model: Module, hidden: Array) -> Array:
        return self._transform.apply(self._runtime.engine.xp, self._last_layer(model, hidden))

    def _last_layer(self, model: Module, hidden: Array) -> Array:
        if self._has_logits:  # A quantised head is quicker as it is.
            return model.logits(hidden)
        xp, (weight, bias) = self._runtime.engine.xp, model.head()
        logits = xp.astype(hidden, weight.dtype, copy=False) @ weight.T
        return logits if bias is None else logits + bias
