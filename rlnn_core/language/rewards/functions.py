"""A user's reward function, called as TRL calls it."""

import inspect
import logging
import math
from collections.abc import Callable, Mapping, Sequence, Set
from concurrent.futures import Future
from traceback import walk_tb
from typing import Any, NamedTuple, SupportsFloat, TypeAlias

import numpy as np

from rlnn_core.errors import DataError, RewardError, suggestion
from rlnn_core.language.data.examples import Example
from rlnn_core.language.data.tables import plain_name
from rlnn_core.language.episodes import Outcome
from rlnn_core.language.rewards import event_loop
from rlnn_core.language.rewards.logged import Logged

RewardFunction: TypeAlias = Callable[..., Any]
"""`fn(prompts=, completions=, completion_ids=, **columns)`: a score or None for each sample."""

_ALWAYS_GIVEN = (
    *("prompts", "completions", "completion_ids"),
    *("trainer_state", "log_metric", "log_extra", "environments"),
)
_log = logging.getLogger("rlnn")


class Sample(NamedTuple):
    example: Example
    text: str
    token_ids: list[int]
    opening: str = ""
    """The start of the turn, which the template or the prompt wrote for the model."""
    messages: Sequence[Mapping[str, object]] = ()
    """With tools or an environment, every turn. `text` is then the model's last."""
    outcome: Outcome | None = None


class TrainerState(NamedTuple):
    global_step: int
    max_steps: int


class OwnReward:
    """Making one checks that the examples have every column that the function needs."""

    def __init__(self, name: str, function: RewardFunction, examples: Sequence[Example]) -> None:
        self._name, self._function, self._wanted = name, function, _parameters(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
            type(function).__call__
        )
        self._columns = {column: column for each in examples for column in each.columns}
        """From each name that a column is passed under, to its name in an example."""
        self._columns |= {own: x for each in examples for x, own in each.spellings.items()}
        self._has_answers = any(example.answer is not None for example in examples)
        for each in self._wanted:
            if each.default is each.empty and each.kind not in (
                each.VAR_KEYWORD,
                each.VAR_POSITIONAL,
            ):
                self._require(each.name, examples)

    def start(self, samples: Sequence[Sample], state: TrainerState, logged: Logged) -> Future[Any]:
        """Call the function, once. If it is async, it goes on beside the caller."""
        arguments = self._arguments(samples, state, logged)
        try:
            result = self._function(**arguments)
        except Exception as error:
            raise self._failure(samples, error) from error
        if inspect.isawaitable(result):
            return event_loop.start(result)
        done: Future[Any] = Future()
        done.set_result(result)
        return done

    def finish(self, samples: Sequence[Sample], started: Future[Any]) -> list[float]:
        try:
            scores = started.result()
        except Exception as error:
            raise self._failure(samples, error) from error
        if (
            isinstance(scores, str | Mapping | Set)
            or not hasattr(scores, "__len__")
            or getattr(scores, "ndim", 1) == 0
            or len(scores) != len(samples)
        ):
            raise RewardError(
                f"reward {self._name} must return {len(samples)} scores, got {scores!r:.80}"
            )
        return [_as_score(self._name, x, each) for x, each in zip(scores, samples, strict=True)]

    def _require(self, parameter: str, examples: Sequence[Example]) -> None:
        column = plain_name(parameter)
        offered = {*_ALWAYS_GIVEN, *self._columns.values(), *["answer"] * self._has_answers}
        if column not in offered:
            hint = suggestion(parameter, sorted(offered))
            raise DataError(
                f"reward {self._name} needs a column {parameter!r} that the data lacks; {hint}"
            )
        is_column = column in self._columns and column not in _ALWAYS_GIVEN
        if is_column and all(_is_empty(example.columns.get(column)) for example in examples):
            _log.warning(
                "reward %s needs the column %r, which is empty in every row", self._name, parameter
            )

    def _arguments(
        self, samples: Sequence[Sample], state: TrainerState, logged: Logged
    ) -> dict[str, object]:
        offered: dict[str, object] = {
            name: [each.example.columns.get(column) for each in samples]
            for name, column in self._columns.items()
        }
        if self._has_answers:
            offered.setdefault("answer", [each.example.answer for each in samples])
        offered |= {
            "prompts": [each.example.prompt for each in samples],
            "completions": [_in_prompts_form(each) for each in samples],
            "completion_ids": [each.token_ids for each in samples],
            "trainer_state": state,
        }
        if outcomes := [x.outcome for x in samples if x.outcome]:
            offered["environments"] = [x.environment.value for x in outcomes]
        offered = {"log_metric": logged.log_metric, "log_extra": logged.log_extra, **offered}
        wanted = self._wanted
        named = {
            x.name: offered[plain_name(x.name)]
            for x in wanted
            if plain_name(x.name) in offered and x.kind not in (x.VAR_KEYWORD, x.VAR_POSITIONAL)
        }
        takes_all = not wanted or any(each.kind is each.VAR_KEYWORD for each in wanted)
        return {**offered, **named} if takes_all else named

    def _failure(self, samples: Sequence[Sample], error: Exception) -> RewardError:
        """The sample is looked for in the traceback, as calling a judge again may cost money."""
        frames = [x for x in walk_tb(error.__traceback__) if x[0].f_code.co_filename != __file__]
        by_text = {id(sample.text): sample for sample in reversed(samples)}
        held = (
            by_text.get(id(_text_in(value)))
            for frame, _ in reversed(frames)
            for value in list(frame.f_locals.values())
        )
        if (sample := next(filter(None, held), None)) is not None:
            on = _described(sample)
        else:
            on = f"the batch that starts with {_described(samples[0])}"
        where = "".join(f" ({x.f_code.co_filename}, line {line})" for x, line in frames[-1:])
        return RewardError(f"reward {self._name} raised {error!r}{where} on {on}")


def _text_in(value: object) -> object:
    """A completion's text, in either of the forms that a function is given."""
    message = value[0] if type(value) is list and len(value) == 1 else value
    return message.get("content") if type(message) is dict else message


def _is_empty(cell: object) -> bool:
    is_blank = isinstance(cell, str) and not cell.strip()
    return cell is None or is_blank or (isinstance(cell, float) and math.isnan(cell))


def _parameters(function: RewardFunction) -> list[inspect.Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        return []


def _in_prompts_form(sample: Sample) -> str | Sequence[Mapping[str, object]]:
    if sample.messages:
        return list(sample.messages)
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
