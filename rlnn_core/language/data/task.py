"""What a language learner trains on: examples, a held-out share of them, and rewards."""

import gc
import logging
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache, partial
from itertools import chain, compress
from operator import is_not
from typing import Self, TypeAlias

import numpy as np

from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.model_training import ModelTrainingConfig
from rlnn_core.errors import ArgumentTypeError, ConfigError, DataError
from rlnn_core.language.agents.toolkit import Toolkit
from rlnn_core.language.data.answers import is_prose, looks_compound
from rlnn_core.language.data.episode_rows import read_episodes, seeded_episodes
from rlnn_core.language.data.examples import Example, read_examples, report
from rlnn_core.language.data.splits import EVALUATION, Split, chosen_split
from rlnn_core.language.data.tables import Source
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.language.rewards.weighted import Rewards

Reader: TypeAlias = Callable[[Split, str], list[Example]]

ADDITION = "the addition task"
_log = logging.getLogger("rlnn")


@dataclass(frozen=True)
class Examples:
    train: list[Example]
    held_out: list[Example]

    @classmethod
    def read_with(
        cls,
        read: Reader,
        config: ModelTrainingConfig,
        data: Source | None = None,
        eval_data: Source | None = None,
        held_out: Collection[str] | None = None,
        *,
        unless_given: Callable[[], list[Example]] | None = None,
        once_each: bool = True,
    ) -> "Examples":
        """The arguments replace their settings, and `data` also the setting `eval_data`.

        Without `eval_data`, `held_out` gives the `Example.digest` of each example to hold out.
        With `once_each`, a prompt is held out once, and a repeat of one is reported.
        """
        if isinstance(held_out, str):
            raise ArgumentTypeError("held_out must be a collection of digests, not one text")
        if data is None:
            data, eval_data = config.data or None, eval_data or config.eval_data or None
        with _no_garbage_collection():
            if data is not None:
                split = chosen_split(data, "data")
                train, own = read(split, "data"), split.evaluation
            elif unless_given is not None:
                train, own = unless_given(), None
            else:
                raise ConfigError("there is no data to train on; pass --data FILE")
            if once_each:
                _report_duplicates(train)
            return Examples(*_parted(read, config, train, own, eval_data, held_out))

    def holding_out(self, digests: Collection[str]) -> Self:
        """As it is, if it has no row of those, or no other."""
        if [x.digest for x in self.held_out] == list(digests):
            return self
        with suppress(DataError):
            held_out = _with_digests(self.held_out + self.train, digests)
            train = _without(self.train + self.held_out, {x.key for x in held_out})
            return replace(self, train=train, held_out=held_out)
        return self

    def fingerprint(self) -> int:
        return self._fingerprint

    @cached_property
    def _fingerprint(self) -> int:
        """The CRC of the `repr` of the list of (key, answer), without making that text."""
        spelt = lru_cache(2**17)(lambda *pair: repr(pair).encode())
        crc, before = zlib.crc32(b"["), b""
        for example in chain(self.train, self.held_out):
            crc, before = zlib.crc32(before + spelt(example.key, example.answer), crc), b", "
        return zlib.crc32(b"]", crc)


@dataclass(frozen=True)
class Task(Examples):
    rewards: Rewards
    toolkit: Toolkit

    @classmethod
    def read(
        cls,
        config: LanguageConfig,
        data: Source | None = None,
        eval_data: Source | None = None,
        rewards: Sequence[RewardFunction | str] | None = None,
        *,
        held_out: Collection[str] | None = None,
        toolkit: Toolkit | None = None,
    ) -> "Task":
        toolkit = Toolkit(config) if toolkit is None else toolkit
        reader = read_episodes if toolkit.kinds else read_examples
        read = partial(
            reader, prompt_column=config.prompt_column, answer_column=config.answer_column
        )
        usual = partial(seeded_episodes, config) if toolkit.kinds else additions
        if toolkit.chooses and data is None and not config.data:
            raise ConfigError("several environments need data with an environment column")
        own = Examples.read_with(read, config, data, eval_data, held_out, unless_given=usual)
        with _no_garbage_collection():
            judged = _rewards(config, own.train + own.held_out, rewards, toolkit.gives_rewards)
        return cls(own.train, own.held_out, judged, toolkit)


@contextmanager
def _no_garbage_collection() -> Iterator[None]:
    """Rows hold no cycles, and searching millions of them again and again is slow."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _parted(
    read: Reader,
    config: ModelTrainingConfig,
    train: list[Example],
    own: Split | None,
    eval_data: Source | None,
    digests: Collection[str] | None,
) -> tuple[list[Example], list[Example]]:
    if eval_data is not None:
        split = chosen_split(eval_data, "eval_data", EVALUATION)
        held_out = read(split, "eval_data")
    elif own is not None:
        _log.warning("%s is held out, so eval_fraction is not used", own.name)
        held_out = _distinct(read(own, "data"))
        if digests is not None:
            in_own = {example.key for example in held_out}
            held_out = _with_digests(held_out + train, digests)
            moved = {example.key for example in held_out} - in_own
            train = _without(train, moved)
    else:
        held_out = _drawn(train, config) if digests is None else _with_digests(train, digests)
        return _without(train, {example.key for example in held_out}), held_out
    trained_on = {example.key for example in train}
    report([x for x in held_out if x.key in trained_on], "evaluation prompts are also trained on")
    return train, held_out


def _rewards(
    config: LanguageConfig,
    examples: Sequence[Example],
    given: Sequence[RewardFunction | str] | None,
    of_environment: bool,
) -> Rewards:
    """Refuses to compare replies with answers that no reply can equal."""
    distinct: dict[object, Example] = {}
    for x in examples:  # Copies of a row would only be checked again.
        distinct.setdefault((x.known_key, x.answer, x.has_compound_answer, *x.columns), x)
    examples = list(distinct.values())
    compound = next((x for x in examples if x.has_compound_answer), None)
    advice = (
        "a table, a list or a tool call, which no built-in reward can check; "
        "set rewards=file.py:function to a reward function that reads it, or set answer_column"
    )
    if compound and not (given or config.rewards or config.reward_model or of_environment):
        raise DataError(f"{compound.place}: the answer is {advice}")
    rewards = Rewards(config, examples, given, of_environment=of_environment)
    if rewards.judge and compound:
        raise DataError(f"{compound.place}: the answer is {advice}")
    prose = [x for x in examples if x.answer and is_prose(x.answer)] if rewards.judge else []
    if 2 * len(prose) > len(examples):
        report(
            prose,
            f"answers are long texts, which a reply will hardly ever equal, as {rewards.judge} "
            "needs; set rewards to a reward function, or set reward_model or answer_column",
        )
    if rewards.judge:
        report(
            [x for x in examples if x.answer and looks_compound(x.answer)],
            "answers spell a table or a list, which a reply must repeat as it stands; "
            "to check them in another way, set rewards to a reward function",
        )
    return rewards


def additions() -> list[Example]:
    sums = ((a, b) for a in range(10, 100) for b in range(1, 10))
    rows = [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in sums]
    return read_examples(rows, ADDITION, None, None)


def _report_duplicates(examples: Sequence[Example]) -> None:
    first: dict[str, Example] = {}
    firsts = list(map(first.setdefault, [x.key for x in examples], examples))
    repeats = list(compress(examples, map(is_not, examples, firsts)))
    report(repeats, "prompts repeat an earlier one, and are kept")
    at_odds = [x for x, y in zip(examples, firsts, strict=True) if x.answer != y.answer]
    report(at_odds, "of those have another answer; does the prompt lack one of the columns?")


def _distinct(examples: Sequence[Example]) -> list[Example]:
    """The first of each prompt, ordered by its last row. Stored runs rely on this order."""
    return list({example.key: example for example in reversed(examples)}.values())[::-1]


def _drawn(examples: Sequence[Example], config: ModelTrainingConfig) -> list[Example]:
    """By distinct prompt, so that no repeat of a held-out one is trained on."""
    if len(distinct := _distinct(examples)) < 2:
        raise DataError(
            f"{examples[0].place}: with one prompt, none can be held out; set eval_data"
        )
    count = max(1, int(len(distinct) * config.eval_fraction))
    order = np.random.default_rng(config.seed).permutation(len(distinct))
    return [distinct[i] for i in order[:count]]


def _with_digests(examples: Sequence[Example], digests: Collection[str]) -> list[Example]:
    present = {example.digest: example for example in _distinct(examples)}
    if not (found := [present[x] for x in dict.fromkeys(digests) if x in present]):
        raise DataError(
            f"{examples[0].place}: none of the {len(digests)} held-out prompts is in this data"
        )
    return found


def _without(examples: Sequence[Example], keys: Collection[str]) -> list[Example]:
    if not (rest := [example for example in examples if example.key not in keys]):
        raise DataError(f"{examples[0].place}: every prompt is held out, so none can be trained on")
    return rest
