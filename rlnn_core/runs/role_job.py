"""Runs of SFT, DPO, reward models and distillation."""

from collections.abc import Callable
from typing import Any, TypeAlias

from rlnn_core.arguments.binding import bind
from rlnn_core.config.model_training import ModelTrainingConfig
from rlnn_core.engine import BaseEngine
from rlnn_core.language.distill import Distill
from rlnn_core.language.dpo import DPO
from rlnn_core.language.reward_model import RewardModel
from rlnn_core.language.role_learner import RoleLearner
from rlnn_core.language.sft import SFT
from rlnn_core.learner import Record
from rlnn_core.runs.model_job import ModelJob, split_as_before

_Learner: TypeAlias = RoleLearner[Any]
_LEARNERS: dict[str, type[_Learner]] = {x.algorithm: x for x in (SFT, DPO, RewardModel, Distill)}
_SCORES = {"loss": "loss", "accuracy": "pair accuracy", "kl": "KL to the teacher"}


class RoleJob(ModelJob[ModelTrainingConfig, _Learner]):
    _shown = ("loss", "accuracy", "margin", "kl", "completion_length", "grad_norm", "lr")

    def __init__(self, algorithm: str, config: ModelTrainingConfig, origin: Record) -> None:
        self._kind = kind = _LEARNERS[algorithm]
        self._read = split_as_before(config, origin, lambda x: kind._read(config, held_out=x))
        super().__init__(algorithm, config, origin, self._read)
        self.lower_is_better = kind._scored_by != "accuracy"

    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> _Learner:
        learner: Callable[..., _Learner] = bind(self._kind, engine)
        return learner(self.config, data=self._read, device=device)

    def describe(self, score: float) -> str:
        return f"Held-out {_SCORES[self._kind._scored_by]}: {score:.3f} (on {self._scored} rows)"
