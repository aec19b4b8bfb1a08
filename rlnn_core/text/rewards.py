"""Reward functions, called as TRL calls them."""

import asyncio
import inspect
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.references import find_function
from rlnn_core.errors import ConfigError, DataError, RewardError, suggestion
from rlnn_core.maths.groups import combine_rewards
from rlnn_core.text import answers
from rlnn_core.text.examples import Example
from rlnn_core.text.tables import plain_name

RewardFunction: TypeAlias = Callable[..., Any]
"""`fn(prompts=, completions=, completion_ids=, **columns)`: a score or None for each sample."""

_COMPARISONS = {"numeric": answers.same_number, "exact_match": answers.same_text}
_BUILT_IN = (*_COMPARISONS, "format")
_MODEL = "reward_model"
_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")


class Sample(NamedTuple):
    example: Example
    text: str
    token_ids: list[int]


class TrainerState(NamedTuple):
    global_step: int
    max_steps: int


class Scored(NamedTuple):
    """NaN is unscored."""

    totals: HostArray
    parts: dict[str, HostArray]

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
        chosen = (
            [given] if callable(given) or isinstance(given, str) else list(given or config.rewards)
        )
        self._pattern = re.compile(config.format_pattern, re.DOTALL)
        self._columns = dict.fromkeys(name for example in examples for name in example.columns)
        self._has_answers = any(example.answer is not None for example in examples)
        self._functions: dict[str, RewardFunction | str] = {}
        self.model: Callable[[Sequence[Sample]], list[float]]
        """Set by whoever loads the `reward_model`."""
        for each in chosen or ([] if config.reward_model else [_suited_to(examples)]):
            found = each if callable(each) or each in _BUILT_IN else _find(each)
            name = (
                found
                if isinstance(found, str)
                else getattr(found, "__name__", type(found).__name__)
            )
            self._functions[
                name if name not in self._functions else f"{name}_{len(self.names)}"
            ] = found
            self._check(name, found, examples)
        if config.reward_model:
            self._functions[_MODEL] = _MODEL
        self._weights = config.reward_weights or None
        if self._weights and len(self._weights) != len(self.names):
            raise ConfigError(
                f"reward_weights has {len(self._weights)} numbers for the rewards {self.names}"
            )
        self.judge = next(
            (name for name in self.names if self._functions[name] in tuple(_COMPARISONS)), None
        )
        """The reward that says whether an answer is right, if any does."""

    @property
    def names(self) -> list[str]:
        return list(self._functions)

    def __call__(self, samples: Sequence[Sample], state: TrainerState) -> Scored:
        parts = {name: np.array(self._scores(name, samples, state), float) for name in self.names}
        return Scored(
            combine_rewards(np.stack(list(parts.values()), 1), weights=self._weights), parts
        )

    def accuracy(self, samples: Sequence[Sample], state: TrainerState) -> float:
        """The share that the judge finds right, or without one the mean reward."""
        scores = (
            self._scores(self.judge, samples, state) if self.judge else self(samples, state).totals
        )
        return _mean(np.asarray(scores, float)) or 0.0

    def _check(
        self, name: str, function: RewardFunction | str, examples: Sequence[Example]
    ) -> None:
        if callable(function):
            offered = {*_ALWAYS_GIVEN, *self._columns, *["answer"] * self._has_answers}
            for each in _parameters(function):
                needed = each.default is each.empty and each.kind not in (
                    each.VAR_KEYWORD,
                    each.VAR_POSITIONAL,
                )
                if needed and plain_name(each.name) not in offered:
                    hint = suggestion(each.name, sorted(offered))
                    raise DataError(
                        f"reward {name} needs a column {each.name!r} that the data lacks; {hint}"
                    )
        elif function in _COMPARISONS:
            for example in examples:
                if example.answer is None:
                    raise DataError(
                        f"{example.place}: there is no answer, which the reward {name} needs"
                    )
                if function == "numeric" and answers.sole_number(example.answer) is None:
                    raise DataError(
                        f"{example.place}: the answer {answers.marked(example.answer)!r:.60} "
                        "is not a number such as 1234.5; mend it, or set rewards=exact_match"
                    )

    def _scores(self, name: str, samples: Sequence[Sample], state: TrainerState) -> list[float]:
        function = self._functions[name]
        if function == _MODEL:
            return self.model(samples)
        if function == "format":
            return [float(bool(self._pattern.fullmatch(each.text.strip()))) for each in samples]
        if isinstance(function, str):
            same = _COMPARISONS[function]
            return [float(same(each.text, each.example.answer or "")) for each in samples]
        try:
            scores = self._call(function, samples, state)
        except Exception as error:
            raise self._blame(name, function, samples, state, error) from error
        if not hasattr(scores, "__len__") or isinstance(scores, str) or len(scores) != len(samples):
            raise RewardError(
                f"reward {name} must return {len(samples)} scores, got {scores!r:.80}"
            )
        return [_as_score(name, score, each) for score, each in zip(scores, samples, strict=True)]

    def _call(
        self, function: RewardFunction, samples: Sequence[Sample], state: TrainerState
    ) -> Any:
        offered: dict[str, Any] = {
            name: [each.example.columns.get(name) for each in samples] for name in self._columns
        }
        if self._has_answers:
            offered.setdefault("answer", [each.example.answer for each in samples])
        offered |= {
            "prompts": [each.example.prompt for each in samples],
            "completions": [_in_prompts_form(each) for each in samples],
            "completion_ids": [each.token_ids for each in samples],
            "trainer_state": state,
        }
        wanted = _parameters(function)
        named = {
            x.name: offered[plain_name(x.name)] for x in wanted if plain_name(x.name) in offered
        }
        takes_all = not wanted or any(each.kind is each.VAR_KEYWORD for each in wanted)
        result = function(**({**offered, **named} if takes_all else named))
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _blame(
        self,
        name: str,
        function: RewardFunction,
        samples: Sequence[Sample],
        state: TrainerState,
        error: Exception,
    ) -> RewardError:
        """A function takes a whole batch, so the sample is found by trying each alone."""
        for each in samples:
            try:
                self._call(function, [each], state)
            except Exception as own:
                return RewardError(f"reward {name} raised {own!r} on {_described(each)}")
        first = _described(samples[0])
        return RewardError(f"reward {name} raised {error!r} on the batch that starts with {first}")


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


def _find(reference: Any) -> RewardFunction:
    if not isinstance(reference, str) or ":" not in reference:
        hint = suggestion(str(reference), (*_BUILT_IN, "module:function"))
        raise ConfigError(f"rewards cannot hold {reference!r}; {hint}")
    return find_function("rewards", reference)


def _parameters(function: RewardFunction) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []


def _in_prompts_form(sample: Sample) -> Any:
    is_chat = isinstance(sample.example.prompt, list)
    return [{"role": "assistant", "content": sample.text}] if is_chat else sample.text


def _as_score(name: str, score: Any, sample: Sample) -> float:
    try:
        value = math.nan if score is None else math.inf if isinstance(score, str) else float(score)
    except (TypeError, ValueError, OverflowError):
        value = math.inf
    if abs(value) > float(np.finfo(np.float32).max):
        raise RewardError(
            f"reward {name} must give a finite number or None, got {score!r:.60} "
            f"for {_described(sample)}"
        )
    return value


def _described(sample: Sample) -> str:
    return f"the completion {sample.text!r:.200} of {sample.example.place}"
