"""Weights & Biases and trackio, which have one interface."""

import logging
import zlib
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from rlnn_core.arguments import checks
from rlnn_core.config.run import RunConfig
from rlnn_core.errors import ConfigError
from rlnn_core.learner import Record

_log = logging.getLogger("rlnn")


class Tracker:
    """One that cannot start is an error. One that fails later is dropped, and the run goes on."""

    def __init__(self, name: str, folder: Path, config: RunConfig) -> None:
        self._name, place = name, folder.resolve()
        # A resume finds its earlier part by this. Runs of one name in two sweeps stay apart.
        title = f"{place.name}-{zlib.crc32(bytes(place)):08x}"
        options: dict[str, Any] = {"project": config.tracker_project, "config": asdict(config)}
        try:
            tracker = import_module(name)
            if name == "wandb":
                self._run = tracker.init(
                    name=place.name, dir=place, group=place.parent.name, **options
                )
                self._run.define_metric("*", step_metric="steps")
            else:
                self._run = tracker.init(name=title, resume="allow", **options)
        except Exception as error:
            raise ConfigError(
                f"trackers: {name} could not start: {error}; mend that, or go on without it by "
                "adding trackers= to rlnn resume"
            ) from error
        self._finish = self._run.finish if name == "wandb" else tracker.finish

    def write(self, record: Record) -> None:
        if self._run is None:
            return
        numbers = {name: x for name, x in record.items() if checks.is_number(x)}
        try:
            self._run.log(numbers, **{} if self._name == "wandb" else {"step": record["steps"]})
        except Exception as error:
            _log.warning("%s failed, and gets no more of this run: %s", self._name, error)
            self._run = None

    def close(self) -> None:
        try:
            self._finish()
        except Exception as error:
            _log.warning("%s failed to finish: %s", self._name, error)
