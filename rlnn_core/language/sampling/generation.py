"""Batched sampling over a KV cache."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.errors import DivergedError
from rlnn_core.language.model.packing import Packed, Shapes, Tokens, pack, padded, prompt_states
from rlnn_core.language.protocols import Completions, Sampling
from rlnn_core.maths.distributions import Categorical
from rlnn_core.maths.token_scores import sample_tokens
from rlnn_core.runtime.contract import Module, Runtime


class Generator:
    """Each prompt is run once for its group, and finished rows leave the batch.

    A model that sets `static_cache` is compiled. Its rows then leave by halves.
    """

    def __init__(
        self, runtime: Runtime, model: Module, batch_size: int, longest_prompt: int
    ) -> None:
        self._runtime, self._batch_size = runtime, batch_size
        compiled = runtime.compiles and getattr(model, "static_cache", False)
        self._shapes = Shapes(compiled, longest_prompt, 1)

        def staged(fn: Callable[..., Any], *settings: Any) -> Callable[..., Any]:
            return runtime.stage(partial(fn, *settings), model, compiled=compiled)

        self._staged = cache(staged)

    def __call__(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        token_ids: list[list[int]] = [[] for _ in prompts]
        log_probs: list[list[float]] = [[] for _ in prompts]
        for start in range(0, len(prompts), self._batch_size):
            part = slice(start, start + self._batch_size)
            self._fill(prompts[part], sampling, uniform[part], token_ids[part], log_probs[part])
        return Completions(token_ids, log_probs)

    def _fill(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        uniform: HostArray,
        token_ids: list[list[int]],
        log_probs: list[list[float]],
    ) -> None:
        to_numpy = self._runtime.engine.to_numpy
        packed = pack(prompts, [[0]] * len(prompts), self._shapes)
        rows = self._padded(np.arange(len(prompts)))
        live = np.arange(len(rows)) < len(prompts)
        drawn, state = self._staged(self._start, sampling)(packed, uniform[rows, 0])
        for position in range(1, sampling.max_new_tokens + 1):
            tokens, scores = map(to_numpy, drawn)
            if (tokens[live] < 0).any():
                raise DivergedError("the model's logits are not finite; lower learning_rate")
            for row, token, score in zip(rows[live], tokens[live], scores[live], strict=True):
                token_ids[row].append(int(token))
                log_probs[row].append(float(score))
            live = live & ~np.isin(tokens, sampling.stop_ids)
            if position == sampling.max_new_tokens or not live.any():
                return
            if len(kept := self._padded(np.flatnonzero(live))) < len(rows):
                rows, tokens, live = rows[kept], tokens[kept], np.arange(len(kept)) < live.sum()
                state = self._staged(self._select)(state, kept)
            following = tokens.astype(np.int32)[:, None]
            drawn, state = self._staged(self._advance, sampling)(
                following, state, uniform[rows, position]
            )

    def _padded(self, rows: HostArray) -> HostArray:
        return padded([rows.tolist()], (1, self._shapes.rows(len(rows))), np.int32)[0]  # type: ignore[no-any-return]

    def _start(self, sampling: Sampling, model: Module, packed: Packed, uniform: Array) -> Any:
        packed = self._runtime.split(packed)
        hidden, state = prompt_states(
            self._runtime.engine, model, packed, sampling.max_new_tokens - 1
        )
        return self._draw(sampling, model, hidden, uniform), state

    def _advance(
        self, sampling: Sampling, model: Module, token_ids: Array, state: Any, uniform: Array
    ) -> Any:
        hidden, state = model.extend(self._runtime.split(token_ids), state)
        return self._draw(sampling, model, hidden[:, 0], uniform), state

    def _select(self, model: Module, state: Any, rows: Array) -> Any:
        return model.select(state, self._runtime.engine.as_index(rows))

    def _draw(
        self, sampling: Sampling, model: Module, hidden: Array, uniform: Array
    ) -> tuple[Array, Array]:
        logits = self._logits(model, hidden)
        if sampling.temperature == 0:
            return Categorical(logits).mode(), uniform * 0
        _, _, temperature, top_k, top_p = sampling
        return sample_tokens(logits, uniform, temperature=temperature, top_k=top_k, top_p=top_p)

    def _logits(self, model: Module, hidden: Array) -> Array:
        if hasattr(model, "logits"):  # A quantised head is quicker as it is.
            return model.logits(hidden)
        xp, (weight, bias) = self._runtime.engine.xp, model.head()
        logits = xp.astype(hidden, weight.dtype, copy=False) @ weight.T
        return logits if bias is None else logits + bias
