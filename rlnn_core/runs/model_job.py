"""What the runs of all learners of language models share."""

import logging
import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, TypeVar

from tqdm import tqdm

from rlnn_core.config.model_training import ModelTrainingConfig
from rlnn_core.config.references import anchored, anchored_function
from rlnn_core.errors import ConfigError, DataError
from rlnn_core.language.data.schedule import Plan
from rlnn_core.language.data.task import ADDITION, Examples
from rlnn_core.language.model_learner import ModelLearner
from rlnn_core.language.provenance import held_out_before
from rlnn_core.learner import Record
from rlnn_core.runs.job import Job, crossed
from rlnn_core.runs.samples import chosen
from rlnn_core.runs.terminal import TERMINAL
from rlnn_core.storage.files import writing

C = TypeVar("C", bound=ModelTrainingConfig)
L = TypeVar("L", bound=ModelLearner[Any, Any])
T = TypeVar("T", bound=Examples)

MODEL, ADAPTER = "model", "adapter"
_WEIGHTS = re.compile(r"(model(-\d+-of-\d+)?|adapter_model|adapters)\.safetensors(\.index\.json)?")
_PATHS = ("data", "eval_data", "model_name", "reward_model", "teacher_name")
_FUNCTIONS = ("rewards", "callbacks", "tools")
_log = logging.getLogger("rlnn")


class ModelJob(Job[C, L]):
    unit = "update"
    identity = ("seed",)
    scoring: tuple[str, ...] = ("data", "eval_data", "eval_fraction", "eval_samples")
    _shown: ClassVar[tuple[str, ...]]
    """The metrics in a line on the terminal."""

    def __init__(self, algorithm: str, config: C, origin: Record, examples: Examples) -> None:
        super().__init__(algorithm, _anchored(config), origin)
        self.seed, self._held_out = config.seed, len(examples.held_out)
        self.splitting = () if config.eval_data else ("seed", "eval_fraction")
        _check_base(self.config, origin)
        self.task = Path(config.data).name if config.data else ADDITION
        self.total = Plan(config, len(examples.train)).total
        if config.steps and (config.max_updates or config.num_epochs > 1):
            _log.warning(
                "steps=%d is the total, whatever max_updates and num_epochs say", self.total
            )
        self._batch_steps = (0, 0)
        """Before and after the latest update."""

    @property
    def _scored(self) -> int:
        return min(self._held_out, self.config.eval_samples or self._held_out)

    def begin(self, learner: L) -> None:
        self._batch_steps = (learner.batch_steps, learner.batch_steps)

    def score(self, learner: L) -> float:
        return learner.evaluate()

    def score_details(self) -> Record:
        """More for the log, of the latest score."""
        return {}

    def logged(self, learner: L, record: Record, previous_steps: int) -> tuple[list[Record], str]:
        config, line = self.config, dict(record)
        self._batch_steps = passed = (self._batch_steps[1], learner.batch_steps)
        if crossed(config.logging_steps, *passed):
            shown = ", ".join(
                f"{k} {record[k]:.4g}" for k in self._shown if record.get(k) is not None
            )
            tqdm.write(f"update {learner.steps}, step {learner.batch_steps}: {shown}", TERMINAL.out)
        if crossed(config.eval_steps, *passed):
            line["score"] = score = self.score(learner)
            line |= self.score_details()
            tqdm.write(self.describe(score), TERMINAL.out)
        return [line], ""

    def samples(self, learner: L) -> list[Record]:
        return chosen(getattr(learner, "samples", []), getattr(self.config, "log_samples", 0))

    def merit(self, record: Record) -> tuple[str, float] | None:
        """Without scores along the way, the best would only be a copy of the last."""
        ranked = (
            record.get("score") is not None and 0 < self.config.eval_steps <= self._batch_steps[1]
        )
        return ("score", record["score"]) if ranked else None

    def checkpoint_due(self, learner: L, previous_steps: int) -> bool:
        return crossed(self.config.save_steps, *self._batch_steps)

    def checkpoint_number(self, learner: L) -> int:
        return learner.batch_steps

    def export(self, learner: L, folder: Path) -> None:
        has_adapters = learner._start.has_adapters
        if has_adapters:
            _export(learner, folder / ADAPTER)
        if self.config.export_merged or not has_adapters:
            _export(learner, folder / MODEL)

    def default_folder(self) -> Path:
        return Path(self.config.output_dir, self.config.run_name).expanduser()

    def keeps_log(self) -> bool:
        return self.config.log_jsonl


def split_as_before(
    config: ModelTrainingConfig, origin: Record, read: Callable[[Collection[str] | None], T]
) -> T:
    """With the held-out rows that the run began with."""
    if (digests := held_out_before(origin, config.seed, config.eval_fraction)) is not None:
        # Other data altogether has none of them, as the load will say. A bad file fails again.
        with suppress(DataError):
            return read(digests)
    return read(None)


def _export(learner: ModelLearner[Any, Any], target: Path) -> None:
    fresh = target.with_name(f".{target.name}.new")

    def replace_it() -> None:
        with writing(target):
            _move_into(target, fresh)

    learner.runtime.ranks.first(lambda: shutil.rmtree(fresh, ignore_errors=True))
    learner.export(fresh, adapter=target.name == ADAPTER)
    learner.runtime.ranks.first(replace_it)


def _check_base(config: ModelTrainingConfig, origin: Record) -> None:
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


def _anchored(config: C) -> C:
    own = vars(config)
    changes: dict[str, Any] = {name: anchored(own[name]) for name in _PATHS if name in own}
    changes |= {key: tuple(map(anchored_function, own[key])) for key in _FUNCTIONS if key in own}
    if folder := own.get("sampler_folder"):
        changes["sampler_folder"] = str(Path(folder).expanduser().absolute())
    if factory := own.get("environment_factory"):
        changes["environment_factory"] = anchored_function(factory)
    if (config.chat_template or "").endswith(".jinja"):
        changes["chat_template"] = anchored(config.chat_template)
    return replace(config, **changes)
