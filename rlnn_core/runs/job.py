"""What a run needs to know about one family of learners."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rlnn_core.engine import BaseEngine
from rlnn_core.learner import Callback, Record

WEIGHTS = "weights.safetensors"


class Job(ABC):
    """Making one refuses all that can be refused before a framework is imported."""

    unit: str
    """What `steps` counts."""
    task: str
    total: int
    identity: tuple[str, ...]
    """The settings that would make it another run, and so may not change on resuming."""
    splitting: tuple[str, ...] = ()
    """The settings that decide which data is held out."""

    def __init__(self, algorithm: str, config: Any) -> None:
        self.algorithm, self.config = algorithm, config

    @abstractmethod
    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> Any:
        """The learner, as it is before any training."""

    @abstractmethod
    def score(self, learner: Any) -> float: ...

    @abstractmethod
    def describe(self, score: float) -> str: ...

    @abstractmethod
    def logged(self, learner: Any, record: Record, previous_steps: int) -> tuple[list[Record], str]:
        """The log's lines for a record, with any evaluation that is due, and a caption."""

    @abstractmethod
    def checkpoint_due(self, learner: Any, previous_steps: int) -> bool: ...

    @abstractmethod
    def export(self, learner: Any, folder: Path) -> None:
        """Write the trained model in the form in which it is used."""

    def resolved(self) -> dict[str, Any]:
        return {"algorithm": self.algorithm, **asdict(self.config)}

    def prepare(self, learner: Any) -> bool:
        """Do what comes before the first score, and say whether that trained anything."""
        return False

    def learn(self, learner: Any, callbacks: Sequence[Callback]) -> None:
        learner.learn(self.total, callbacks=callbacks)

    def details(self, learner: Any) -> dict[str, Any]:
        """More for the summary, after the last score."""
        return {}

    def begin(self, learner: Any) -> None:  # noqa: B027
        """Training is about to start, or to go on."""

    def load_exported(self, learner: Any, folder: Path) -> bool:
        """Put what `export` wrote back, if it is there and this job can."""
        return False

    def default_folder(self) -> Path | None:
        return None

    def checkpoint_number(self, learner: Any) -> int:
        return int(learner.steps)

    def keeps_log(self) -> bool:
        return True


def crossed(every: int, before: int, now: int) -> bool:
    """Whether a multiple of `every` lies in (before, now]. With 0, never."""
    return every > 0 and now // every > before // every
