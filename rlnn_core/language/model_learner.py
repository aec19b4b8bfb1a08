"""What every learner of language models has: a model, rows, a plan, checkpoints and an export."""

import logging
import math
from abc import abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, Generic, Self, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig, as_language_config
from rlnn_core.config.model_training import ModelTrainingConfig
from rlnn_core.config.run import RUN_SETTINGS
from rlnn_core.config.sources import merge
from rlnn_core.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    CheckpointError,
    ConfigError,
    require_extra,
)
from rlnn_core.interruption import INTERRUPTION
from rlnn_core.language import provenance
from rlnn_core.language.data.examples import Example, Prompt, read_examples
from rlnn_core.language.data.schedule import Plan
from rlnn_core.language.data.task import Examples
from rlnn_core.language.model.memory_estimate import Footprint, Work, advising, estimate
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.model.start import Start
from rlnn_core.language.model.tokenizer import reply_text
from rlnn_core.language.prompts import tokenized
from rlnn_core.learner import Callback, Counters, Learner, Notes, Record
from rlnn_core.memory_limit import share_gpus
from rlnn_core.runtime.contract import Module
from rlnn_core.runtime.default import start_runtime
from rlnn_core.runtime.large import Sharded
from rlnn_core.storage.files import Location
from rlnn_core.storage.state import Stateful

C = TypeVar("C", bound=ModelTrainingConfig)
T = TypeVar("T", bound=Examples)
_SHOWN = ("loss", "reward_mean", "accuracy")
_log = logging.getLogger("rlnn")


class ModelLearner(Learner[C], Generic[C, T]):
    """Its settings are a `C`, and its training and held-out rows a `T`."""

    _structural: ClassVar[tuple[str, ...]] = ("lora", *Plan.ORDER)
    _adjustable: ClassVar[tuple[str, ...]] = (
        *("learning_rate", "lr_scheduler_type", "warmup_ratio", "steps", "max_updates"),
        *("num_epochs", "eval_samples", "export_dtype", "adapter_format"),
    )
    _of_runs: ClassVar[tuple[str, ...]] = (
        *RUN_SETTINGS,
        *("output_dir", "run_name", "logging_steps", "log_jsonl", "save_steps", "eval_steps"),
        "export_merged",
    )
    _asked_total: int | None = None
    """While `learn` runs, its `steps`."""
    _task: T
    _footprint: Footprint | None = None

    def __init__(self, config: C | None, device: str | None, **given: object) -> None:
        """`given` are the parts that the user may have passed, which a checkpoint cannot hold."""
        self._configure(config)
        config, data = self.config, given["data"]
        if getattr(config, "executor", None) == "ray":
            share_gpus()
        self.runtime = start_runtime(
            self.engine, device, data_parallel=config.data_parallel, shard=config.shard
        )
        if config.shard and self.runtime.compiles and not config.use_compile:
            raise ConfigError(f"on {self.engine.name}, shard needs use_compile")
        if config.shard and not isinstance(self.runtime, Sharded):
            _log.warning("shard=true, but there is only one device to hold the model")
        self._own = [k for k, x in given.items() if x is not None and not isinstance(x, Examples)]
        named = config.eval_data if data is None or isinstance(data, Examples) else None
        self._draws_held_out = given["eval_data"] is None and not named

    @classmethod
    def from_checkpoint(cls, path: Location, **options: Any) -> Self:
        """A learner with a checkpoint's settings and state. `options` go to the constructor.

        Pass again what was first given in Python, and not as a setting: data, rewards or a model.
        """
        about = cls._opened(path).about
        if missing := [name for name in about.get("own", ()) if name not in options]:
            raise ArgumentValueError(
                f"{path} was made with your own {missing[0]}; pass {missing[0]}="
            )
        stored = {k: x for k, x in about.get("config", {}).items() if k not in cls._of_runs}
        options.setdefault("config", merge(cls._config_type(), stored, nulls=True))
        learner = cls(**options)
        learner.load(path)
        return learner

    @property
    def steps(self) -> int:
        """Updates so far."""
        return self.updates

    def learn(
        self,
        steps: int | None = None,
        *,
        callbacks: Sequence[Callback] = (),
        progress: bool | None = None,
    ) -> Self:
        """Train until `steps` updates in all, by default as many as the settings give.

        `progress` shows a bar. By default there is one in a terminal or a notebook.
        """
        require_extra("train", "tqdm")
        from tqdm.auto import tqdm

        self._asked_total = None if steps is None else checks.whole_number("steps", steps)
        hidden = None if progress is None else not checks.switch("progress", progress)
        hidden = True if self._in_a_run or self.runtime.ranks.rank else hidden
        bar = tqdm(total=self._total, initial=self.updates, unit="update", disable=hidden)

        def show(_: object, record: Record) -> None:
            shown = {name: record[name] for name in _SHOWN if record.get(name) is not None}
            bar.set_postfix(shown, refresh=False)
            bar.update()

        try:
            self._learn(self.step, lambda: self.updates >= self._total, [*callbacks, show])
        finally:
            self._asked_total = None
            bar.close()
        return self

    def step(self) -> Record:
        """One update on the next rows. Returns its record."""
        config = self.config
        examples = self._examples_of(self.updates)
        rate = self._plan.learning_rate(self.updates, self._total)
        self._name_idle_settings()
        if self.updates >= self._total and config.lr_scheduler_type != "constant":
            self._warn_once(
                "past the plan",
                f"the {config.lr_scheduler_type} schedule ended after {self._total} updates, so "
                f"the learning rate is now {rate:g}; set steps or num_epochs higher, or "
                "lr_scheduler_type='constant'",
            )
        with advising(self._footprint), INTERRUPTION.update():
            metrics = self._update(examples, rate)
        self.updates += 1
        self.batch_steps += math.ceil(len(examples) / config.batch_size)
        self._require_finite({name: x for name, x in metrics.items() if x is not None})
        counts = {"steps": self.updates, "update": self.updates, "batch_step": self.batch_steps}
        return {**counts, "lr": rate, **metrics}

    @abstractmethod
    def evaluate(self) -> float: ...

    def export(self, path: Location, *, adapter: bool = False) -> None:
        """Write the model and its tokenizer as a folder that transformers and mlx-lm load.

        With `adapter`, write only the LoRA weights, as a folder that `adapter_format` loads.
        """
        folder, adapter = Path(path).absolute(), checks.switch("adapter", adapter)

        def write(into: Path) -> None:
            if not adapter:
                self._export_model(into)
            elif (weights := self.weights()) and self.runtime.ranks.rank == 0:
                self._start.write_adapter(weights, into, self.config.adapter_format)

        with advising(self._footprint):
            self._start.export(folder, write)

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        """As for every learner. The rows that the checkpoint held out are held out again."""
        about, config = self._opened(path).about, self.config
        if message := provenance.changed_base(path, about, self._start.fingerprint):
            if self._in_a_run or self._start.has_adapters or self._keeps_reference():
                raise CheckpointError(message)
            _log.warning("%s", message)
        with advising(self._footprint):
            notes = super().load(path, replay=replay)
        before = provenance.held_out_before(about, config.seed, config.eval_fraction)
        if before is not None and self._draws_held_out:
            self._task = self._task.holding_out(before)
        if about.get("data") != self._task.fingerprint():
            provenance.report_changed_data(path, before, [x.digest for x in self._task.held_out])
        return notes

    @abstractmethod
    def weights(self) -> dict[str, HostArray]: ...

    def close(self) -> None:
        """Release any workers."""

    @abstractmethod
    def _update(self, examples: Sequence[Example], rate: float) -> Record: ...

    @abstractmethod
    def _export_model(self, folder: Path) -> None:
        """Called on every rank."""

    def _keeps_reference(self) -> bool:
        """Whether the starting weights outlast a load."""
        return False

    def _open(
        self,
        model: Module | None,
        tokenizer: object,
        *,
        learns_template: bool = False,
        **settings: Any,
    ) -> LanguageConfig:
        """Find the model and its tokenizer, which `settings` are for, and be at step 0."""
        self._language = as_language_config(self.config, **settings)
        self._start = Start(self.runtime, self._language, model, tokenizer, learns_template)
        self.tokenizer = self._start.tokenizer
        self.updates = 0
        self.batch_steps = 0
        """Batches of `batch_size` prompts so far, which the settings call steps."""
        return self._language

    def _loading(self, work: Work) -> AbstractContextManager[None]:
        """Says what memory will be needed, before the models are loaded within this."""
        origin = self._start.origin if self._start.model is None else None
        self._footprint = estimate(self.runtime, origin, self._language, work)
        return advising(self._footprint)

    def _examples_of(self, update: int) -> list[Example]:
        return [self._task.train[index] for index in self._plan.indices(update)]

    def _prompts(self, prompts: Sequence[Prompt]) -> list[Example]:
        if isinstance(prompts, str):
            raise ArgumentTypeError("prompts must be a list; put the one prompt in brackets")
        return read_examples([{"prompt": prompt} for prompt in prompts], "prompts", None, None)

    def _tokens_of(self, examples: Sequence[Example]) -> list[Tokens]:
        tokens = tokenized(examples, self.tokenizer, self._language)
        return [tokens[example.key] for example in examples]

    def _texts(self, replies: Sequence[Tokens]) -> list[str]:
        return [reply_text(self.tokenizer, token_ids) for token_ids in replies]

    @property
    def _plan(self) -> Plan:
        return Plan(self.config, len(self._task.train))

    @property
    def _total(self) -> int:
        return self._plan.total if self._asked_total is None else self._asked_total

    def _parts(self) -> dict[str, Stateful]:
        return {"counters": Counters(updates=self, batch_steps=self)}

    def _about(self) -> dict[str, object]:
        origin = self._start.origin
        return {
            **super()._about(),
            "base": self._start.fingerprint,
            "commit": origin and provenance.hub_commit(origin.adapter_folder or origin.folder),
            "data": self._task.fingerprint(),
            "held_out": [x.digest for x in self._task.held_out],
            "own": self._own,
        }

    def _some(self, examples: Sequence[Example], count: int, *draw: int) -> list[Example]:
        order = np.random.default_rng([self.config.seed, 4, *draw]).permutation(len(examples))
        return [examples[index] for index in order[: count or None]]
