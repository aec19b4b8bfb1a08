"""A learner that trains one model in this process, with no graph and no rewards."""

import math
from abc import abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TypeVar

from rlnn_core.arguments import checks
from rlnn_core.arrays import HostArray
from rlnn_core.config.model_training import ModelTrainingConfig
from rlnn_core.language.agents.agent import Agent
from rlnn_core.language.data.examples import Prompt
from rlnn_core.language.data.tables import Source
from rlnn_core.language.data.task import Examples
from rlnn_core.language.model.forward import Output
from rlnn_core.language.model.memory_estimate import advising
from rlnn_core.language.model_learner import ModelLearner
from rlnn_core.language.model_makers import ModelMakers
from rlnn_core.learner import Record
from rlnn_core.runtime.contract import Module
from rlnn_core.storage.state import Stateful

C = TypeVar("C", bound=ModelTrainingConfig)


class RoleLearner(ModelLearner[C, Examples]):
    _scored_by = "loss"
    """The held-out metric that `evaluate` gives."""

    @property
    def model(self) -> Module:
        """The native module that trains."""
        return self._actor.module()

    def evaluate(self) -> float:
        """The held-out loss, the share of pairs that are ranked rightly, or the KL to a teacher.

        It is taken on the first `eval_samples` of one shuffle of the held-out rows.
        """
        with advising(self._footprint):
            return float(self._held_out_metrics().get(self._scored_by, 0.0))

    def reply(self, prompts: Sequence[Prompt], *, max_new_tokens: int = 128) -> list[str]:
        """The greedy reply to each prompt. A chat's last message is dropped if it is a reply."""
        most = checks.whole_number("max_new_tokens", max_new_tokens, least=1)
        return self._texts(self._actor.complete(self._tokens_of(self._prompts(prompts)), most))

    def weights(self) -> dict[str, HostArray]:
        """A copy of the weights that train, under the same names on every backend."""
        return self._actor.weights()

    @classmethod
    @abstractmethod
    def _read(
        cls,
        config: C,
        data: Source | None = None,
        eval_data: Source | None = None,
        held_out: Collection[str] | None = None,
    ) -> Examples: ...

    @abstractmethod
    def _held_out_metrics(self) -> Record: ...

    def _make_roles(self, gives: Output, agent: Agent | None = None) -> None:
        start, runtime = self._start, self.runtime
        self._makers = ModelMakers(
            self.engine.name,
            runtime.device,
            self._language,
            start.origin,
            self.tokenizer,
            start.model,
            agent=agent,
            freezes_padding=getattr(self.config, "preset", None) == "trl",
            longest_row=start.longest_row or math.inf,
        )
        self._actor = self._makers.giving(gives)

    def _export_model(self, folder: Path) -> None:
        self._actor.export(folder, self.config.export_dtype)

    def _parts(self) -> dict[str, Stateful]:
        return {**super()._parts(), "actor": self._actor}
