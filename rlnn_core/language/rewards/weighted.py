"""A task's rewards: choosing them, checking the data against them, and adding them up."""

import logging
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.references import find_function
from rlnn_core.errors import ConfigError, DataError, require_extra, suggestion
from rlnn_core.language.data.examples import Example
from rlnn_core.language.rewards import answers
from rlnn_core.language.rewards.choice import suited_to
from rlnn_core.language.rewards.equivalence import same_maths
from rlnn_core.language.rewards.formats import Format
from rlnn_core.language.rewards.functions import OwnReward, RewardFunction, Sample, TrainerState
from rlnn_core.language.rewards.logged import Logged
from rlnn_core.maths.groups import combine_rewards

_Scorer: TypeAlias = Callable[[Sequence[Sample]], list[float]]

_COMPARISONS = {
    "math": same_maths,
    "numeric": answers.same_number,
    "exact_match": answers.same_text,
}
_BUILT_IN = (*_COMPARISONS, "format")
_log = logging.getLogger("rlnn")


class Scored(NamedTuple):
    """NaN is unscored."""

    totals: HostArray
    parts: dict[str, HostArray]

    def parts_by_row(self) -> list[dict[str, float]]:
        rows = zip(*self.parts.values(), strict=True)
        return [dict(zip(self.parts, row, strict=True)) for row in rows]

    def metrics(self) -> dict[str, float | None]:
        scored = self.totals[~np.isnan(self.totals)]
        parts = {
            f"rewards/{name}": mean_scored(x)
            for name, x in self.parts.items()
            if len(self.parts) > 1
        }
        spread = float(scored.std()) if scored.size else None
        unscored = len(self.totals) - len(scored)
        return {
            "reward_mean": mean_scored(scored),
            "reward_std": spread,
            "unscored": unscored,
            **parts,
        }


class Rewards:
    """Making one checks that every example has what each reward needs."""

    def __init__(
        self,
        config: LanguageConfig,
        examples: Sequence[Example],
        given: Sequence[RewardFunction | str] | None = None,
        *,
        of_environment: bool = False,
    ) -> None:
        single = callable(given) or isinstance(given, str)
        chosen: Any = [given] if single else given or config.rewards
        self._scorers: dict[str, _Scorer | OwnReward] = {}
        self.model: Callable[[Sequence[Sample]], list[float]]
        """Set by whoever loads the `reward_model`."""
        self.judge: str | None = None
        """The reward that says whether an answer is right, if any does."""
        is_set = chosen or config.reward_model or of_environment
        self.automatic = None if is_set else suited_to(examples)
        """The reward that the answers called for, if none was set."""
        for each in [self.automatic] if self.automatic else chosen:
            if each == "format":
                self._add(each, _matching(config.format_pattern))
            elif each in tuple(_COMPARISONS):
                name = self._add(each, _comparing(each, examples))
                self.judge = self.judge or name
            else:
                function = each if callable(each) else _find(each)
                name = getattr(function, "__name__", type(function).__name__)
                self._add(name, OwnReward(name, function, examples))
        if config.reward_model:
            self._add("reward_model", lambda samples: self.model(samples))
        if config.format_pattern != LanguageConfig.format_pattern and "format" not in self._scorers:
            _log.warning("format_pattern has no effect, since format is not among the rewards")
        self._weights = config.reward_weights or None
        if self._weights and len(self._weights) != len(self.names):
            raise ConfigError(
                f"reward_weights has {len(self._weights)} numbers for the rewards {self.names}"
            )
        if of_environment:
            self._add("environment", _of_environment)
            self._weights = self._weights and (*self._weights, 1.0)

    @property
    def names(self) -> list[str]:
        return list(self._scorers)

    def __call__(
        self, samples: Sequence[Sample], state: TrainerState, logged: Logged | None = None
    ) -> Scored:
        parts = self._parts(self.names, samples, state, logged or Logged())
        return Scored(
            combine_rewards(np.stack(list(parts.values()), 1), weights=self._weights), parts
        )

    def accuracy(self, samples: Sequence[Sample], state: TrainerState) -> float:
        """The share that the judge finds right, or without one the mean reward."""
        return mean_scored(self.judged(samples, state)) or 0.0

    def judged(self, samples: Sequence[Sample], state: TrainerState) -> HostArray:
        if self.judge is None:
            return self(samples, state).totals
        return self._parts([self.judge], samples, state, Logged())[self.judge]

    def _parts(
        self, names: Sequence[str], samples: Sequence[Sample], state: TrainerState, logged: Logged
    ) -> dict[str, HostArray]:
        """Async rewards start first, and so run beside each other and beside the rest."""
        scorers = {name: self._scorers[name] for name in names}
        own = {name: x for name, x in scorers.items() if isinstance(x, OwnReward)}
        started: dict[str, Future[Any]] = {}
        try:
            for name in sorted(own, key=lambda name: not own[name].is_async):
                started[name] = own[name].start(samples, state, logged)
            scores = {k: x(samples) for k, x in scorers.items() if not isinstance(x, OwnReward)}
            wait(started.values(), return_when=FIRST_EXCEPTION)
            # One that has failed is reported without waiting for the others.
            for name in sorted(own, key=lambda name: not started[name].done()):
                scores[name] = own[name].finish(samples, started[name])
        finally:
            for future in started.values():
                future.cancel()
        return {name: np.array(scores[name], float) for name in names}

    def _add(self, name: str, scorer: _Scorer | OwnReward) -> str:
        while name in self._scorers:
            name = f"{name}_{len(self._scorers)}"
        self._scorers[name] = scorer
        return name


def _of_environment(samples: Sequence[Sample]) -> list[float]:
    rewards = (None if x.outcome is None else x.outcome.reward for x in samples)
    return [np.nan if reward is None else reward for reward in rewards]


def _matching(pattern: str) -> _Scorer:
    is_met = Format(pattern)
    return lambda samples: [float(is_met(each.opening, each.text)) for each in samples]


def _comparing(name: str, examples: Sequence[Example]) -> _Scorer:
    if name == "math":
        require_extra("llm", "math_verify")
    first: dict[str | None, Example] = {}
    for example in examples:
        first.setdefault(example.answer, example)
    for answer, example in first.items():
        if answer is None or not answers.marked(answer):
            raise DataError(f"{example.place}: there is no answer, which the reward {name} needs")
        if name == "numeric" and answers.sole_number(answer) is None:
            raise DataError(
                f"{example.place}: the answer {answers.marked(answer)!r:.60} is not a number "
                "such as 1234.5; mend it, or set rewards=math or rewards=exact_match"
            )
    same = _COMPARISONS[name]

    def is_right(sample: Sample) -> float:
        opening = (
            answers.without_lead_in(sample.opening) if name == "exact_match" else sample.opening
        )
        return float(same(opening + sample.text, sample.example.answer or ""))

    return lambda samples: list(map(is_right, samples))


def mean_scored(scores: HostArray) -> float | None:
    scored = scores[~np.isnan(scores)]
    return float(scored.mean()) if scored.size else None


def _find(reference: object) -> RewardFunction:
    if not isinstance(reference, str) or ":" not in reference:
        hint = suggestion(str(reference), (*_BUILT_IN, "module:function"))
        raise ConfigError(f"rewards cannot hold {reference!r}; {hint}")
    return find_function("rewards", reference)
