"""A run's log: JSON lines, and on request TensorBoard's events and other trackers."""

import json
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rlnn_core.arguments import checks
from rlnn_core.config.run import RunConfig
from rlnn_core.errors import RunFolderError
from rlnn_core.learner import Record
from rlnn_core.runs.board import Board
from rlnn_core.runs.run_folder import LOG, RunFolder
from rlnn_core.runs.samples import SAMPLES
from rlnn_core.runs.trackers import Tracker
from rlnn_core.storage.files import replace_file, writing


class Log:
    def __init__(
        self, folder: RunFolder, steps: int, config: RunConfig | None, *, lines: bool
    ) -> None:
        """Lines beyond `steps` go: they tell of training that no checkpoint kept.

        Without a `config`, as on any rank but the first, it writes nothing.
        """
        self._folder, self._lines = folder, lines and config is not None
        self._writes = config is not None
        for name in (*[LOG] * self._lines, *[SAMPLES] * self._writes):
            if (path := folder.path / name).exists():
                kept = "".join(_line(x) for x in read_log(path) if x["steps"] <= steps)
                replace_file(path, partial(Path.write_text, data=kept))
        self._trackers: list[Board | Tracker] = []
        if config is not None:
            self._trackers += (
                [Board(folder.path / "tensorboard", steps)] if config.tensorboard else []
            )
            self._trackers += [
                Tracker(x, folder.path, config) for x in dict.fromkeys(config.trackers)
            ]

    def write(self, record: Record) -> None:
        if self._lines:
            self._append(LOG, [record])
        for tracker in self._trackers:
            tracker.write(record)

    def write_samples(self, samples: Sequence[Record]) -> None:
        if self._writes and samples:
            self._append(SAMPLES, samples)

    def _append(self, name: str, records: Sequence[Record]) -> None:
        path = self._folder.path / name
        with writing(path), path.open("a", encoding="utf-8") as file:
            file.writelines(map(_line, records))

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()


def read_log(path: Path) -> list[dict[str, Any]]:
    """The records, less a last line that a crash cut short."""
    try:
        lines = path.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    except OSError as error:
        raise RunFolderError(f"cannot read {path}: {error.strerror}") from error
    records = []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line)
        except ValueError:
            record = None
        if isinstance(record, dict) and checks.is_number(record.get("steps")):
            records.append(record)
        elif line.strip() and number < len(lines):
            raise RunFolderError(f"{path}, line {number}: not a JSON object with 'steps'")
    return records


def _line(record: Mapping[str, object]) -> str:
    """A callback may add anything, and JSON has no NaN."""
    text = json.dumps(record, default=lambda x: x.tolist() if hasattr(x, "tolist") else repr(x))
    return json.dumps(json.loads(text, parse_constant=lambda _: None)) + "\n"
