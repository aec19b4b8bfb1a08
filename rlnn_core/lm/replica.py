"""One copy of a language model, and the passes over completions that it makes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ArgumentTypeError
from rlnn_core.lm import packing
from rlnn_core.lm.generation import Generator
from rlnn_core.lm.packing import Packed, Shapes, Tokens
from rlnn_core.lm.protocols import LanguageModel
from rlnn_core.maths.linear_scores import linear_log_probs
from rlnn_core.runtime import Module, Runtime


class Sequences(NamedTuple):
    """Rows of a prompt and its completion. A table of per-token values is [rows, `width`]."""

    prompts: Sequence[Tokens]
    completions: Sequence[Tokens]

    @property
    def width(self) -> int:
        return max(map(len, self.completions), default=1)

    def mask(self) -> HostArray:
        return np.arange(self.width) < np.array(list(map(len, self.completions)), int)[:, None]


class Replica:
    def __init__(self, runtime: Runtime, model: Module, config: LanguageConfig) -> None:
        if not isinstance(model, LanguageModel):
            raise ArgumentTypeError(
                f"model must have prefill, extend, select and head, got {type(model).__name__}"
            )
        self.runtime, self.config = runtime, config
        self.model = runtime.adopt(model, "model")
        self.compiled = runtime.compiles and config.use_compile
        # A model with a static cache compiles its own layers, whatever `use_compile` says.
        bucketed = self.compiled or getattr(model, "static_cache", False)
        longest = min(config.max_new_tokens, config.max_completion_length)
        self._shapes = Shapes(bucketed, config.max_prompt_length, longest)
        self.generate = Generator(
            runtime, self.model, config.sample_batch_size, config.max_prompt_length
        )
        self._staged: Callable[..., Any] = cache(
            lambda fn, *settings: runtime.stage(
                partial(fn, *settings), self.model, compiled=self.compiled
            )
        )

    def log_probs(self, model: Module, packed: Packed, **options: Any) -> Any:
        """Under the settings that completions are sampled at, so that a ratio starts at 1."""
        config, (weight, bias) = self.config, model.head()
        options = {"top_k": config.top_k or None, "top_p": config.top_p, **options}
        return linear_log_probs(
            packing.completion_hidden(self.runtime.engine, model, packed),
            weight,
            packed.token_ids,
            packed.mask,
            bias=bias,
            frozen_head=getattr(model, "frozen_head", False),
            temperature=config.temperature,
            **options,
        )

    def score(self, sequences: Sequences, *, entropy: bool = False) -> list[HostArray]:
        """Tables of log-probabilities, and of entropies if asked, with no gradient."""
        return self.tables(self._staged(self._scores, entropy), sequences, 1 + entropy)

    def tables(
        self, fn: Callable[[Packed], Sequence[Array]], sequences: Sequences, count: int
    ) -> list[HostArray]:
        rows, width = len(sequences.prompts), sequences.width
        tables = [np.zeros((rows, width), np.float32) for _ in range(count)]
        for part, packed, _ in self.micro_batches(sequences, range(rows), {}):
            for table, output in zip(tables, fn(packed), strict=True):
                values = self.runtime.engine.to_numpy(output)[: len(part), :width]
                table[part, : values.shape[1]] = values
        return tables

    def micro_batches(
        self, sequences: Sequences, rows: Sequence[int], tables: Mapping[str, HostArray]
    ) -> Iterator[tuple[list[int], Packed, dict[str, HostArray]]]:
        """Each part's rows, their tokens, and their slice of each table, padded alike."""
        prompts, completions = sequences
        budget = self.config.micro_batch_tokens
        for part in packing.micro_batches(prompts, completions, rows, budget, self._shapes):
            packed = packing.pack(
                [prompts[r] for r in part], [completions[r] for r in part], self._shapes
            )
            shape = packed.mask.shape
            cut = {
                k: packing.padded(list(x[part, : shape[1]]), shape, np.float32)
                for k, x in tables.items()
            }
            yield part, packed, cut

    def _scores(self, entropy: bool, model: Module, packed: Packed) -> list[Array]:
        if not entropy:
            return [self.log_probs(model, packed)]
        if self.config.top_k == 0 and self.config.top_p == 1:
            return list(self.log_probs(model, packed, entropy=True))
        # Over the whole vocabulary: truncated, every confident token would tie at 0.
        whole = self.log_probs(model, packed, entropy=True, top_k=None, top_p=1.0)
        return [self.log_probs(model, packed), whole.entropy]
