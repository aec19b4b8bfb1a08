"""Supervised fine-tuning: the mean negative log-likelihood of the assistant's tokens."""

from collections.abc import Sequence
from functools import partial

from rlnn_core.arrays import Array
from rlnn_core.config.post_training import SFTConfig
from rlnn_core.language.data.examples import Example
from rlnn_core.language.data.replies import read_conversations
from rlnn_core.language.data.task import Reader
from rlnn_core.language.model.policy import Arrays
from rlnn_core.language.offline_learner import OfflineLearner
from rlnn_core.learner import Record
from rlnn_core.maths.reductions import aggregate
from rlnn_core.records import Loss


class SFT(OfflineLearner[SFTConfig]):
    """Supervised fine-tuning of a language model, on the assistant's tokens only.

    `config` names the model and the data. Each keyword replaces one part.

    Args:
        config: A `SFTConfig`.
        data: Conversations, prompts with completions, or texts, as a file or a list of rows.
        eval_data: Held-out rows. By default a share of `data` is held out.
        model: A transformers, peft or mlx-lm model, or a module that is a `LanguageModel`.
        tokenizer: A Hugging Face tokenizer.
        device: Where to train. By default, the best device present.
    """

    algorithm = "sft"
    _config_type = SFTConfig

    @staticmethod
    def _reader(config: SFTConfig) -> Reader:
        return partial(
            read_conversations,
            prompt_column=config.prompt_column,
            completion_column=config.completion_column,
        )

    def _update(self, examples: Sequence[Example], rate: float | None) -> Record:
        _, sequences = self._sequences(examples)
        tokens = int(sequences.mask().sum())
        numbers = {"tokens": max(1, tokens)}
        metrics = self._actor.step(
            loss, sequences, [sequences.by_length()], {}, numbers, rate, by_token=True
        )
        return {**metrics, "tokens": tokens}


def loss(log_probs: Array, mask: Array, _: Arrays, numbers: Arrays) -> Loss[Array]:
    """One micro-batch's share of the mean over all of an update's tokens."""
    return Loss(aggregate(-log_probs, mask, denominator=numbers["tokens"]), {})
