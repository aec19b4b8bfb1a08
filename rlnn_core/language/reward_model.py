"""A reward model (Ouyang et al. 2022): a scalar head, trained to score chosen above rejected.

The score is read at a conversation's last token. Rows alternate: chosen, rejected.
"""

import json
import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from rlnn_core.arrays import Array
from rlnn_core.config.post_training import RewardModelConfig
from rlnn_core.errors import ArgumentValueError, DataError
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.data.columns import is_empty
from rlnn_core.language.data.examples import Example, Prompt, report
from rlnn_core.language.data.replies import read_pairs
from rlnn_core.language.data.task import Reader
from rlnn_core.language.model.adapters import SCORE
from rlnn_core.language.model.folder import padding_id, read_json
from rlnn_core.language.model.forward import Output
from rlnn_core.language.model.policy import Arrays
from rlnn_core.language.model.stored_names import VALUE_HEAD
from rlnn_core.language.model.tokenizer import HubTokenizer
from rlnn_core.language.offline_learner import OfflineLearner
from rlnn_core.language.pairs import Pairs
from rlnn_core.language.replies import Tokenized, as_sequences
from rlnn_core.language.rewards.scorer import without_padding
from rlnn_core.learner import Record
from rlnn_core.maths.preferences import bradley_terry_loss
from rlnn_core.records import Loss

_CLASSIFIER = "ForSequenceClassification"


class RewardModel(OfflineLearner[RewardModelConfig]):
    """Trains a language model, with a scalar head, to score a chosen reply above a rejected one.

    Its export is a sequence classifier, which GRPO and token PPO take as their `reward_model`.

    `config` names the model and the data. Each keyword replaces one part.

    Args:
        config: A `RewardModelConfig`.
        data: Pairs, each with an optional `margin`, as a file or a list of rows.
        eval_data: Held-out rows. By default a share of `data` is held out.
        model: A transformers, peft or mlx-lm model, or a module that is a `LanguageModel`.
        tokenizer: A Hugging Face tokenizer.
        device: Where to train. By default, the best device present.
    """

    algorithm = "reward-model"
    _config_type = RewardModelConfig
    _gives = "scores"
    _together = 2
    _scored_by = "accuracy"

    def score(self, prompts: Sequence[Prompt], replies: Sequence[str]) -> list[float]:
        """The reward of each reply to its prompt."""
        examples = self._prompts(prompts)
        if isinstance(replies, str) or len(replies) != len(examples):
            raise ArgumentValueError(
                f"replies must be a list of {len(examples)}, one for each prompt"
            )
        rows = []
        for example, reply in zip(examples, replies, strict=True):
            if not (own := self._fitted(self._turns(example._replace(replies=(reply,))))):
                raise DataError(
                    f"{example.place}: with its reply, it is over {self._longest} tokens"
                )
            rows += own
        (table,) = self._actor.replica.score(as_sequences(rows, 1))
        return list(table.sum(axis=1).tolist())

    @staticmethod
    def _reader(config: RewardModelConfig) -> Reader:
        return partial(read_pairs, prompt_column=config.prompt_column)

    def _fitted(self, replies: Sequence[list[Tokenized]]) -> list[Tokenized]:
        """One more token follows each row, whose output is then read from the row's last."""
        origin = self._start.origin
        pad = None if origin is None else padding_id(origin.config)
        rows = [without_padding(own[-1].token_ids.tolist(), pad) for own in replies]
        if max(map(len, rows)) > self._longest:
            return []
        return [
            Tokenized(np.array([*x, 0], np.int32), np.arange(len(x) + 1) == len(x)) for x in rows
        ]

    def _make_roles(self, gives: Output, agent: Agent | None = None) -> None:
        for example in self._task.train + self._task.held_out:
            _margin(example)
        if isinstance(self.tokenizer, HubTokenizer) and self.tokenizer.has_template:
            report(
                [x for x in self._task.train if x.is_plain or self.tokenizer.is_plain(x.prompt)],
                "pairs get no chat template here, though reward_model= will give its prompts one",
            )
        super()._make_roles(gives)
        if self._start.origin is not None and (head := self._start.origin.score()) is not None:
            self.runtime.set_weights(
                self._actor.replica.trainable.modules[VALUE_HEAD], {"weight": head}
            )

    def _update(self, examples: Sequence[Example], rate: float | None) -> Record:
        examples, sequences = self._sequences(examples)
        tables = {"margins": sequences.table(np.repeat(list(map(_margin, examples)), 2).tolist())}
        numbers = {"pairs": max(1, len(examples))}
        return self._actor.step(
            self._loss, sequences, [sequences.by_length()], tables, numbers, rate
        )

    def _loss(self, scores: Array, mask: Array, tables: Arrays, numbers: Arrays) -> Loss[Array]:
        """One micro-batch's share of the mean over an update's pairs."""
        pairs, centring = (
            Pairs(self.engine, mask, numbers["pairs"]),
            self.config.center_rewards_coefficient,
        )
        (chosen, rejected), (margin, _) = pairs.sums(scores), pairs.sums(tables["margins"])
        value = bradley_terry_loss(
            chosen, rejected, margin=margin, center_coef=centring, **pairs.share
        )
        return Loss(value, pairs.metrics(chosen, rejected))

    def _export_model(self, folder: Path) -> None:
        head = self.runtime.weights(self._actor.replica.trainable.modules[VALUE_HEAD])["weight"]
        self._actor.export(folder, self.config.export_dtype, {SCORE: head})
        if self.runtime.ranks.rank:
            return
        config = read_json(folder / "config.json")
        kinds = (
            x.removesuffix("ForCausalLM").removesuffix("LMHeadModel")
            for x in config.get("architectures") or ()
        )
        config["architectures"] = [x.removesuffix(_CLASSIFIER) + _CLASSIFIER for x in kinds]
        config |= {"id2label": {"0": "reward"}, "label2id": {"reward": 0}}
        (folder / "config.json").write_text(json.dumps(config, indent=2))


def _margin(example: Example) -> float:
    cell: Any = example.columns.get("margin")
    with suppress(TypeError, ValueError):
        if math.isfinite(margin := 0.0 if is_empty(cell) else float(cell)):
            return margin
    raise DataError(f"{example.place}: margin must be a number, got {cell!r:.60}")
