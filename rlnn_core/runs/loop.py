"""A learner's training with all that surrounds it: progress, log, checkpoints and summary."""

import shlex
import time
import traceback
from collections.abc import Sequence
from contextlib import closing, suppress
from typing import Generic

from tqdm import tqdm

from rlnn_core.errors import (
    ConfigError,
    DivergedError,
    RewardError,
    RunFolderError,
    SamplerError,
    WorkerError,
)
from rlnn_core.interruption import INTERRUPTION, Abandoned
from rlnn_core.learner import Callback, Record
from rlnn_core.ranks import Ranks
from rlnn_core.runs import trust
from rlnn_core.runs.best import Best
from rlnn_core.runs.job import C, Job, L
from rlnn_core.runs.log import Log
from rlnn_core.runs.run_folder import CONFIG, SUMMARY, RunFolder
from rlnn_core.runs.signals import stopping_gently
from rlnn_core.runs.terminal import TERMINAL

_KILLED_BY_SIGNAL = 128


class _CallbackError(Exception):
    pass


class Loop(Generic[C, L]):
    def __init__(
        self,
        job: Job[C, L],
        learner: L,
        folder: RunFolder,
        callbacks: Sequence[Callback],
        notes: Record,
        *,
        trusted: bool = True,
    ) -> None:
        """Only the settings of a `trusted` run are signed."""
        self._trusted = trusted
        self._job, self._learner, self._folder, self._callbacks = job, learner, folder, callbacks
        self._ranks: Ranks = learner.runtime.ranks
        self._seconds: float = notes.get("train_seconds", 0.0)
        self._initial_score: float | None = notes.get("initial_score")
        self._logged_steps, self._clock = learner.steps, 0.0
        self._saved_steps = learner.steps if notes else None
        self._is_new = not notes
        self._best = Best(job, learner, folder)
        self._latest: Record = {}

    def run(self) -> int:
        """Returns the exit status."""
        job, learner, path = self._job, self._learner, self._folder.path
        engine, resumed = learner.engine, f", from {job.unit} {learner.steps}" * (learner.steps > 0)
        print(
            f"{job.algorithm.upper()} on {job.task} with {engine.name} {engine.version()} on "
            f"{job.config.device}, in {path}{resumed}",
            file=TERMINAL.out,
        )
        if self._is_new or (self._initial_score is None and not learner.steps):
            trained = job.prepare(learner)
            self._initial_score = job.score(learner)
            if trained:
                self._save()
        try:
            with stopping_gently(self._stop) as signals:
                with suppress(Abandoned):
                    self._learn()
                self._save()
        except (DivergedError, WorkerError, RunFolderError) as error:
            raise type(error)(f"{error}. {self._what_is_kept()}") from error
        except (RewardError, SamplerError, _CallbackError) as error:
            self._save()  # Between updates, the weights are sound.
            kind = ConfigError if isinstance(error, _CallbackError) else type(error)
            raise kind(f"{error}. The run is saved: mend that, and {self._resume}") from error
        except SystemExit:
            self._save()
            raise
        finally:
            INTERRUPTION.is_requested = False
        if signals := max(self._ranks.gather(signals)):
            print(f"rlnn: saved at {job.unit} {learner.steps}; {self._resume}", file=TERMINAL.err)
            return _KILLED_BY_SIGNAL + signals[0]
        try:
            job.export(learner, self._folder.path)
        except RunFolderError as error:
            raise RunFolderError(f"{error}. The run is saved; {self._resume}") from error
        score = job.score(learner)
        self._best.consider({**self._latest, "score": score}, self._notes())
        self._summarise(score)
        return 0

    def _stop(self) -> None:
        """A launcher soon kills what it has signalled, so its ranks do not finish the update."""
        self._learner.stop()
        if self._ranks.size > 1:
            INTERRUPTION.request()

    @property
    def _resume(self) -> str:
        return f"go on with rlnn resume {shlex.quote(str(self._folder.path))}"

    def _what_is_kept(self) -> str:
        try:
            kept = self._folder.checkpoints()
        except (RunFolderError, OSError):
            return "Its checkpoints went with it"
        return f"The last good checkpoint is {kept[-1]}" if kept else "Nothing was saved yet"

    def _learn(self) -> None:
        job, learner, writes = self._job, self._learner, self._ranks.rank == 0
        log = Log(
            self._folder, learner.steps, job.config if writes else None, lines=job.keeps_log()
        )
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
            before, self._logged_steps = self._logged_steps, learner.steps
            lines, caption = job.logged(learner, record, before)
            self._latest = dict(lines[0])
            unlogged = record.keys() - lines[0].keys()
            failure = self._call_back(whole := {**record, **lines[0]})
            lines[0] = {name: x for name, x in whole.items() if name not in unlogged}
            for line in lines:
                log.write({**line, "seconds": round(self._seconds, 3)})
            log.write_samples([{"steps": learner.steps, **x} for x in job.samples(learner)])
            bar.set_postfix_str(caption, refresh=False)
            bar.update(min(learner.steps, job.total) - bar.n)
            if failure:
                raise _CallbackError(failure)
            if is_due := job.checkpoint_due(learner, before):
                self._save()
            if is_due or "score" in self._latest:
                self._best.consider(self._latest, self._notes())
            self._clock = time.perf_counter()

        with closing(log), bar:
            self._clock = time.perf_counter()
            job.learn(learner, [on_record])

    def _call_back(self, record: Record) -> str | None:
        """What went wrong on any rank, so that all save together."""
        failure = None
        for name, callback in zip(self._job.config.callbacks, self._callbacks, strict=True):
            try:
                callback(self._learner, record)
            except Exception as error:
                frames = traceback.extract_tb(error.__traceback__)
                own = frames[min(1, len(frames) - 1)]
                failure = f"callback {name} raised {error!r} at {own.filename}, line {own.lineno}"
                break
        return next(filter(None, self._ranks.gather(failure)), None) if self._callbacks else None

    def _save(self) -> None:
        """The folder takes on a resume's settings only now that they have trained without fault."""
        job, learner, folder = self._job, self._learner, self._folder
        if is_new := learner.steps != self._saved_steps:
            learner.save(
                folder.checkpoint_path(job.checkpoint_number(learner)), notes=self._notes()
            )
            self._saved_steps = learner.steps

        def tidy() -> None:
            if is_new:
                (folder.path / SUMMARY).unlink(missing_ok=True)
                folder.prune(job.config.keep_checkpoints)
            folder.save(CONFIG, job.resolved())
            if self._trusted:
                trust.sign(folder)

        self._ranks.first(tidy)

    def _notes(self) -> Record:
        timing = {"train_seconds": self._seconds, "initial_score": self._initial_score}
        return {**timing, "total": self._job.total}

    def _summarise(self, final_score: float | None) -> None:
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
            **self._best.summary(),
            **job.details(self._learner),
        }
        self._ranks.first(lambda: self._folder.save(SUMMARY, summary))
        result = "Not evaluated" if final_score is None else job.describe(final_score)
        if final_score is not None and self._initial_score is not None:
            result += f", from {self._initial_score:.4g}"
        print(f"{result}, after {steps} {job.unit}s in {self._seconds:.1f} s", file=TERMINAL.out)
