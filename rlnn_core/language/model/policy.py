"""A language model as a graph's interfaces see it."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array, HostArray
from rlnn_core.dataflow.worker import Batch
from rlnn_core.errors import ModelError
from rlnn_core.language.episodes import Prompt, Reply
from rlnn_core.language.model.forward import Replica, Sequences
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.model.stored_names import from_stored, to_stored
from rlnn_core.language.model.trainer import Objective, Trainer
from rlnn_core.language.protocols import Completions, Sampler, Sampling
from rlnn_core.language.sampling.sources import Rollouts
from rlnn_core.maths.reductions import loss_denominator
from rlnn_core.records import Loss, mean_numbers
from rlnn_core.storage.state import State, nested, part_of


class LanguageRole:
    """An actor, a reference or a critic. Interfaces use `generate`, `score` and `train`."""

    def __init__(
        self,
        replica: Replica,
        sampling: Sampling,
        sampler: Sampler | None = None,
        quantize: bool = False,
    ) -> None:
        self.replica, self.config, self._sampling = replica, replica.config, sampling
        self.rollouts = Rollouts(replica, sampler, quantize)

    @cached_property
    def trainer(self) -> Trainer:
        """Made on first use, so that a replica that only samples holds no moments."""
        return Trainer(self.replica)

    def generate(
        self, prompts: Sequence[Prompt], batch: Batch, *, greedy: bool = False
    ) -> Completions:
        """Log-probs come only from a sampler that may differ from the model."""
        token_ids = [prompt.token_ids for prompt in prompts]
        if greedy:
            return Completions(self._greedy(token_ids, self._sampling.max_new_tokens))
        uniform = np.stack([prompt.uniform for prompt in prompts])
        return self.rollouts(
            token_ids, self._sampling, uniform, batch.context["batch_step"], batch.context["loads"]
        )

    def sequences(self, replies: Sequence[Reply]) -> Sequences:
        """The tokens that enter a loss."""
        limit = self.config.max_completion_length
        return Sequences(
            [x.prompt.token_ids for x in replies], [x.token_ids[:limit] for x in replies]
        )

    def score(self, replies: Sequence[Reply]) -> list[HostArray]:
        """For each reply's tokens, their log-probs, or a critic's values."""
        sequences = self.sequences(replies)
        (table,) = self.replica.score(sequences)
        return [
            row[: len(tokens)] for row, tokens in zip(table, sequences.completions, strict=True)
        ]

    def train(
        self,
        loss_fn: Callable[..., Any],
        replies: Sequence[Reply],
        batch: Batch,
        *,
        rate_factor: float = 1.0,
        **inputs: Any,
    ) -> dict[str, float]:
        """`num_iterations` steps on `loss_fn(outputs, mask, **inputs)`, a mean over tokens.

        Each input is a number, or for each reply one value or one for each token; `loss_fn` gets it
        as a native array, 0-d or of the mask's shape. It returns a scalar or a `Loss`, and is
        compiled once, so define it at the top of a module.
        """
        sequences = self.sequences(replies)
        numbers = {name: x for name, x in inputs.items() if checks.is_number(x)}
        tables = {name: sequences.table(x) for name, x in inputs.items() if name not in numbers}
        numbers["tokens"] = sum(map(len, sequences.completions))
        rate = rate_factor * batch.context["learning_rate"]
        step = partial(
            self.trainer.step, _as_share(loss_fn), sequences, batch.pieces, tables, numbers
        )
        return mean_numbers([step(rate) for _ in range(self.config.num_iterations)])

    def complete(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[list[int]]:
        """Greedily, with the ranks sharing the work."""
        ranks = self.replica.runtime.ranks
        own = prompts[ranks.share([1] * len(prompts))]
        return [
            ids for part in ranks.each(lambda: self._greedy(own, max_new_tokens)) for ids in part
        ]

    def weights(self) -> dict[str, HostArray]:
        runtime, modules = self.replica.runtime, self.replica.modules
        return to_stored(modules, [runtime.weights(module, trained=True) for module in modules])

    def set_weights(self, weights: Mapping[str, HostArray]) -> None:
        modules = self.replica.modules
        for module, own in zip(modules, from_stored(modules, weights), strict=True):
            self.replica.runtime.set_weights(module, own)

    def state(self, trains: bool) -> State:
        return nested({"weights": self.weights(), "adam": self.trainer.state() if trains else {}})

    def restore(self, state: State) -> None:
        self.set_weights(part_of(state, "weights"))
        if adam := part_of(state, "adam"):
            self.trainer.restore(adam)

    def module(self) -> Any:
        return self.replica.model

    def export(self, folder: Path) -> None:
        if not hasattr(self.replica.model, "export"):
            raise ModelError("your own model has no export(folder); save it with its framework")
        self.replica.model.export(folder)

    def offload(self) -> None:
        """In one process, models with adapters share their frozen weights, which must stay."""
        if self.config.executor == "ray" or not self.config.lora.rank:
            self.replica.runtime.engine.runtime("cpu").adopt(self.replica.model, "model")

    def onload(self) -> None:
        self.replica.runtime.adopt(self.replica.model, "model")

    def _greedy(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[list[int]]:
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        sampling = Sampling(max_new_tokens, self._sampling.stop_ids, 0.0)
        unused = np.zeros((len(distinct), max_new_tokens), np.float32)
        replies = dict(
            zip(distinct, self.replica.generate(distinct, sampling, unused).token_ids, strict=True)
        )
        return [replies[tuple(prompt)] for prompt in prompts]


@cache
def _as_share(loss_fn: Callable[..., Any]) -> Objective:
    def objective(outputs: Array, mask: Array, tables: Any, numbers: Any) -> Loss[Array]:
        own = {name: x for name, x in numbers.items() if name != "tokens"}
        result = loss_fn(outputs, mask, **tables, **own)
        value, metrics = result if isinstance(result, Loss) else (result, {})
        share = loss_denominator(mask) / numbers["tokens"]
        return Loss(
            value * share, {name: x * share for name, x in metrics.items() if name != "count"}
        )

    return objective
