"""The best checkpoint of a run, which stays whatever comes later."""

import json
from contextlib import suppress
from typing import Generic

from rlnn_core.errors import CheckpointError
from rlnn_core.learner import Record
from rlnn_core.runs.job import C, Job, L
from rlnn_core.runs.run_folder import BEST, RunFolder
from rlnn_core.storage.checkpoint import open_checkpoint


class Best(Generic[C, L]):
    """It is for scoring and deploying, so it leaves out any replay buffer."""

    def __init__(self, job: Job[C, L], learner: L, folder: RunFolder) -> None:
        self._job, self._learner, self._folder = job, learner, folder
        self._held: Record = {}
        self._scoring = json.dumps([getattr(job.config, name) for name in job.scoring])
        with suppress(CheckpointError):
            notes = open_checkpoint(folder.path / BEST).about["notes"]
            self._held = notes.get(BEST, {}) if notes.get("scoring") == self._scoring else {}

    def consider(self, record: Record, notes: Record) -> None:
        """A resume that ranks by something else, or on another task, starts afresh."""
        learner, held = self._learner, self._held
        if (merit := learner.runtime.ranks.first(lambda: self._job.merit(record))) is None:
            return
        name, value = merit
        sign = -1 if self._job.lower_is_better else 1
        if held.get("by") != name or sign * value > sign * held["value"]:
            self._held = {"by": name, "value": value, "steps": learner.steps}
            notes = {**notes, BEST: self._held, "scoring": self._scoring}
            learner._save(self._folder.path / BEST, notes, replay=False)

    def summary(self) -> Record:
        return {BEST: self._held} if self._held else {}
