"""A user's reward function, called as TRL calls it."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, SupportsFloat, TypeAlias

import numpy as np

from rlnn_core.errors import DataError, RewardError, suggestion
from rlnn_core.language.data.examples import Example
from rlnn_core.language.data.tables import plain_name

RewardFunction: TypeAlias = Callable[..., Any]
"""`fn(prompts=, completions=, completion_ids=, **columns)`: a score or None for each sample."""

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids", "trainer_state")


class Sample(NamedTuple):
    example: Example
    text: str
    token_ids: list[int]


class TrainerState(NamedTuple):
    global_step: int
    max_steps: int


class OwnReward:
    """Making one checks that the examples have every column that the function needs."""

    def __init__(self, name: str, function: RewardFunction, examples: Sequence[Example]) -> None:
        self._name, self._function, self._wanted = name, function, _parameters(function)
        self._columns = dict.fromkeys(column for each in examples for column in each.columns)
        self._has_answers = any(example.answer is not None for example in examples)
        offered = {*_ALWAYS_GIVEN, *self._columns, *["answer"] * self._has_answers}
        for each in self._wanted:
            gathers = each.kind in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
            if each.default is each.empty and not gathers and plain_name(each.name) not in offered:
                hint = suggestion(each.name, sorted(offered))
                raise DataError(
                    f"reward {name} needs a column {each.name!r} that the data lacks; {hint}"
                )

    def __call__(self, samples: Sequence[Sample], state: TrainerState) -> list[float]:
        try:
            scores = self._call(samples, state)
        except Exception as error:
            raise self._blame(samples, state, error) from error
        if isinstance(scores, str) or not hasattr(scores, "__len__") or len(scores) != len(samples):
            raise RewardError(
                f"reward {self._name} must return {len(samples)} scores, got {scores!r:.80}"
            )
        return [_as_score(self._name, x, each) for x, each in zip(scores, samples, strict=True)]

    def _call(self, samples: Sequence[Sample], state: TrainerState) -> Any:
        offered: dict[str, object] = {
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
        wanted = self._wanted
        named = {
            x.name: offered[plain_name(x.name)] for x in wanted if plain_name(x.name) in offered
        }
        takes_all = not wanted or any(each.kind is each.VAR_KEYWORD for each in wanted)
        result = self._function(**({**offered, **named} if takes_all else named))
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _blame(
        self, samples: Sequence[Sample], state: TrainerState, error: Exception
    ) -> RewardError:
        """A function takes a whole batch, so the sample is found by trying each alone."""
        for each in samples:
            try:
                self._call([each], state)
            except Exception as own:
                return RewardError(f"reward {self._name} raised {own!r} on {_described(each)}")
        return RewardError(
            f"reward {self._name} raised {error!r} on the batch that starts with "
            f"{_described(samples[0])}"
        )


def _parameters(function: RewardFunction) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []


def _in_prompts_form(sample: Sample) -> str | list[dict[str, str]]:
    is_chat = isinstance(sample.example.prompt, list)
    return [{"role": "assistant", "content": sample.text}] if is_chat else sample.text


def _as_score(name: str, score: SupportsFloat | str | None, sample: Sample) -> float:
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
