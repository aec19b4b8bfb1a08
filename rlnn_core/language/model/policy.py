"""A language model as an algorithm sees it: it samples, scores, and takes optimiser steps."""

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.dataflow.worker import Batch
from rlnn_core.errors import ModelError
from rlnn_core.interruption import INTERRUPTION
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.episodes import Episode, TokenizedPrompt
from rlnn_core.language.model import stored_names, stored_slots
from rlnn_core.language.model.forward import Replica, Sequences
from rlnn_core.language.model.packing import Packed, Tokens
from rlnn_core.language.protocols import (
    Completions,
    Exportable,
    ExportsAs,
    Sampling,
    StreamsWeights,
)
from rlnn_core.language.sampling.sources import (
    ModelSource,
    RemoteSource,
    RolloutSource,
    as_episodes,
)
from rlnn_core.maths.reductions import loss_denominator
from rlnn_core.records import Loss, mean_numbers
from rlnn_core.runtime.contract import Adam, Module
from rlnn_core.runtime.trainable import Modules, Trainable, stage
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

    @contextmanager
    def takes_all_rows(self, generates: bool) -> Iterator[bool]:
        """Around a call that does not train: whether every rank must be given all of its rows."""
        if generates and isinstance(self.source, RemoteSource):
            yield True
        elif generates:
            with self.replica.gathered():
                yield False
        else:
            yield self.replica.sharded_by is not None

    def sample(
        self, prompts: Sequence[TokenizedPrompt], batch: Batch, *, greedy: bool = False
    ) -> list[Episode]:
        """An episode for each prompt, from the rollout source."""
        version = batch.context["trainer_state"].global_step
        if self._agent is not None:
            self._agent.begin(batch.context.get("round"))
        elif greedy and not isinstance(self.source, RemoteSource):
            tokens = self._greedy([x.token_ids for x in prompts], self._sampling.max_new_tokens)
            return as_episodes(prompts, Completions(tokens), self._sampling, version)
        self._refresh(batch.context)
        sampling = self._sampling._replace(temperature=0.0) if greedy else self._sampling
        self.source.submit(prompts, sampling)
        return self.source.collect()

    def sample_later(
        self, prompts: Sequence[TokenizedPrompt], context: Mapping[str, Any]
    ) -> Callable[[], list[Episode]] | None:
        """`sample` as work for another thread, unless it needs the model that trains."""
        if not isinstance(self.source, RemoteSource):
            return None
        self._refresh(context)
        work = self.source.later(prompts, self._sampling)

        def begun() -> list[Episode]:
            if self._agent is not None:
                self._agent.begin(context["round"])
            return work()

        return begun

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
        by_token: bool = False,
    ) -> dict[str, float]:
        """One optimiser step on the summed gradients of as many micro-batches as it takes.

        Every rank is given the rows in `pieces` whole. No micro-batch spans two pieces. `beside`
        gives a micro-batch more tables. Without a `learning_rate`, the objective is only measured.
        `by_token` promises that no token's slope depends on another's log-prob, which saves time.
        """
        replica, to_numpy = self.replica, self.replica.runtime.engine.to_numpy
        ranks = replica.sharing(replica.runtime.ranks)
        scalars = {name: np.array(number, np.float32) for name, number in numbers.items()}
        run = (
            self._measured(objective)
            if learning_rate is None
            else self._staged(objective, by_token)
        )

        def own_shares() -> list[tuple[str, float]]:
            shares = [
                (part, run(packed, cut | beside(packed) if beside else cut, scalars, _weight(part)))
                for rows in pieces
                for part, packed, cut in replica.micro_batches(sequences, rows, tables, ranks)
            ]
            return [(k, float(to_numpy(x))) for part, own in shares if part for k, x in own.items()]

        totals = defaultdict(float, loss=0.0)
        for name, value in (entry for of_rank in ranks.each(own_shares) for entry in of_rank):
            totals[name] += value
        if learning_rate is not None:
            INTERRUPTION.is_too_late = True
            norm = self._staged(None)(np.array(learning_rate, np.float32))
            totals["grad_norm"] = float(to_numpy(norm))
        return dict(totals)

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
        with self.replica.gathered():
            parts = ranks.each_unless_stopped(lambda: source.collect() if own else [])
        return [x for part in parts for x in part]

    def complete(self, prompts: Sequence[Tokens], max_new_tokens: int) -> list[list[int]]:
        """Greedily, with the ranks sharing the work."""
        ranks = self.replica.runtime.ranks
        own = prompts[ranks.share([1] * len(prompts))]
        with self.replica.gathered():
            parts = ranks.each(lambda: self._greedy(own, max_new_tokens))
        return [token_ids for part in parts for token_ids in part]

    def weights(self) -> dict[str, HostArray]:
        return stored_names.weights(self.replica.trainable)

    def set_weights(self, weights: Mapping[str, HostArray]) -> None:
        stored_names.set_weights(self.replica.trainable, weights)

    def state(self, trains: bool = True) -> State:
        adam = stored_names.moments(self._with_optimizer()) if trains else {}
        return nested({"weights": self.weights(), "adam": adam})

    def deferred_state(self, trains: bool = True) -> State:
        trainable = self._with_optimizer() if trains else self.replica.trainable
        return stored_slots.deferred_state(trainable, trains) or self.state(trains)

    def restore(self, state: State) -> None:
        adam = part_of(state, "adam")
        trainable = self._with_optimizer() if adam else self.replica.trainable
        if not stored_slots.restore(trainable, state):
            self.set_weights(part_of(state, "weights"))
            if adam:
                stored_names.set_moments(trainable, adam)

    def module(self) -> Module:
        return self.replica.model

    def export(
        self, folder: Path, dtype: str = "float32", more: Mapping[str, HostArray] | None = None
    ) -> None:
        """Every rank calls it, and rank 0 writes."""
        model, is_first = self.replica.model, self.replica.runtime.ranks.rank == 0
        if isinstance(model, ExportsAs):
            write = partial(model.export_as, folder, dtype, more or {})
        elif isinstance(model, Exportable) and dtype == "float32" and not more:
            write = partial(model.export, folder)
        else:
            needed = (
                "export_as(folder, dtype, more)" if more or dtype != "float32" else "export(folder)"
            )
            raise ModelError(f"your own model has no {needed}; save it with its framework")
        if not isinstance(model, StreamsWeights):
            with self.replica.gathered():
                if is_first:
                    write()
        elif is_first:
            write()
        elif self.replica.sharded_by is not None:
            deque(model.exported(dtype), 0)

    def offload(self) -> None:
        """In one process, models with adapters share their frozen weights, which must stay."""
        if self.config.shard:
            raise ModelError("a sharded model cannot be offloaded; drop the OffloadHook, or shard")
        if self.config.executor == "ray" or not self.config.lora.rank:
            self.replica.runtime.engine.runtime("cpu").adopt(self.replica.model, "model")

    def onload(self) -> None:
        self.replica.runtime.adopt(self.replica.model, "model")

    def _refresh(self, context: Mapping[str, Any]) -> None:
        due = context["loads"], context["batch_step"] // self.source.steps_per_load
        if due != self._loaded:
            self.source.load_weights(self.replica.model, context["trainer_state"].global_step)
            self._loaded = due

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

    def _stage(self, objective: Objective | None, by_token: bool = False) -> Callable[..., Array]:
        """The pass that adds one objective's gradient to the sum, or else the step on that sum."""
        staged = partial(stage, trains=True, in_place=True)
        if objective is None:
            return staged(Trainable.apply, self._with_optimizer())
        accumulate = partial(self._accumulate, objective, by_token)
        return staged(accumulate, self._with_optimizer(), compiled=self.replica.compiled)

    def _accumulate(
        self,
        objective: Objective,
        by_token: bool,
        own: Trainable,
        packed: Packed,
        tables: Arrays,
        numbers: Arrays,
        weight: Array,
    ) -> Arrays:
        def of(outputs: Array) -> Loss[Array]:
            return objective(outputs, packed.mask, tables, numbers)

        def weighted(modules: Modules) -> Loss[Array]:
            replica = self.replica
            loss = (
                replica.loss(modules, packed, of)
                if by_token
                else of(replica.outputs(modules, packed))
            )
            return Loss(loss.value * weight, loss.metrics)

        loss = own.accumulate(weighted)
        return {"loss": loss.value, **loss.metrics}

    def _measure(
        self,
        objective: Objective,
        own: Trainable,
        packed: Packed,
        tables: Arrays,
        numbers: Arrays,
        _: Array,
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


def _weight(part: Sequence[int]) -> HostArray:
    """A pass that only keeps a rank in step adds nothing to the gradient."""
    return np.array(bool(part), np.float32)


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
