"""One copy of a language model, and the passes over completions that it makes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import pairwise
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.batching import padded, shared_length
from rlnn_core.config.language import LanguageConfig
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ArgumentTypeError
from rlnn_core.interruption import INTERRUPTION
from rlnn_core.language.model import packing
from rlnn_core.language.model.logit_transform import LogitTransform
from rlnn_core.language.model.packing import Packed, Shapes, Tokens
from rlnn_core.language.model.stored_names import MODEL, VALUE_HEAD
from rlnn_core.language.protocols import HasFrozenHead, LanguageModel, has_static_cache
from rlnn_core.language.sampling.generation import Generator
from rlnn_core.maths.linear_losses import linear_loss
from rlnn_core.maths.linear_scores import linear_log_probs
from rlnn_core.nn.mlp import MLP
from rlnn_core.ranks import ALONE, Ranks
from rlnn_core.records import Loss
from rlnn_core.runtime.contract import Module, Runtime
from rlnn_core.runtime.large import Sharded
from rlnn_core.runtime.trainable import Modules, Trainable, stage

Output: TypeAlias = Literal["log_probs", "values", "scores", "logits"]
_MOST_PADDING_ON_A_CPU = 128


class Sequences(NamedTuple):
    """Rows of a prompt and its completion. A table of per-token values is [rows, `width`]."""

    prompts: Sequence[Tokens]
    completions: Sequence[Tokens]
    loss_masks: Sequence[Sequence[bool]] | None = None
    """Which tokens of each completion count. By default, all."""
    together: int = 1
    """Each run of so many rows has one prompt, and stays in one micro-batch."""

    @property
    def width(self) -> int:
        return max(map(len, self.completions), default=1)

    def mask(self) -> HostArray:
        counted = self.loss_masks or [[True] * len(tokens) for tokens in self.completions]
        return padded(counted, (len(counted), self.width), bool)

    def without(self, dropped: Sequence[bool]) -> "Sequences":
        """No token of those rows counts."""
        return self._replace(loss_masks=(self.mask() & ~np.array(dropped)[:, None]).tolist())

    def table(self, rows: Sequence[Array]) -> HostArray:
        """From each row's values for its tokens, or one value for them all."""
        pairs = zip(rows, map(len, self.completions), strict=True)
        spread = [
            np.full(length, row) if np.ndim(row) == 0 else row[:length] for row, length in pairs
        ]
        return padded(spread, (len(rows), self.width), np.float32)

    def on_last_tokens(self, rewards: Sequence[float]) -> HostArray:
        """A table with each row's reward on its last token that counts."""
        table, last = np.zeros((len(rewards), self.width)), self.mask()[:, ::-1].argmax(axis=1)
        table[np.arange(len(rewards)), self.width - 1 - last] = rewards
        return table

    def with_exact_ties(self, table: HostArray) -> HostArray:
        """For values that depend only on the tokens before: equal wherever those are equal.

        Rounding differs between micro-batches, and must not decide a tie.
        """
        rows = list(zip(map(tuple, self.prompts), map(tuple, self.completions), strict=True))
        table = table.copy()
        for before, row in pairwise(sorted(range(len(rows)), key=rows.__getitem__)):
            if rows[before][0] == rows[row][0]:
                common = shared_length(rows[before][1], rows[row][1])
                shared = min(common + 1, len(rows[before][1]), len(rows[row][1]))
                counts = table[before, :shared] != 0  # A token that does not count holds 0.
                table[row, :shared][counts] = table[before, :shared][counts]
        return table

    def by_length(self) -> list[int]:
        """Every row, in an order that leaves micro-batches little padding."""
        firsts = range(0, len(self.prompts), self.together)
        ordered = sorted(firsts, key=lambda row: -len(self.completions[row]))
        return [first + offset for first in ordered for offset in range(self.together)]

    def share(self, rows: Sequence[int], ranks: Ranks) -> Sequence[int]:
        """One rank's part of `rows`, by tokens."""
        sizes = np.reshape([len(self.completions[row]) for row in rows], (-1, self.together))
        own = ranks.share(sizes.sum(axis=1).tolist())
        return rows[own.start * self.together : own.stop * self.together]


class Replica:
    """What it `gives` for each token is its log-probability, or else, from the state before it,
    a critic's value, a reward model's score, or the logits at the sampling temperature."""

    def __init__(
        self,
        runtime: Runtime,
        model: Module,
        config: LanguageConfig,
        *,
        gives: Output = "log_probs",
        longest_row: float = math.inf,
    ) -> None:
        if not isinstance(model, LanguageModel):
            raise ArgumentTypeError(
                f"model must have prefill, extend, select and head, got {type(model).__name__}"
            )
        self.runtime, self.config, self._gives = runtime, config, gives
        self.model = runtime.adopt(model, "model")
        self.sharded_by = runtime if isinstance(runtime, Sharded) else None
        """While this is set, all ranks must make each pass together."""
        modules = {MODEL: self.model}
        if gives == "values":
            head = MLP((model.head()[0].shape[1], 1), output_gain=0.0)
            modules[VALUE_HEAD] = runtime.module(head, head.init(np.random.default_rng(0)))
        elif gives == "scores":
            start = {"weight": np.zeros((1, model.head()[0].shape[1]), np.float32)}
            modules[VALUE_HEAD] = runtime.module(_score, start)
        self.trainable = Trainable(runtime, modules)
        self._frozen_head = isinstance(model, HasFrozenHead) and model.frozen_head
        self._transform = LogitTransform.of(model)
        self.compiled = runtime.compiles and config.use_compile
        # A model with a static cache compiles its own layers, whatever `use_compile` says.
        bucketed = self.compiled or has_static_cache(model)
        longest = min(config.max_new_tokens, config.max_completion_length)
        # A completion of one token needs no second pass, which other ranks would wait for.
        narrowest = 2 if self.sharded_by else 1
        self._shapes = Shapes(bucketed, config.max_prompt_length, longest, longest_row, narrowest)
        if runtime.device.startswith("cpu") and not bucketed:
            self._shapes = self._shapes._replace(most_padding=_MOST_PADDING_ON_A_CPU)
        self.generate = Generator(
            runtime, self.model, config.sample_batch_size, config.max_prompt_length
        )
        self._staged: Callable[[bool], Callable[..., list[Array]]] = cache(
            lambda entropy: stage(
                partial(self._scores, entropy), self.trainable, compiled=self.compiled
            )
        )
        self._next_logits = stage(self._after_prompts, self.trainable, compiled=self.compiled)

    @contextmanager
    def gathered(self) -> Iterator[None]:
        """Meanwhile each rank has the whole model, and makes passes of its own."""
        if (sharded := self.sharded_by) is None:
            yield
            return
        with sharded.gathered(self.model):
            self.sharded_by = None
            try:
                yield
            finally:
                self.sharded_by = sharded

    def sharing(self, ranks: Ranks) -> Ranks:
        """Those that share out rows, which for a sharded model are not the caller's choice."""
        return ranks if self.sharded_by is None else self.sharded_by.row_ranks

    def outputs(self, modules: Modules, packed: Packed, **options: Any) -> Array:
        """Log-probs are under the settings of sampling, so that a ratio starts at 1."""
        return self._through(partial(self._outputs, modules, packed, options))

    def loss(
        self, modules: Modules, packed: Packed, objective: Callable[[Array], Loss[Array]]
    ) -> Loss[Array]:
        """`objective(outputs)`, for one that is a sum over tokens' log-probs, in less time."""
        score = partial(linear_loss, objective, by_token=True)
        loss: Loss[Array] = self._through(partial(self._outputs, modules, packed, {}, score))
        return loss

    def _through(self, run: Callable[[], Array]) -> Array:
        return run() if self.sharded_by is None else self.sharded_by.through(self.model, run)

    def _outputs(
        self,
        modules: Modules,
        packed: Packed,
        options: dict[str, Any],
        score: Callable[..., Any] = linear_log_probs,
    ) -> Array:
        config, xp, model = self.config, self.runtime.engine.xp, modules[MODEL]
        packed = self.runtime.split(packed)
        hidden = packing.completion_hidden(self.runtime.engine, model, packed)
        if VALUE_HEAD in modules:
            return modules[VALUE_HEAD](xp.astype(hidden, xp.float32))[..., 0]
        if self._gives == "logits":
            return self._logits(model, hidden) / config.temperature
        weight, bias = model.head()
        options = {"top_k": config.top_k or None, "top_p": config.top_p, **options}
        options |= self._transform.options(config.temperature)
        return score(
            hidden,
            weight,
            packed.token_ids,
            packed.mask,
            bias=bias,
            frozen_head=self._frozen_head,
            **options,
        )

    def score(
        self,
        sequences: Sequences,
        *,
        entropy: bool = False,
        ranks: Ranks = ALONE,
        rows: Sequence[int] | None = None,
    ) -> list[HostArray]:
        """Tables of outputs, and of entropies if asked, with no gradient. `ranks` share it out.

        `rows` is the order to take them in. In a step's own, they round as they do in that step.
        """
        count, width, ranks = len(sequences.prompts), sequences.width, self.sharing(ranks)

        def own_tables() -> HostArray:
            tables = np.zeros((1 + entropy, count, width), np.float32)
            for part, packed, _ in self.micro_batches(sequences, rows or range(count), {}, ranks):
                for table, output in zip(tables, self._staged(entropy)(packed), strict=True):
                    values = self.runtime.engine.to_numpy(output)[: len(part), :width]
                    table[part, : values.shape[1]] = values
            return tables

        return list(np.where(sequences.mask(), np.sum(ranks.each(own_tables), axis=0), 0))

    def next_logits(self, prompts: Sequence[Tokens]) -> HostArray:
        """After each prompt, before any temperature. Every rank gets them all."""
        packed = packing.pack(prompts, [[0]] * len(prompts), self._shapes)
        return np.array(self.runtime.engine.to_numpy(self._next_logits(packed))[: len(prompts)])

    def run(self, packed: Packed) -> Array:
        """One micro-batch's outputs, with no gradient, left on the device."""
        return self._staged(False)(packed)[0]

    def micro_batches(
        self,
        sequences: Sequences,
        rows: Sequence[int],
        tables: Mapping[str, HostArray],
        ranks: Ranks = ALONE,
    ) -> Iterator[tuple[list[int], Packed, dict[str, HostArray]]]:
        """Of this rank's share: each part's rows, their tokens, and their slice of each table.

        Of a sharded model every rank gets as many. Those that only keep it in step have no rows,
        and borrow the tokens of another.
        """
        (prompts, completions, _, together), mask = sequences, sequences.mask()
        sizes, own = (self.config.micro_batch_tokens, self._shapes, together), sequences.share
        parts = list(packing.micro_batches(prompts, completions, own(rows, ranks), *sizes))
        if self.sharded_by is not None:
            parts += [[]] * (max(ranks.gather(len(parts))) - len(parts))
        for part in parts:
            if self.sharded_by is not None:
                self.runtime.ranks.each(INTERRUPTION.check)
            elif ranks.size > 1:
                INTERRUPTION.check()
            read = part or list(rows[:together])
            packed = packing.pack(
                [prompts[r] for r in read], [completions[r] for r in read], self._shapes
            )
            shape = packed.mask.shape
            cut = {
                k: padded(list(x[read, : shape[1]]), shape, np.float32) for k, x in tables.items()
            }
            yield part, packed._replace(mask=padded(list(mask[read, : shape[1]]), shape, bool)), cut

    def _logits(self, model: LanguageModel, hidden: Array) -> Array:
        xp, (weight, bias) = self.runtime.engine.xp, model.head()
        logits = xp.astype(xp.astype(hidden, weight.dtype) @ weight.T, xp.float32)
        return self._transform.apply(xp, logits if bias is None else logits + bias)

    def _after_prompts(self, trainable: Trainable, packed: Packed) -> Array:
        model, engine = trainable.modules[MODEL], self.runtime.engine
        return self._through(
            lambda: self._logits(model, packing.prompt_states(engine, model, packed, 0)[0])
        )

    def _scores(self, entropy: bool, trainable: Trainable, packed: Packed) -> list[Array]:
        modules = trainable.modules
        if not entropy:
            return [self.outputs(modules, packed)]
        if self.config.top_k == 0 and self.config.top_p == 1:
            return list(self.outputs(modules, packed, entropy=True))
        # Over the whole vocabulary: truncated, every confident token would tie at 0.
        whole = self.outputs(modules, packed, entropy=True, top_k=None, top_p=1.0)
        return [self.outputs(modules, packed), whole.entropy]


def _score(engine: BaseEngine, weights: Mapping[str, Array], hidden: Array) -> Array:
    """With no bias, as in transformers' sequence classifiers."""
    return hidden @ weights["weight"].T
