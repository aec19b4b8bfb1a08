"""What a language learner trains on: examples, a held-out share of them, and rewards."""

import gc
import logging
import zlib
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, compress
from operator import is_not

import numpy as np

from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import ArgumentTypeError, DataError
from rlnn_core.language.data.answers import is_prose, looks_compound
from rlnn_core.language.data.examples import Example, read_examples, report
from rlnn_core.language.data.splits import EVALUATION, chosen_split
from rlnn_core.language.data.tables import Source
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.language.rewards.weighted import Rewards

ADDITION = "the addition task"
_log = logging.getLogger("rlnn")


@dataclass(frozen=True)
class Task:
    train: list[Example]
    held_out: list[Example]
    rewards: Rewards

    @classmethod
    def read(
        cls,
        config: LanguageConfig,
        data: Source | None = None,
        eval_data: Source | None = None,
        rewards: Sequence[RewardFunction | str] | None = None,
        *,
        held_out: Collection[str] | None = None,
    ) -> "Task":
        """The arguments replace their settings, and `data` also the setting `eval_data`.

        Without `eval_data`, `held_out` gives the `Example.digest` of each example to hold out.
        """
        if isinstance(held_out, str):
            raise ArgumentTypeError("held_out must be a collection of digests, not one text")
        if data is None:
            data, eval_data = config.data or None, eval_data or config.eval_data or None
        with _no_garbage_collection():
            train, evaluation = _examples(config, data, eval_data, held_out)
            return cls(train, evaluation, _rewards(config, train + evaluation, rewards))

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


def _examples(
    config: LanguageConfig,
    data: Source | None,
    eval_data: Source | None,
    digests: Collection[str] | None,
) -> tuple[list[Example], list[Example]]:
    columns, own = (config.prompt_column, config.answer_column), None
    if data is None:
        train = read_examples(_additions(), ADDITION, None, None)
    else:
        split = chosen_split(data, "data")
        train, own = read_examples(split, "data", *columns), split.evaluation
    _report_duplicates(train)
    if eval_data is not None:
        split = chosen_split(eval_data, "eval_data", EVALUATION)
        held_out = read_examples(split, "eval_data", *columns)
    elif own is not None:
        _log.warning("%s is held out, so eval_fraction is not used", own.name)
        held_out = _distinct(read_examples(own, "data", *columns))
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
    if compound and not (given or config.rewards or config.reward_model):
        raise DataError(f"{compound.place}: the answer is {advice}")
    rewards = Rewards(config, examples, given)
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


def _additions() -> list[dict[str, str]]:
    sums = ((a, b) for a in range(10, 100) for b in range(1, 10))
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in sums]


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


def _drawn(examples: Sequence[Example], config: LanguageConfig) -> list[Example]:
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
