"""TensorBoard's events.

They are written in this thread. `SummaryWriter`'s own dies on a full disk, and the run then hangs.
"""

import time
from contextlib import suppress
from pathlib import Path

from rlnn_core.arguments import checks
from rlnn_core.learner import Record
from rlnn_core.storage.files import writing


class Board:
    def __init__(self, folder: Path, steps: int) -> None:
        """TensorBoard hides any earlier events beyond `steps`."""
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import SessionLog

        self._folder = folder
        with writing(folder):
            folder.mkdir(exist_ok=True)
            # A suffix, or a run resumed within the second would write over its own events.
            suffix = f".{len(list(folder.iterdir()))}"
            self._writer = EventsWriter(str(folder.absolute() / "events"), suffix)
        if steps:
            self._add(steps + 1, session_log=SessionLog(status=SessionLog.START))

    def write(self, record: Record) -> None:
        from tensorboardX.proto.summary_pb2 import Summary

        values = [
            Summary.Value(tag=name, simple_value=value)
            for name, value in record.items()
            if name != "steps" and checks.is_number(value)
        ]
        self._add(record["steps"], summary=Summary(value=values))

    def close(self) -> None:
        with suppress(OSError):  # Each event was flushed, so `_add` has reported this already.
            self._writer.close()

    def _add(self, step: int, **content: object) -> None:
        from tensorboardX.proto.event_pb2 import Event

        with writing(self._folder):
            self._writer.write_event(Event(wall_time=time.time(), step=step, **content))
            self._writer.flush()
