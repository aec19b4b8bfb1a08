"""Rollout sources: the model itself, a 4-bit copy of it, or a user's `Sampler`."""

import logging
import math
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import Protocol, runtime_checkable

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.episodes import Episode, TokenizedPrompt
from rlnn_core.language.model.forward import Replica
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.protocols import Completions, Quantizable, Sampler, Sampling
from rlnn_core.language.sampling.turns import Speech, play, play_by_turns
from rlnn_core.runtime.contract import Module

_log = logging.getLogger("rlnn")


class RolloutSource(Protocol):
    """Turns prompts into episodes. It may work between `submit` and `collect`."""

    steps_per_load: int
    """It is given new weights once in so many batch steps, and after a checkpoint is loaded."""

    def load_weights(self, model: Module, version: int) -> None:
        """Sample as `model` does from now on. It has had `version` updates."""

    def submit(self, prompts: Sequence[TokenizedPrompt], sampling: Sampling) -> None: ...

    def collect(self) -> list[Episode]:
        """An episode for each prompt of the oldest submission, in order."""


@runtime_checkable
class RemoteSource(RolloutSource, Protocol):
    """Every rank makes each of its calls, with all the prompts."""

    def later(
        self, prompts: Sequence[TokenizedPrompt], sampling: Sampling
    ) -> Callable[[], list[Episode]]:
        """The work of sampling from the latest weights, for one thread of rank 0 to do in order."""

    def close(self) -> None: ...


class ModelSource:
    """Samples from the model that trains, in this process, when it is asked to collect."""

    steps_per_load = 1

    def __init__(self, replica: Replica, agent: Agent | None = None) -> None:
        self._replica, self._agent, self._version = replica, agent, 0
        self._sampled_from = replica
        self._submitted: list[tuple[Sequence[TokenizedPrompt], Sampling]] = []

    def load_weights(self, model: Module, version: int) -> None:
        self._version = version

    def submit(self, prompts: Sequence[TokenizedPrompt], sampling: Sampling) -> None:
        self._submitted.append((prompts, sampling))

    def collect(self) -> list[Episode]:
        return self._episodes(*self._submitted.pop(0))

    def _episodes(self, prompts: Sequence[TokenizedPrompt], sampling: Sampling) -> list[Episode]:
        if self._agent is not None:
            speeches = self._agent.open(prompts, sampling)
            differs = self._play(speeches, sampling)
            return [x.episode(self._version, with_log_probs=differs) for x in speeches]
        uniform = np.stack([prompt.uniform for prompt in prompts])
        completions = self._complete([prompt.token_ids for prompt in prompts], sampling, uniform)
        return as_episodes(prompts, completions, sampling, self._version, differs=self._differs)

    @property
    def _differs(self) -> bool:
        """Whether the sampler's log-probs may not be the model's."""
        is_stale = getattr(self._replica.config, "max_staleness", 0) > 0
        return is_stale or self._sampled_from is not self._replica

    def _complete(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        return self._sampled_from.generate(prompts, sampling, uniform)

    def _play(self, speeches: Sequence[Speech], sampling: Sampling) -> bool:
        generator = self._sampled_from.generate
        with generator.packing():
            for start in range(0, len(speeches), generator.batch_size):
                play(generator, speeches[start : start + generator.batch_size], sampling)
        return self._differs


class QuantizedSource(ModelSource):
    """Samples from a 4-bit copy, which is quicker to run and slow to make."""

    steps_per_load = 10

    def load_weights(self, model: Module, version: int) -> None:
        copy, own = lighter(model), self._replica
        self._sampled_from = own if copy is model else Replica(own.runtime, copy, own.config)
        self._version = version


class SamplerSource(ModelSource):
    """Adapts a user's `Sampler`, which is handed the model that trains."""

    _differs = True

    def __init__(self, replica: Replica, agent: Agent | None, sampler: Sampler) -> None:
        super().__init__(replica, agent)
        self._sampler, self._vocabulary = sampler, replica.model.head()[0].shape[0]

    def _play(self, speeches: Sequence[Speech], sampling: Sampling) -> bool:
        return play_by_turns(self._complete, speeches, sampling)

    def _complete(
        self, prompts: Sequence[Tokens], sampling: Sampling, uniform: HostArray
    ) -> Completions:
        given = self._sampler(self._replica.model, prompts, sampling, uniform)
        return _checked(given, len(prompts), self._vocabulary)


def source_for(
    replica: Replica, sampler: Sampler | None, quantize: bool, agent: Agent | None
) -> RolloutSource:
    if quantize and not (quantize := isinstance(replica.model, Quantizable)):
        name = replica.runtime.engine.name
        _log.warning("quantize_for_rollouts does not apply to this model on %s", name)
    if sampler is not None:
        return SamplerSource(replica, agent, sampler)
    return (QuantizedSource if quantize else ModelSource)(replica, agent)


def as_episodes(
    prompts: Sequence[TokenizedPrompt],
    completions: Completions,
    sampling: Sampling,
    version: int,
    *,
    differs: bool = True,
) -> list[Episode]:
    """Of one completion each, all of whose tokens count."""
    token_ids, log_probs = completions
    return [
        Episode(
            prompt,
            tokens,
            sampler_log_probs=log_probs[row] if log_probs and differs else None,
            policy_version=version,
            finish_reason="stop" if tokens[-1] in sampling.stop_ids else "length",
            mean_log_prob=fmean(log_probs[row]) if log_probs else math.nan,
        )
        for row, (prompt, tokens) in enumerate(zip(prompts, token_ids, strict=True))
    ]


def lighter(model: Module) -> Module:
    """`model` in 4 bits if that can be done, and otherwise as it is."""
    try:
        return model.quantized() if isinstance(model, Quantizable) else model
    except (ValueError, RuntimeError) as error:
        _log.warning("this model cannot be quantised, and is used as it is: %s", error)
        return model


def _checked(given: object, count: int, vocabulary: int) -> Completions:
    if not isinstance(given, Completions) or len(given.token_ids) != count:
        raise ModelError(f"sampler must return Completions with {count} rows, got {given!r:.80}")
    token_ids = [[int(token) for token in row] for row in given.token_ids]
    for index, row in enumerate(token_ids):
        if not row or min(row) < 0 or max(row) >= vocabulary:
            raise ModelError(
                f"sampler's row {index} must be token ids below {vocabulary}, got {row!r:.80}"
            )
    if given.log_probs is not None:
        fits = list(map(len, given.log_probs)) == list(map(len, token_ids))
        if not (fits and all(np.isfinite(row).all() for row in given.log_probs)):
            raise ModelError("sampler's log_probs must be one finite number for each token")
    return Completions(token_ids, given.log_probs)
