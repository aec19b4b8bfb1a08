"""Runs of the learners of language models."""

import logging
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TypeAlias

from tqdm import tqdm

from rlnn_core.arguments.binding import bind
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.references import anchored, anchored_function
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ConfigError, DataError
from rlnn_core.language.data.schedule import Plan
from rlnn_core.language.data.task import ADDITION, Task
from rlnn_core.language.grpo import GRPO
from rlnn_core.language.language_learner import LanguageLearner
from rlnn_core.language.provenance import held_out_before, reward_before
from rlnn_core.language.rewards.weighted import Rewards
from rlnn_core.language.token_ppo import TokenPPO
from rlnn_core.learner import Record
from rlnn_core.runs.job import Job, crossed
from rlnn_core.runs.terminal import TERMINAL
from rlnn_core.storage.files import writing

MODEL = "model"
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_Learner: TypeAlias = LanguageLearner[LanguageConfig]
_LEARNERS = {learner.algorithm: learner for learner in (GRPO, TokenPPO)}
_log = logging.getLogger("rlnn")
_SHOWN = ("loss", "reward_mean", "completion_length", "grad_norm", "lr")


class LanguageJob(Job[LanguageConfig, _Learner]):
    unit = "update"
    identity = ("seed",)

    def __init__(self, algorithm: str, config: LanguageConfig, origin: Record) -> None:
        super().__init__(algorithm, _anchored(config), origin)
        self.seed = config.seed
        self.splitting = () if config.eval_data else ("seed", "eval_fraction")
        self._read = _task(config, origin)
        _check_base(self.config, origin)
        self.task = Path(config.data).name if config.data else ADDITION
        self.total = Plan(config, len(self._read.train)).total
        if config.steps and (config.max_updates or config.num_epochs > 1):
            _log.warning(
                "steps=%d is the total, whatever max_updates and num_epochs say", self.total
            )
        self._batch_steps = (0, 0)
        """Before and after the latest update."""

    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> _Learner:
        config = self.config
        if not training:
            config = replace(config, executor="local", ray_address=None, ray_gpus=0.0)
        if not training and isinstance(config, GRPOConfig):
            config = replace(config, kl_coeff=0.0, quantize_for_rollouts=False, use_compile=False)
        learner: Callable[..., _Learner] = bind(_LEARNERS[self.algorithm], engine)
        return learner(config, data=self._read, device=device)

    def begin(self, learner: _Learner) -> None:
        self._batch_steps = (learner.batch_steps, learner.batch_steps)
        print(f"Rewards: {', '.join(self._read.rewards.names)}", file=TERMINAL.out)

    def score(self, learner: _Learner) -> float:
        return learner.evaluate()

    def describe(self, score: float) -> str:
        held_out, judge = len(self._read.held_out), self._read.rewards.judge
        count = min(held_out, self.config.eval_samples or held_out)
        return f"Held-out {'accuracy' if judge else 'reward'}: {score:.3f} (on {count} prompts)"

    def logged(
        self, learner: _Learner, record: Record, previous_steps: int
    ) -> tuple[list[Record], str]:
        config, lines = self.config, [dict(record)]
        self._batch_steps = passed = (self._batch_steps[1], learner.batch_steps)
        if crossed(config.logging_steps, *passed):
            shown = ", ".join(f"{k} {record[k]:.4g}" for k in _SHOWN if record.get(k) is not None)
            tqdm.write(f"update {learner.steps}, step {learner.batch_steps}: {shown}", TERMINAL.out)
        if crossed(config.eval_steps, *passed):
            lines[0]["score"] = score = self.score(learner)
            tqdm.write(self.describe(score), TERMINAL.out)
        if crossed(config.eval_every_updates, previous_steps, learner.steps):
            size, accuracy = learner.evaluate_on_training()
            lines.append(
                {"steps": learner.steps, "update": learner.steps, "em_subset": size, "em": accuracy}
            )
        return lines, ""

    def checkpoint_due(self, learner: _Learner, previous_steps: int) -> bool:
        return crossed(self.config.save_steps, *self._batch_steps)

    def checkpoint_number(self, learner: _Learner) -> int:
        return learner.batch_steps

    def export(self, learner: _Learner, folder: Path) -> None:
        fresh = folder / f".{MODEL}.new"

        def replace_model() -> None:
            with writing(folder / MODEL):
                _move_into(folder / MODEL, fresh)

        learner.runtime.ranks.first(lambda: shutil.rmtree(fresh, ignore_errors=True))
        learner.export(fresh)
        learner.runtime.ranks.first(replace_model)

    def default_folder(self) -> Path:
        return Path(self.config.output_dir, self.config.run_name).expanduser()

    def keeps_log(self) -> bool:
        return self.config.log_jsonl


def _task(config: LanguageConfig, origin: Record) -> Task:
    """With the held-out rows and the reward that the run began with."""
    task = _split_as_before(config, origin)
    if reward := reward_before(origin, task):
        with suppress(DataError):  # Other data may not suit it, as the load will say.
            return replace(task, rewards=Rewards(config, task.train + task.held_out, [reward]))
    return task


def _split_as_before(config: LanguageConfig, origin: Record) -> Task:
    if (digests := held_out_before(origin, config.seed, config.eval_fraction)) is not None:
        # Other data altogether has none of them, as the load will say. A bad file fails again.
        with suppress(DataError):
            return Task.read(config, held_out=digests)
    return Task.read(config)


def _check_base(config: LanguageConfig, origin: Record) -> None:
    """The load compares the weights, if the checkpoint has a record of them."""
    was = origin.get("config", {}).get("model_name", config.model_name)
    if origin and Path(config.model_name).is_absolute() and not Path(config.model_name).exists():
        raise ConfigError(
            f"the run's base model is no longer in {config.model_name}; if it has moved, add "
            "model_name=ITS/FOLDER"
        )
    if origin and not origin.get("base") and config.model_name != was:
        _log.warning(
            "this run has no record of its base's weights; make sure that they are %s's", was
        )


def _move_into(model: Path, fresh: Path) -> None:
    """Users' own files there stay. Weights go first and come last, so that none are ever mixed."""
    model.mkdir(exist_ok=True)
    for old in model.iterdir():
        if _WEIGHTS.fullmatch(old.name):
            old.unlink()
    for new in sorted(fresh.iterdir(), key=lambda path: bool(_WEIGHTS.fullmatch(path.name))):
        if new.is_dir():
            shutil.copytree(new, model / new.name, dirs_exist_ok=True)
        else:
            shutil.move(new, model / new.name)
    shutil.rmtree(fresh)


def _anchored(config: LanguageConfig) -> LanguageConfig:
    paths = {
        name: anchored(getattr(config, name))
        for name in ("data", "eval_data", "model_name", "reward_model")
    }
    functions = {
        key: tuple(map(anchored_function, getattr(config, key))) for key in ("rewards", "callbacks")
    }
    return replace(config, **paths, **functions)  # type: ignore[arg-type]
