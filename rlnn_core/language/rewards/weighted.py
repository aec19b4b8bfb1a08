"""A task's rewards: choosing them, checking the data against them, and adding them up."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.references import find_function
from rlnn_core.errors import ConfigError, DataError, suggestion
from rlnn_core.language.data.examples import Example
from rlnn_core.language.rewards import answers
from rlnn_core.language.rewards.functions import OwnReward, RewardFunction, Sample, TrainerState
from rlnn_core.maths.groups import combine_rewards

_Scorer: TypeAlias = Callable[[Sequence[Sample], TrainerState], list[float]]

_COMPARISONS = {"numeric": answers.same_number, "exact_match": answers.same_text}
_BUILT_IN = (*_COMPARISONS, "format")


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
            f"rewards/{name}": _mean(x) for name, x in self.parts.items() if len(self.parts) > 1
        }
        spread = float(scored.std()) if scored.size else None
        unscored = len(self.totals) - len(scored)
        return {"reward_mean": _mean(scored), "reward_std": spread, "unscored": unscored, **parts}


class Rewards:
    """Making one checks that every example has what each reward needs."""

    def __init__(
        self,
        config: LanguageConfig,
        examples: Sequence[Example],
        given: Sequence[RewardFunction | str] | None = None,
    ) -> None:
        single = callable(given) or isinstance(given, str)
        chosen: Any = [given] if single else given or config.rewards
        self._scorers: dict[str, _Scorer] = {}
        self.model: Callable[[Sequence[Sample]], list[float]]
        """Set by whoever loads the `reward_model`."""
        self.judge: str | None = None
        """The reward that says whether an answer is right, if any does."""
        for each in chosen or ([] if config.reward_model else [_suited_to(examples)]):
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
            self._add("reward_model", lambda samples, _: self.model(samples))
        self._weights = config.reward_weights or None
        if self._weights and len(self._weights) != len(self.names):
            raise ConfigError(
                f"reward_weights has {len(self._weights)} numbers for the rewards {self.names}"
            )

    @property
    def names(self) -> list[str]:
        return list(self._scorers)

    def __call__(self, samples: Sequence[Sample], state: TrainerState) -> Scored:
        parts = {name: np.array(fn(samples, state), float) for name, fn in self._scorers.items()}
        return Scored(
            combine_rewards(np.stack(list(parts.values()), 1), weights=self._weights), parts
        )

    def accuracy(self, samples: Sequence[Sample], state: TrainerState) -> float:
        """The share that the judge finds right, or without one the mean reward."""
        if self.judge is None:
            return _mean(self(samples, state).totals) or 0.0
        return _mean(np.array(self._scorers[self.judge](samples, state))) or 0.0

    def _add(self, name: str, scorer: _Scorer) -> str:
        while name in self._scorers:
            name = f"{name}_{len(self._scorers)}"
        self._scorers[name] = scorer
        return name


def _matching(pattern: str) -> _Scorer:
    matches = re.compile(pattern, re.DOTALL).fullmatch
    return lambda samples, _: [float(bool(matches(each.text.strip()))) for each in samples]


def _comparing(name: str, examples: Sequence[Example]) -> _Scorer:
    for example in examples:
        if example.answer is None:
            raise DataError(f"{example.place}: there is no answer, which the reward {name} needs")
        if name == "numeric" and answers.sole_number(example.answer) is None:
            raise DataError(
                f"{example.place}: the answer {answers.marked(example.answer)!r:.60} "
                "is not a number such as 1234.5; mend it, or set rewards=exact_match"
            )
    same = _COMPARISONS[name]
    return lambda samples, _: [float(same(x.text, x.example.answer or "")) for x in samples]


def _mean(scores: HostArray) -> float | None:
    scored = scores[~np.isnan(scores)]
    return float(scored.mean()) if scored.size else None


def _suited_to(examples: Sequence[Example]) -> str:
    given = [example.answer for example in examples if example.answer is not None]
    if not given:
        raise DataError(
            f"{examples[0].place}: there is no column of answers among "
            f"{', '.join(examples[0].columns)}; name one answer, or set answer_column or rewards"
        )
    # Loosely, so that numbers in a form that cannot be read are refused, not compared as text.
    numbers = sum(
        bool(re.fullmatch(r"[\W\d]*\d[\W\d]*", answers.marked(answer))) for answer in given
    )
    return "numeric" if 2 * numbers > len(given) else "exact_match"


def _find(reference: object) -> RewardFunction:
    if not isinstance(reference, str) or ":" not in reference:
        hint = suggestion(str(reference), (*_BUILT_IN, "module:function"))
        raise ConfigError(f"rewards cannot hold {reference!r}; {hint}")
    return find_function("rewards", reference)
