"""Sampling completions token by token, over a KV cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Protocol, TypeAlias, TypeVar

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import DivergedError
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.model.packing import Packed, Shapes, Tokens, pack, prompt_states
from rlnn_core.language.protocols import (
    Completions,
    HasLogits,
    LanguageModel,
    Retracts,
    Sampling,
    has_static_cache,
)
from rlnn_core.maths.distributions import Categorical
from rlnn_core.maths.token_scores import sample_tokens
from rlnn_core.runtime.contract import Module, Runtime

C = TypeVar("C")
Drawn: TypeAlias = tuple[Array, Array]
"""Each row's next token, and its log-probability."""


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
) -> tuple[list[list[int]], list[list[float]]]:
    """Each prompt's tokens and their log-probs, up to a stop token or the row's limit."""
    token_ids: list[list[int]] = [[] for _ in prompts]
    log_probs: list[list[float]] = [[] for _ in prompts]
    most = np.array(limits or [sampling.max_new_tokens] * len(prompts))
    drawn, state = decoder.start(prompts, sampling, uniform[:, 0])
    live = np.arange(drawn[0].shape[0]) < len(prompts)
    rows = np.where(live, np.arange(len(live)), 0)
    for position in range(1, sampling.max_new_tokens + 1):
        tokens, scores = on_host(engine, drawn, live)
        for row, token, score in zip(rows[live], tokens[live], scores[live], strict=True):
            token_ids[row].append(int(token))
            log_probs[row].append(float(score))
        live = live & ~np.isin(tokens, sampling.stop_ids) & (position < most[rows])
        if not live.any():
            break
        if shrunk := decoder.shrink(state, live):
            state, kept = shrunk
            rows, tokens, live = rows[kept], tokens[kept], np.arange(len(kept)) < live.sum()
        following = tokens.astype(np.int32)[:, None]
        drawn, state = decoder.advance(following, state, sampling, uniform[rows, position])
    return token_ids, log_probs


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

    Finished rows leave the batch. A model that sets `static_cache` is compiled, and its rows then
    leave by halves.
    """

    def __init__(
        self, runtime: Runtime, model: Module, batch_size: int, longest_prompt: int
    ) -> None:
        self._runtime, self._model, self.engine = runtime, model, runtime.engine
        self.batch_size = batch_size
        compiled = runtime.compiles and has_static_cache(model)
        self._shapes = Shapes(compiled, longest_prompt, 1)
        self._has_logits = isinstance(model, HasLogits)
        self._transform = LogitTransform.of(model)

        def staged(fn: Callable[..., Array], *settings: Sampling) -> Callable[..., Array]:
            return runtime.stage(partial(fn, *settings), model, compiled=compiled)

        self._staged = cache(staged)

    def __call__(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        token_ids, log_probs = [], []
        for start in range(0, len(prompts), self.batch_size):
            part, engine = slice(start, start + self.batch_size), self._runtime.engine
            tokens, scores = sample_completions(
                engine, self, prompts[part], sampling, uniform[part]
            )
            token_ids += tokens
            log_probs += scores
        return Completions(token_ids, log_probs)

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
        kept = self._shapes.with_padding_rows(np.flatnonzero(live).tolist())
        return (self._staged(self._select)(state, kept), kept) if len(kept) < len(live) else None

    def _prefill(
        self, sampling: Sampling, model: LanguageModel, packed: Packed, uniform: Array
    ) -> tuple[Drawn, object]:
        packed, room = self._runtime.split(packed), sampling.max_new_tokens - 1
        hidden, state = prompt_states(self._runtime.engine, model, packed, room)
        return draw(self._logits(model, hidden), sampling, uniform), state

    def _extend(
        self, sampling: Sampling, model: LanguageModel, ids: Array, state: object, uniform: Array
    ) -> tuple[Drawn, object]:
        hidden, state = model.extend(self._runtime.split(ids), state)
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
        hidden, state = model.extend(self._runtime.split(ids), model.retract(state, idle))
        rows = self.engine.as_index(self.engine.arange(ids.shape[0], ids))
        logits = self._logits(model, hidden[rows, self.engine.as_index(lengths) - 1])
        return draw(logits, sampling, uniform), model.retract(state, ids.shape[1] - lengths)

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
