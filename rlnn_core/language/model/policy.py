"""A language model as an algorithm sees it: it samples, scores, and takes optimiser steps."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.dataflow.worker import Batch
from rlnn_core.errors import ModelError
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.episodes import Episode, TokenizedPrompt
from rlnn_core.language.model import stored_names
from rlnn_core.language.model.forward import Replica, Sequences
from rlnn_core.language.model.packing import Packed, Tokens
from rlnn_core.language.protocols import Completions, Exportable, ExportsAs, Sampling
from rlnn_core.language.sampling.sources import ModelSource, RolloutSource, as_episodes
from rlnn_core.maths.reductions import loss_denominator
from rlnn_core.records import Loss, mean_numbers
from rlnn_core.runtime.contract import Adam, Module
from rlnn_core.runtime.trainable import Trainable, stage
from rlnn_core.storage.state import State, nested, part_of

C = TypeVar("C", bound=LanguageConfig)
Arrays: TypeAlias = dict[str, Array]
Objective: TypeAlias = Callable[[Array, Array, Arrays, Arrays], Loss[Array]]
"""Of a micro-batch's outputs, its mask, its per-token tables and the whole step's numbers.

Its value and metrics are that micro-batch's share, so that they add up to the whole step's.
"""


class LanguageRole(Generic[C]):
    """An actor, a reference or a critic. A graph's interfaces use `sample`, `score` and `train`."""

    def __init__(
        self,
        replica: Replica,
        config: C,
        sampling: Sampling,
        source: RolloutSource,
        agent: Agent | None = None,
    ) -> None:
        self.replica, self.config, self.source = replica, config, source
        self._sampling, self._loaded, self._agent = sampling, (-1, -1), agent
        self._staged = cache(self._stage)
        self._measured = cache(
            lambda x: stage(partial(self._measure, x), replica.trainable, compiled=replica.compiled)
        )

    def sample(
        self, prompts: Sequence[TokenizedPrompt], batch: Batch, *, greedy: bool = False
    ) -> list[Episode]:
        """An episode for each prompt, from the rollout source."""
        context, version = batch.context, batch.context["trainer_state"].global_step
        if self._agent is not None:
            self._agent.begin(context.get("round"))
        elif greedy:
            tokens = self._greedy([x.token_ids for x in prompts], self._sampling.max_new_tokens)
            return as_episodes(prompts, Completions(tokens), self._sampling, version)
        due = context["loads"], context["batch_step"] // self.source.steps_per_load
        if due != self._loaded:
            self.source.load_weights(self.replica.model, version)
            self._loaded = due
        sampling = self._sampling._replace(temperature=0.0) if greedy else self._sampling
        self.source.submit(prompts, sampling)
        return self.source.collect()

    def generate(
        self, prompts: Sequence[TokenizedPrompt], batch: Batch, *, greedy: bool = False
    ) -> Completions:
        """The tokens of `sample`. Log-probs come only from a sampler that may differ."""
        episodes = self.sample(prompts, batch, greedy=greedy)
        log_probs = [list(x.sampler_log_probs) for x in episodes if x.sampler_log_probs is not None]
        return Completions([x.token_ids for x in episodes], log_probs or None)

    def sequences(self, replies: Sequence[Episode]) -> Sequences:
        """The tokens that enter a loss."""
        limit = self.config.max_completion_length
        return Sequences(
            [x.prompt.token_ids for x in replies],
            [x.token_ids[:limit] for x in replies],
            [_counted(x)[:limit] for x in replies],
        )

    def score(self, replies: Sequence[Episode]) -> list[HostArray]:
        """For each episode's tokens, their log-probs, or a critic's values."""
        sequences = self.sequences(replies)
        (table,) = self.replica.score(sequences)
        return [row[: len(x)] for row, x in zip(table, sequences.completions, strict=True)]

    def train(
        self,
        loss_fn: Callable[..., Loss[Array] | Array],
        replies: Sequence[Episode],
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
        numbers["tokens"] = max(1, int(sequences.mask().sum()))
        rate = rate_factor * batch.context["learning_rate"]
        step = partial(self.step, _as_share(loss_fn), sequences, batch.pieces, tables, numbers)
        return mean_numbers([step(rate) for _ in range(self.config.num_iterations)])

    def step(
        self,
        objective: Objective,
        sequences: Sequences,
        pieces: Sequence[Sequence[int]],
        tables: Mapping[str, HostArray],
        numbers: Mapping[str, float],
        learning_rate: float | None,
        beside: Callable[[Packed], Arrays] | None = None,
    ) -> dict[str, float]:
        """One optimiser step on the summed gradients of as many micro-batches as it takes.

        Every rank is given the rows in `pieces` whole. No micro-batch spans two pieces. `beside`
        gives a micro-batch more tables. Without a `learning_rate`, the objective is only measured.
        """
        to_numpy, ranks = self.replica.runtime.engine.to_numpy, self.replica.runtime.ranks
        scalars = {name: np.array(number, np.float32) for name, number in numbers.items()}
        run = (self._measured if learning_rate is None else self._staged)(objective)
        shares = [
            run(packed, cut if beside is None else cut | beside(packed), scalars)
            for rows in pieces
            for _, packed, cut in self.replica.micro_batches(
                sequences, sequences.share(rows, ranks), tables
            )
        ]
        stepped = {}
        if learning_rate is not None:
            norm = self._staged(None)(np.array(learning_rate, np.float32))
            stepped["grad_norm"] = float(to_numpy(norm))
        own = [(name, float(to_numpy(x))) for share in shares for name, x in share.items()]
        totals = defaultdict(float, loss=0.0)
        for name, value in (entry for of_rank in ranks.gather(own) for entry in of_rank):
            totals[name] += value
        return {**totals, **stepped}

    def play(
        self, prompts: Sequence[TokenizedPrompt], max_new_tokens: int, greedy: bool
    ) -> list[Episode]:
        """Episodes outside any graph, from the model itself, with the ranks sharing the work."""
        ranks, source = self.replica.runtime.ranks, ModelSource(self.replica, self._agent)
        sampling = self._sampling._replace(max_new_tokens=max_new_tokens)
        if self._agent is not None:
            self._agent.begin(object())
        if own := prompts[ranks.share([1] * len(prompts))]:
            source.submit(own, sampling._replace(temperature=0.0) if greedy else sampling)
        return [x for part in ranks.each(lambda: source.collect() if own else []) for x in part]

    def complete(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[list[int]]:
        """Greedily, with the ranks sharing the work."""
        ranks = self.replica.runtime.ranks
        own = prompts[ranks.share([1] * len(prompts))]
        parts = ranks.each(lambda: self._greedy(own, max_new_tokens))
        return [token_ids for part in parts for token_ids in part]

    def weights(self) -> dict[str, HostArray]:
        return stored_names.weights(self.replica.trainable)

    def set_weights(self, weights: Mapping[str, HostArray]) -> None:
        stored_names.set_weights(self.replica.trainable, weights)

    def state(self, trains: bool = True) -> State:
        adam = stored_names.moments(self._with_optimizer()) if trains else {}
        return nested({"weights": self.weights(), "adam": adam})

    def restore(self, state: State) -> None:
        self.set_weights(part_of(state, "weights"))
        if adam := part_of(state, "adam"):
            stored_names.set_moments(self._with_optimizer(), adam)

    def module(self) -> Module:
        return self.replica.model

    def export(
        self, folder: Path, dtype: str = "float32", more: Mapping[str, HostArray] | None = None
    ) -> None:
        model = self.replica.model
        if isinstance(model, ExportsAs):
            model.export_as(folder, dtype, more or {})
        elif isinstance(model, Exportable) and dtype == "float32" and not more:
            model.export(folder)
        else:
            needed = (
                "export_as(folder, dtype, more)" if more or dtype != "float32" else "export(folder)"
            )
            raise ModelError(f"your own model has no {needed}; save it with its framework")

    def offload(self) -> None:
        """In one process, models with adapters share their frozen weights, which must stay."""
        if self.config.executor == "ray" or not self.config.lora.rank:
            self.replica.runtime.engine.runtime("cpu").adopt(self.replica.model, "model")

    def onload(self) -> None:
        self.replica.runtime.adopt(self.replica.model, "model")

    def _with_optimizer(self) -> Trainable:
        """It is made on first use, so that a replica that only samples holds no moments."""
        trainable, config = self.replica.trainable, self.config
        if not trainable.trained:
            adam = Adam(
                beta1=config.adam_beta1,
                beta2=config.adam_beta2,
                weight_decay=config.weight_decay,
                max_grad_norm=config.max_grad_norm,
            )
            trainable.start_optimizer(trainable.modules, adam, accumulates=True)
        return trainable

    def _stage(self, objective: Objective | None) -> Callable[..., Array]:
        """The pass that adds one objective's gradient to the sum, or else the step on that sum."""
        staged = partial(stage, trains=True, in_place=True)
        if objective is None:
            return staged(Trainable.apply, self._with_optimizer())
        accumulate = partial(self._accumulate, objective)
        return staged(accumulate, self._with_optimizer(), compiled=self.replica.compiled)

    def _accumulate(
        self, objective: Objective, own: Trainable, packed: Packed, tables: Arrays, numbers: Arrays
    ) -> Arrays:
        outputs = partial(self.replica.outputs, packed=packed)
        loss = own.accumulate(
            lambda modules: objective(outputs(modules), packed.mask, tables, numbers)
        )
        return {"loss": loss.value, **loss.metrics}

    def _measure(
        self, objective: Objective, own: Trainable, packed: Packed, tables: Arrays, numbers: Arrays
    ) -> Arrays:
        loss = objective(self.replica.outputs(own.modules, packed), packed.mask, tables, numbers)
        return {"loss": loss.value, **loss.metrics}

    def _greedy(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[list[int]]:
        distinct = list(dict.fromkeys(map(tuple, prompts)))
        sampling = Sampling(max_new_tokens, self._sampling.stop_ids, 0.0)
        unused = np.zeros((len(distinct), max_new_tokens), np.float32)
        completions = self.replica.generate(distinct, sampling, unused).token_ids
        replies = dict(zip(distinct, completions, strict=True))
        return [replies[tuple(prompt)] for prompt in prompts]


def _counted(reply: Episode) -> Sequence[bool]:
    """A user's interface may give any object with a `prompt` and `token_ids`."""
    mask = reply.loss_mask if isinstance(reply, Episode) else None
    return [True] * len(reply.token_ids) if mask is None else mask


@cache
def _as_share(loss_fn: Callable[..., Loss[Array] | Array]) -> Objective:
    def objective(outputs: Array, mask: Array, tables: Arrays, numbers: Arrays) -> Loss[Array]:
        own = {name: x for name, x in numbers.items() if name != "tokens"}
        result = loss_fn(outputs, mask, **tables, **own)
        value, metrics = result if isinstance(result, Loss) else (result, {})
        share = loss_denominator(mask) / numbers["tokens"]
        return Loss(value * share, {k: x * share for k, x in metrics.items() if k != "count"})

    return objective
