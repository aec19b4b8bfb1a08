"""Direct preference optimisation (Rafailov et al. 2023), and its kin: IPO, SimPO and ORPO.

Each update sums the log-probs of every chosen and rejected reply, under the model that trains and
the starting one, and steps on a loss of those four numbers. Rows alternate: chosen, rejected.
"""

from collections.abc import Sequence
from functools import partial

from rlnn_core.arrays import Array
from rlnn_core.config.post_training import DPOConfig
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.data.examples import Example
from rlnn_core.language.data.replies import read_pairs
from rlnn_core.language.data.task import Reader
from rlnn_core.language.model.forward import Output
from rlnn_core.language.model.policy import Arrays
from rlnn_core.language.offline_learner import OfflineLearner
from rlnn_core.language.pairs import Pairs
from rlnn_core.learner import Record
from rlnn_core.maths.preferences import dpo_loss, ipo_loss, orpo_loss, simpo_loss
from rlnn_core.records import Loss


class DPO(OfflineLearner[DPOConfig]):
    """Preference optimisation of a language model, from pairs of a chosen and a rejected reply.

    `config` names the model and the data. Each keyword replaces one part.

    Args:
        config: A `DPOConfig`.
        data: Pairs, as a file or a list of rows.
        eval_data: Held-out rows. By default a share of `data` is held out.
        model: A transformers, peft or mlx-lm model, or a module that is a `LanguageModel`.
        tokenizer: A Hugging Face tokenizer.
        device: Where to train. By default, the best device present.
    """

    algorithm = "dpo"
    _config_type = DPOConfig
    _together = 2
    _scored_by = "accuracy"

    @staticmethod
    def _reader(config: DPOConfig) -> Reader:
        return partial(read_pairs, prompt_column=config.prompt_column)

    def _make_roles(self, gives: Output, agent: Agent | None = None) -> None:
        super()._make_roles(gives)
        self._reference = self._makers.reference().replica if self._keeps_reference() else None

    def _keeps_reference(self) -> bool:
        return self.config.loss not in ("simpo", "orpo")

    def _update(self, examples: Sequence[Example], rate: float | None) -> Record:
        (examples, sequences), tables = self._sequences(examples), {}
        rows = sequences.by_length()
        if self._reference is not None:
            (tables["reference"],) = self._reference.score(
                sequences, ranks=self.runtime.ranks, rows=rows
            )
        numbers = {"pairs": max(1, len(examples))}
        return self._actor.step(self._loss, sequences, [rows], tables, numbers, rate)

    def _loss(self, log_probs: Array, mask: Array, tables: Arrays, numbers: Arrays) -> Loss[Array]:
        """One micro-batch's share of the mean over an update's pairs."""
        config, pairs = self.config, Pairs(self.engine, mask, numbers["pairs"])
        beta = config.beta or (2.0 if config.loss == "simpo" else 0.1)
        smoothing, sums, lengths = config.label_smoothing, pairs.sums(log_probs), pairs.lengths()
        if self._reference is None:
            gains = sums[0] / lengths[0], sums[1] / lengths[1]
        else:
            before = pairs.sums(tables["reference"])
            gains = sums[0] - before[0], sums[1] - before[1]
        if config.loss == "simpo":
            margin = config.simpo_margin
            value = simpo_loss(
                *gains, beta=beta, margin=margin, label_smoothing=smoothing, **pairs.share
            )
        elif config.loss == "orpo":
            value = orpo_loss(*gains, odds_weight=beta, **pairs.share)
        elif config.loss == "ipo":
            value = ipo_loss(
                *sums,
                *before,
                beta=beta,
                chosen_lengths=lengths[0],
                rejected_lengths=lengths[1],
                **pairs.share,
            )
        else:
            robust = config.loss == "robust" and smoothing > 0
            value = dpo_loss(
                *sums, *before, beta=beta, label_smoothing=smoothing, robust=robust, **pairs.share
            )
        shown = {"chosen_log_prob": pairs.mean(sums[0]), "rejected_log_prob": pairs.mean(sums[1])}
        return Loss(value, pairs.metrics(beta * gains[0], beta * gains[1]) | shown)
