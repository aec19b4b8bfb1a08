"""Runs of the learners of language models from rewards."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import TypeAlias

from rlnn_core.arguments.binding import bind
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.config.language import LanguageConfig
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import DataError
from rlnn_core.language.agents.toolkit import Toolkit
from rlnn_core.language.data.task import Task
from rlnn_core.language.grpo import GRPO
from rlnn_core.language.language_learner import LanguageLearner
from rlnn_core.language.provenance import reward_before
from rlnn_core.language.rewards.weighted import Rewards
from rlnn_core.language.token_ppo import TokenPPO
from rlnn_core.learner import Record
from rlnn_core.runs.job import crossed
from rlnn_core.runs.model_job import ModelJob, split_as_before
from rlnn_core.runs.terminal import TERMINAL

_Learner: TypeAlias = LanguageLearner[LanguageConfig]
_LEARNERS = {learner.algorithm: learner for learner in (GRPO, TokenPPO)}


class LanguageJob(ModelJob[LanguageConfig, _Learner]):
    scoring = (*ModelJob.scoring, "rewards", "reward_weights", "eval_generations")
    _shown = ("loss", "reward_mean", "completion_length", "turns", "grad_norm", "lr")

    def __init__(self, algorithm: str, config: LanguageConfig, origin: Record) -> None:
        self._read, self._passed = _task(config, origin), dict[str, float]()
        super().__init__(algorithm, config, origin, self._read)
        if self._read.toolkit.kinds and not config.data:
            self.task = str(config.environment_factory).rpartition(":")[2]

    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> _Learner:
        config = self.config
        if not training:
            config = replace(config, executor="local", ray_address=None, ray_gpus=0.0)
            usual = LanguageConfig.sampler_timeout
            config = replace(config, sampler_url=None, sampler_folder=None, sampler_timeout=usual)
        if not training and isinstance(config, GRPOConfig):
            config = replace(
                config, kl_coeff=0.0, quantize_for_rollouts=False, use_compile=config.shard
            )
        learner: Callable[..., _Learner] = bind(_LEARNERS[self.algorithm], engine)
        return learner(config, data=self._read, device=device)

    def begin(self, learner: _Learner) -> None:
        super().begin(learner)
        print(f"Rewards: {', '.join(self._read.rewards.names)}", file=TERMINAL.out)

    def score(self, learner: _Learner) -> float:
        if not (k := self.config.eval_generations):
            return learner.evaluate()
        self._passed = learner.evaluate_sampled(k)
        return self._passed.pop(f"mean@{k}")

    def score_details(self) -> Record:
        return self._passed

    def details(self, learner: _Learner) -> dict[str, object]:
        return {**self._passed}

    def describe(self, score: float) -> str:
        kind, k = "accuracy" if self._read.rewards.judge else "reward", self.config.eval_generations
        passed = "".join(f"mean@{k}; {name} {x:.3f}; " for name, x in self._passed.items())
        return f"Held-out {kind}: {score:.3f} ({passed}on {self._scored} prompts)"

    def logged(
        self, learner: _Learner, record: Record, previous_steps: int
    ) -> tuple[list[Record], str]:
        lines, caption = super().logged(learner, record, previous_steps)
        if crossed(self.config.eval_every_updates, previous_steps, learner.steps):
            size, accuracy = learner.evaluate_on_training()
            lines.append(
                {"steps": learner.steps, "update": learner.steps, "em_subset": size, "em": accuracy}
            )
        return lines, caption


def _task(config: LanguageConfig, origin: Record) -> Task:
    """With the held-out rows and the reward that the run began with."""
    toolkit = Toolkit(config)
    task = split_as_before(config, origin, lambda x: Task.read(config, held_out=x, toolkit=toolkit))
    if reward := reward_before(origin, task):
        with suppress(DataError):  # Other data may not suit it, as the load will say.
            return replace(task, rewards=Rewards(config, task.train + task.held_out, [reward]))
    return task
