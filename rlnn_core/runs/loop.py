"""A learner's training with all that surrounds it: progress, log, checkpoints and summary."""

import shlex
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Generic

from tqdm import tqdm

from rlnn_core.errors import DivergedError, RewardError, WorkerError
from rlnn_core.learner import Callback, Record
from rlnn_core.ranks import Ranks
from rlnn_core.runs.job import C, Job, L
from rlnn_core.runs.log import Log
from rlnn_core.runs.run_folder import CONFIG, LOG, SUMMARY, RunFolder
from rlnn_core.runs.signals import stopping_gently
from rlnn_core.runs.terminal import TERMINAL

_KILLED_BY_SIGNAL = 128


class Loop(Generic[C, L]):
    def __init__(
        self,
        job: Job[C, L],
        learner: L,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        notes: Record,
    ) -> None:
        self._job, self._learner, self._folder, self._callbacks = job, learner, folder, callbacks
        self._ranks: Ranks = learner.runtime.ranks
        self._seconds: float = notes.get("train_seconds", 0.0)
        self._initial_score: float | None = notes.get("initial_score")
        self._logged_steps, self._clock = learner.steps, 0.0
        self._saved_steps = learner.steps if notes else None

    def run(self) -> int:
        """Returns the exit status."""
        job, learner, path = self._job, self._learner, self._folder.path
        engine, resumed = learner.engine, f", from {job.unit} {learner.steps}" * (learner.steps > 0)
        print(
            f"{job.algorithm.upper()} on {job.task} with {engine.name} {engine.version()} on "
            f"{job.config.device}, in {path}{resumed}",
            file=TERMINAL.out,
        )
        if self._initial_score is None:
            trained = job.prepare(learner)
            self._initial_score = job.score(learner)
            if trained:
                self._save()
        resume = f"go on with rlnn resume {shlex.quote(str(path))}"
        try:
            with stopping_gently(learner.stop) as signals:
                self._learn()
                self._save()
        except (DivergedError, WorkerError) as error:
            kept = self._folder.checkpoints()
            last = f"The last good checkpoint is {kept[-1]}" if kept else "Nothing was saved yet"
            raise type(error)(f"{error}. {last}") from error
        except RewardError as error:  # It comes before an update, so the weights are sound.
            self._save()
            raise RewardError(f"{error}. The run is saved: mend that, and {resume}") from error
        if signals := max(self._ranks.gather(signals)):
            print(
                f"rlnn: saved at {job.unit} {learner.steps}; {resume}",
                file=TERMINAL.err,
            )
            return _KILLED_BY_SIGNAL + signals[0]
        job.export(learner, path)
        self._summarise(job.score(learner))
        return 0

    def _learn(self) -> None:
        job, learner, path = self._job, self._learner, self._folder.path
        writes = self._ranks.rank == 0
        board = path / "tensorboard" if job.config.tensorboard and writes else None
        log = Log(path / LOG if job.keeps_log() and writes else None, board, learner.steps)
        job.begin(learner)
        done = min(learner.steps, job.total)
        bar = tqdm(
            total=job.total,
            initial=done,
            unit=job.unit,
            mininterval=0.5,
            dynamic_ncols=True,
            file=TERMINAL.err,
        )

        def on_record(_: object, record: Record) -> None:
            self._seconds += time.perf_counter() - self._clock
            for callback in self._callbacks:
                callback(learner, record)
            before, self._logged_steps = self._logged_steps, learner.steps
            lines, caption = job.logged(learner, record, before)
            for line in lines:
                log.write({**line, "seconds": round(self._seconds, 3)})
            bar.set_postfix_str(caption, refresh=False)
            bar.update(min(learner.steps, job.total) - bar.n)
            if job.checkpoint_due(learner, before):
                self._save()
            self._clock = time.perf_counter()

        with closing(log), bar:
            self._clock = time.perf_counter()
            job.learn(learner, [on_record])

    def _save(self) -> None:
        """The folder takes on a resume's settings only now that they have trained without fault."""
        job, learner, folder = self._job, self._learner, self._folder
        if is_new := learner.steps != self._saved_steps:
            notes = {"train_seconds": self._seconds, "initial_score": self._initial_score}
            path = folder.checkpoint_path(job.checkpoint_number(learner))
            learner.save(path, notes={**notes, "total": job.total})
            self._saved_steps = learner.steps

        def tidy() -> None:
            if is_new:
                (folder.path / SUMMARY).unlink(missing_ok=True)
                folder.prune(job.config.keep_checkpoints)
            folder.save(CONFIG, job.resolved())

        self._ranks.first(tidy)

    def _summarise(self, final_score: float) -> None:
        job, config, steps = self._job, self._job.config, self._learner.steps
        summary = {
            "algorithm": job.algorithm,
            **job.subject(),
            "backend": config.backend,
            "device": config.device,
            "seed": job.seed,
            "steps": steps,
            "train_seconds": self._seconds,
            "initial_score": self._initial_score,
            "final_score": final_score,
            **job.details(self._learner),
        }
        self._ranks.first(lambda: self._folder.save(SUMMARY, summary))
        print(
            f"{job.describe(final_score)}, from {self._initial_score:.4g}, "
            f"after {steps} {job.unit}s in {self._seconds:.1f} s",
            file=TERMINAL.out,
        )
