"""What the learners share whose data holds the replies: SFT, DPO and the reward model."""

from abc import abstractmethod
from collections import defaultdict
from collections.abc import Collection, Sequence
from typing import ClassVar, TypeVar

import numpy as np

from rlnn_core.config.post_training import OfflineConfig
from rlnn_core.errors import ArgumentTypeError, DataError, RlnnError
from rlnn_core.language.data.examples import Example, report
from rlnn_core.language.data.tables import Source
from rlnn_core.language.data.task import Examples, Reader
from rlnn_core.language.model.forward import Output, Sequences
from rlnn_core.language.model.memory_estimate import Work
from rlnn_core.language.model.tokenizer import HubTokenizer
from rlnn_core.language.protocols import AnyTokenizer
from rlnn_core.language.replies import (
    Tokenized,
    as_one_row,
    as_sequences,
    tokenized_turns,
    unused_parts,
)
from rlnn_core.language.role_learner import RoleLearner
from rlnn_core.learner import Record
from rlnn_core.runtime.contract import Module

C = TypeVar("C", bound=OfflineConfig)
_LENGTHS = ("max_prompt_length", "max_new_tokens", "max_completion_length")


class OfflineLearner(RoleLearner[C]):
    _gives: ClassVar[Output] = "log_probs"
    _together: ClassVar[int] = 1
    """Rows that the loss compares."""

    def __init__(
        self,
        config: C | None = None,
        *,
        data: Source | None = None,
        eval_data: Source | None = None,
        model: Module | None = None,
        tokenizer: AnyTokenizer | None = None,
        device: str | None = None,
    ) -> None:
        """All that can be wrong with the data is found before a model is loaded."""
        super().__init__(
            config, device, data=data, eval_data=eval_data, model=model, tokenizer=tokenizer
        )
        config, most = self.config, self.config.max_length
        self._task = data if isinstance(data, Examples) else self._read(config, data, eval_data)
        wraps = config.use_chat_template and config.preset != "trl"
        settings = {"temperature": 1.0, "use_chat_template": wraps, **dict.fromkeys(_LENGTHS, most)}
        self._open(model, tokenizer, learns_template=True, **settings)
        self._longest = min(most, self._start.longest_row or most)
        self._rows = self._tokenized(self._task.train + self._task.held_out)
        for name, examples in (("training", self._task.train), ("held-out", self._task.held_out)):
            if not any(self._rows[x.key, x.answer] for x in examples):
                raise DataError(
                    f"{examples[0].place}: no {name} row fits in {self._longest} tokens; raise "
                    "max_length, if the model reads more"
                )
        longest = max(len(row.token_ids) for own in self._rows.values() for row in own)
        rows = config.batch_size * config.gradient_accumulation_steps * self._together
        with self._loading(Work(0, longest, rows, reference=self._keeps_reference())):
            self._make_roles(self._gives)
            self._makers.finish()

    def _held_out_metrics(self) -> Record:
        return self._update(self._some(self._task.held_out, self.config.eval_samples, 0), None)

    @classmethod
    def _read(
        cls,
        config: C,
        data: Source | None = None,
        eval_data: Source | None = None,
        held_out: Collection[str] | None = None,
    ) -> Examples:
        return Examples.read_with(
            cls._reader(config), config, data, eval_data, held_out, once_each=False
        )

    @staticmethod
    @abstractmethod
    def _reader(config: C) -> Reader: ...

    @abstractmethod
    def _update(self, examples: Sequence[Example], rate: float | None) -> Record:
        """Without a `rate`, it only measures."""

    def _fitted(self, replies: Sequence[list[Tokenized]]) -> list[Tokenized]:
        """An example's rows, from those of each of its replies. A long one loses its end."""
        rows = [row.cut(self._longest) for own in replies for row in own]
        kept = [row for row in rows if row.counted.any()]
        return kept if self._together == 1 or len(kept) == len(rows) else []

    def _sequences(self, examples: Sequence[Example]) -> tuple[list[Example], Sequences]:
        """The examples that fit, and their rows. Those that are compared share their prompt."""
        examples = [x for x in examples if self._rows[x.key, x.answer]]
        return examples, as_sequences(
            [row for x in examples for row in self._rows[x.key, x.answer]], self._together
        )

    def _turns(self, example: Example) -> list[list[Tokenized]]:
        if not isinstance(tokenizer := self.tokenizer, HubTokenizer):
            raise ArgumentTypeError(f"{type(self).__name__} needs a Hugging Face tokenizer")
        as_trl, whole = self.config.preset == "trl", self._gives == "scores"
        try:
            turns = [
                tokenized_turns(example, x, tokenizer, as_trl=as_trl, whole=whole)
                for x in example.replies
            ]
        except RlnnError:
            raise
        except Exception as error:
            raise DataError(f"{example.place}: cannot tokenise the row: {error}") from error
        return turns if self._together == 1 else [[as_one_row(example, own)] for own in turns]

    def _tokenized(
        self, examples: Sequence[Example]
    ) -> dict[tuple[str, str | None], list[Tokenized]]:
        rows: dict[tuple[str, str | None], list[Tokenized]] = {}
        remarked: defaultdict[str, list[Example]] = defaultdict(list)
        for example in examples:
            if (key := (example.key, example.answer)) in rows:
                continue
            turns = self._turns(example)
            rows[key] = own = self._fitted(turns)
            if any(len(row.token_ids) > self._longest for each in turns for row in each):
                fate = "lose their end" if own else "are left out"
                remarked[f"are over {self._longest} tokens, and {fate}"].append(example)
            elif not own:
                remarked["have no token to learn, and are left out"].append(example)
            if len(own) == 2 == self._together and np.array_equal(own[0][0], own[1][0]):
                remarked["have the same tokens for chosen and rejected"].append(example)
            if example.is_plain and self.config.system_prompt:
                remarked["are whole texts, and get no system_prompt"].append(example)
            if example.is_plain and self._together == 2 and not example.prompt:
                remarked["have no prompt; if a column holds it, set prompt_column"].append(example)
            for what in unused_parts(example, self.tokenizer):
                remarked[f"have {what}, which the chat template does not use"].append(example)
        for remark, some in remarked.items():
            report(some, f"rows {remark}")
        return rows
