"""What the learners of language models share: prompts, rewards, evaluation and the loop."""

import logging
import math
import shutil
from abc import abstractmethod
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import ClassVar, Self, TypeVar

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arrays import HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.run import RUN_SETTINGS
from rlnn_core.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    CheckpointError,
    RlnnError,
    RunFolderError,
)
from rlnn_core.language import provenance
from rlnn_core.language.data.examples import Example, Prompt, read_examples
from rlnn_core.language.data.schedule import Plan
from rlnn_core.language.data.tables import Source
from rlnn_core.language.data.task import Task
from rlnn_core.language.model.folder import find_model, is_quantized, longest_sequence, read_config
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.model.tokenizer import HubTokenizer, reply_text
from rlnn_core.language.prompts import require_room, tokenized
from rlnn_core.language.protocols import Tokenizer
from rlnn_core.language.rewards.functions import RewardFunction, TrainerState
from rlnn_core.learner import Callback, Counters, Learner, Notes, Record
from rlnn_core.memory_limit import require_memory
from rlnn_core.runtime.default import start_runtime
from rlnn_core.storage.files import Location, writing
from rlnn_core.storage.state import Stateful

C = TypeVar("C", bound=LanguageConfig)
_GENERATION = "generation_config.json"
_MANY_CUT_IN_TRAINING, _MANY_CUT_IN_EVALUATION = 0.5, 0.1
_BYTES_A_SEQUENCE = 500
"""Its prompt's and its episode's own Python objects, at the least."""
_log = logging.getLogger("rlnn")


class LanguageLearner(Learner[C]):
    """`data`, `eval_data` and `rewards` replace the settings of those names."""

    _structural: ClassVar[tuple[str, ...]] = ("lora", *Plan.ORDER)
    _adjustable = (
        *("learning_rate", "lr_scheduler_type", "warmup_ratio", "steps", "max_updates"),
        *("num_epochs", "eval_samples", "eval_subset_size", "eval_max_new_tokens"),
    )
    _of_runs = (
        *RUN_SETTINGS,
        *("output_dir", "run_name", "logging_steps", "log_jsonl", "save_steps", "eval_steps"),
        "eval_every_updates",
    )
    _asked_total: int | None = None
    """While `learn` runs, its `steps`."""

    def __init__(
        self,
        config: C | None,
        data: Source | Task | None,
        eval_data: Source | None,
        rewards: Sequence[RewardFunction | str] | None,
        tokenizer: Tokenizer | None,
        device: str | None,
        *,
        own_model: bool,
    ) -> None:
        """All that can be wrong with the data is found here, before a model is loaded."""
        self._configure(config)
        config = self.config
        self.runtime = start_runtime(self.engine, device, data_parallel=config.data_parallel)
        self._task = data if isinstance(data, Task) else Task.read(config, data, eval_data, rewards)
        named = config.eval_data if data is None or isinstance(data, Task) else None
        self._draws_held_out = eval_data is None and not named
        if own_model and tokenizer is None and config.model_name == LanguageConfig.model_name:
            raise ArgumentValueError("with your own model, pass tokenizer= or set model_name")
        self._folder = (
            None
            if own_model and tokenizer is not None
            else find_model(config.model_name, revision=config.revision)
        )
        if tokenizer is None:
            tokenizer = HubTokenizer(self._folder, config)  # type: ignore[arg-type]
        elif not isinstance(tokenizer, Tokenizer):
            raise ArgumentTypeError(
                "tokenizer must have stop_ids, encode and decode, or be left out"
            )
        self.tokenizer = tokenizer
        self._tokens = tokenized(self._task.train + self._task.held_out, tokenizer, config)
        self._base = None
        if self._folder is not None and not own_model:
            self._base = provenance.base_fingerprint(self._folder)
            require_room(self._tokens, longest_sequence(read_config(self._folder)), config)
        self._require_room_to_sample()
        self.updates = 0
        self.batch_steps = 0
        """Batches of `batch_size` prompts so far, which the settings call steps."""

    @property
    def steps(self) -> int:
        """Updates so far."""
        return self.updates

    def learn(self, steps: int | None = None, *, callbacks: Sequence[Callback] = ()) -> Self:
        """Train until `steps` updates in all, by default as many as the settings give."""
        self._asked_total = None if steps is None else checks.whole_number("steps", steps)
        try:
            self._learn(self.step, lambda: self.updates >= self._total, callbacks)
        finally:
            self._asked_total = None
        return self

    def step(self) -> Record:
        """One update on the next prompts: sample, score and train. Returns its record."""
        config = self.config
        examples = [self._task.train[index] for index in self._plan.indices(self.updates)]
        rate = self._plan.learning_rate(self.updates, self._total)
        self._name_idle_settings()
        if self.updates >= self._total and config.lr_scheduler_type != "constant":
            self._warn_once(
                "past the plan",
                f"the {config.lr_scheduler_type} schedule ended after {self._total} updates, so "
                f"the learning rate is now {rate:g}; set steps or num_epochs higher, or "
                "lr_scheduler_type='constant'",
            )
        # Drawn for every row and position, so that no way of batching them changes the result.
        shape = len(examples) * config.num_generations, config.max_new_tokens
        uniform = np.random.default_rng([config.seed, 3, self.updates]).random(shape, np.float32)
        metrics = self._round(examples, uniform, rate)
        if metrics.get("unscored") == shape[0]:
            _log.warning("no reward scored any completion of update %d", self.updates + 1)
        if (cut := metrics.get("truncated_fraction", 0)) >= _MANY_CUT_IN_TRAINING:
            self._warn_of_cuts(cut, f"completions of update {self.updates + 1}", "max_new_tokens")
        self.updates += 1
        self.batch_steps += math.ceil(len(examples) / config.batch_size)
        self._require_finite({name: x for name, x in metrics.items() if x is not None})
        counts = {"steps": self.updates, "update": self.updates, "batch_step": self.batch_steps}
        return {**counts, "lr": rate, **metrics}

    def evaluate(self) -> float:
        """Greedy accuracy on the first `eval_samples` of one shuffle of the held-out examples.

        If no reward compares answers, it is the mean reward instead.
        """
        return self._accuracy(self._some(self._task.held_out, self.config.eval_samples, 0))

    def evaluate_on_training(self) -> tuple[int, float]:
        """How many training examples were drawn, afresh at each update, and their accuracy."""
        examples = self._some(self._task.train, self.config.eval_subset_size, self.updates)
        return len(examples), self._accuracy(examples)

    def reply(self, prompts: Sequence[Prompt]) -> list[str]:
        """The greedy reply to each prompt. A chat's last message is dropped if it is a reply."""
        if isinstance(prompts, str):
            raise ArgumentTypeError("prompts must be a list; put the one prompt in brackets")
        examples = read_examples([{"prompt": prompt} for prompt in prompts], "prompts", None, None)
        tokens = tokenized(examples, self.tokenizer, self.config)
        return [
            reply_text(self.tokenizer, ids)
            for ids in self._greedy([tokens[x.key] for x in examples])
        ]

    def export(self, path: Location) -> None:
        """Write the model and its tokenizer as a folder that transformers and mlx-lm load."""
        self.runtime.ranks.first(lambda: self._export(Path(path).absolute()))

    def _export(self, folder: Path) -> None:
        if folder.exists() and not (folder.is_dir() and not any(folder.iterdir())):
            raise ArgumentValueError(f"{folder} already exists; export to a new or empty folder")
        partial = folder.with_name(f".{folder.name}.partial")
        with writing(folder):
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir(parents=True)
            try:
                self._export_model(partial)
                if isinstance(self.tokenizer, HubTokenizer):
                    self.tokenizer.save(partial)
                if self._folder is not None and (self._folder / _GENERATION).exists():
                    shutil.copyfile(self._folder / _GENERATION, partial / _GENERATION)
                partial.replace(folder)
            except (RlnnError, OSError):
                raise
            except Exception as error:  # Each library reports a full disk with a type of its own.
                raise RunFolderError(f"cannot write {folder}: {error}") from error
            finally:
                shutil.rmtree(partial, ignore_errors=True)

    def load(self, path: Location, *, replay: bool = True) -> Notes:
        """As for every learner. The rows that the checkpoint held out are held out again."""
        about, config = self._opened(path).about, self.config
        if message := provenance.changed_base(path, about, self._base):
            if self._in_a_run or self._relies_on_base():
                raise CheckpointError(message)
            _log.warning("%s", message)
        notes = super().load(path, replay=replay)
        before = provenance.held_out_before(about, config.seed, config.eval_fraction)
        if before is not None and self._draws_held_out:
            self._task = provenance.holding_out(self._task, before)
        if reward := provenance.reward_before(about, self._task):
            now = self._task.rewards.automatic
            _log.warning(
                "%s was judged by %s, and not %s; set rewards to keep it", path, reward, now
            )
        if about.get("data") != self._task.fingerprint():
            provenance.report_changed_data(path, before, [x.digest for x in self._task.held_out])
        return notes

    @abstractmethod
    def close(self) -> None:
        """Release any workers."""

    @abstractmethod
    def _round(self, examples: Sequence[Example], uniform: HostArray, rate: float) -> Record: ...

    @abstractmethod
    def _greedy(self, prompts: Sequence[Tokens]) -> list[list[int]]: ...

    @abstractmethod
    def _judged(self, examples: Sequence[Example], replies: Sequence[Tokens]) -> float: ...

    @abstractmethod
    def _export_model(self, folder: Path) -> None: ...

    @property
    def _plan(self) -> Plan:
        return Plan(self.config, len(self._task.train))

    @property
    def _total(self) -> int:
        return self._plan.total if self._asked_total is None else self._asked_total

    def _parts(self) -> dict[str, Stateful]:
        return {"counters": Counters(updates=self, batch_steps=self)}

    def _about(self) -> dict[str, object]:
        return {
            **super()._about(),
            "base": self._base,
            "commit": self._folder and provenance.hub_commit(self._folder),
            "data": self._task.fingerprint(),
            "judge": self._task.rewards.judge,
            "held_out": [x.digest for x in self._task.held_out],
        }

    def _relies_on_base(self) -> bool:
        """Whether any of its weights outlast a load: under adapters, or as the reference."""
        quantized = self._folder is not None and is_quantized(read_config(self._folder))
        return bool(self.config.lora.rank or self.config.kl_coeff or quantized)

    def _trainer_state(self) -> TrainerState:
        return TrainerState(self.updates, self._total)

    def _accuracy(self, examples: Sequence[Example]) -> float:
        # Like lengths share a batch, and so less padding.
        examples = sorted(examples, key=lambda example: len(self._tokens[example.key]))
        replies = self._greedy([self._tokens[example.key] for example in examples])
        if (cut := self._share_cut(replies)) >= _MANY_CUT_IN_EVALUATION:
            self._warn_of_cuts(cut, "replies in evaluation", "eval_max_new_tokens")
        return self._judged(examples, replies)

    def _share_cut(self, replies: Sequence[Tokens]) -> float:
        stops = self.tokenizer.stop_ids
        return fmean(len(reply) > 0 and reply[-1] not in stops for reply in replies)

    def _warn_of_cuts(self, share: float, what: str, setting: str) -> None:
        limit = f"{setting}={getattr(self.config, setting)}"
        self._warn_once(
            setting, f"{share:.0%} of the {what} were cut at {limit}, and scored unfinished"
        )

    def _require_room_to_sample(self) -> None:
        config = self.config
        prompts = min(len(self._task.train), config.batch_size * config.gradient_accumulation_steps)
        require_memory(
            prompts * config.num_generations * (_BYTES_A_SEQUENCE + 4 * config.max_new_tokens),
            f"num_generations={config.num_generations} with max_new_tokens="
            f"{config.max_new_tokens}, for an update's {prompts} prompts,",
        )

    def _some(self, examples: Sequence[Example], count: int, draw: int) -> list[Example]:
        order = np.random.default_rng([self.config.seed, 4, draw]).permutation(len(examples))
        return [examples[index] for index in order[: count or None]]
