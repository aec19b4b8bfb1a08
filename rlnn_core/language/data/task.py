"""What a language learner trains on: examples, a held-out share of them, and rewards."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rlnn_core.config.language import LanguageConfig
from rlnn_core.errors import DataError
from rlnn_core.language.data.examples import Example, read_examples, report
from rlnn_core.language.data.tables import Source
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.language.rewards.weighted import Rewards

ADDITION = "the addition task"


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
    ) -> "Task":
        """The arguments replace their settings, and `data` also the setting `eval_data`."""
        columns = config.prompt_column, config.answer_column
        if data is None:
            data, eval_data = config.data or None, eval_data or config.eval_data or None
        if data is None:
            train = read_examples(_additions(), ADDITION, None, None)
        else:
            train = read_examples(data, "data", *columns)
        _report_duplicates(train)
        if eval_data is None:
            train, held_out = _split(train, config)
        else:
            held_out = read_examples(eval_data, "eval_data", *columns)
            trained_on = {example.key for example in train}
            report(
                [x for x in held_out if x.key in trained_on],
                "evaluation prompts are also trained on",
            )
        return cls(train, held_out, Rewards(config, train + held_out, rewards))

    def fingerprint(self) -> int:
        return zlib.crc32(repr([(x.key, x.answer) for x in self.train + self.held_out]).encode())


def _additions() -> list[dict[str, str]]:
    sums = ((a, b) for a in range(10, 100) for b in range(1, 10))
    return [{"prompt": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in sums]


def _report_duplicates(examples: Sequence[Example]) -> None:
    first: dict[str, Example] = {}
    repeats = [x for x in examples if first.setdefault(x.key, x) is not x]
    report(repeats, "prompts repeat an earlier one, and are kept")


def _split(examples: list[Example], config: LanguageConfig) -> tuple[list[Example], list[Example]]:
    """By distinct prompt, so that no repeat of a held-out one is trained on."""
    distinct = list({example.key: example for example in reversed(examples)}.values())[::-1]
    if len(distinct) < 2:
        raise DataError(
            f"{examples[0].place}: with one prompt, none can be held out; set eval_data"
        )
    count = max(1, int(len(distinct) * config.eval_fraction))
    held_out = [
        distinct[i] for i in np.random.default_rng(config.seed).permutation(len(distinct))[:count]
    ]
    keys = {example.key for example in held_out}
    return [example for example in examples if example.key not in keys], held_out
