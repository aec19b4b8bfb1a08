"""What a run needs to know about one family of learners."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import ClassVar, Generic, Protocol, TypeVar

from rlnn_core.config.run import RunConfig
from rlnn_core.engine import BaseEngine
from rlnn_core.learner import Callback, Record
from rlnn_core.runtime.contract import Runtime

WEIGHTS = "weights.safetensors"


class RunLearner(Protocol):
    """What a run asks of a learner of any family."""

    engine: ClassVar[BaseEngine]
    runtime: Runtime
    _in_a_run: bool

    @property
    def steps(self) -> int: ...

    def learn(self, steps: int, *, callbacks: Sequence[Callback]) -> object: ...

    def stop(self) -> None: ...

    def save(self, path: Path, *, notes: Mapping[str, object]) -> None: ...

    def _save(
        self, path: Path, notes: Mapping[str, object] | None, *, replay: bool = True
    ) -> None: ...

    def load(self, path: Path, *, replay: bool) -> Record: ...

    def close(self) -> None: ...


C = TypeVar("C", bound=RunConfig)
L = TypeVar("L", bound=RunLearner)


class Job(ABC, Generic[C, L]):
    """Making one refuses all that can be refused before a framework is imported."""

    unit: str
    """What `steps` counts."""
    task: str
    total: int
    seed: int
    identity: tuple[str, ...]
    """The settings that would make it another run, and so may not change on resuming."""
    splitting: tuple[str, ...] = ()
    """The settings that decide which data is held out, if it is not given apart."""
    scoring: tuple[str, ...] = ()
    """The settings that give a score its meaning."""
    lower_is_better = False

    def __init__(self, algorithm: str, config: C, origin: Record) -> None:
        """`origin` is what the run's latest checkpoint says of itself, and empty for a new run."""
        self.algorithm, self.config = algorithm, config

    @abstractmethod
    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> L:
        """The learner, as it is before any training."""

    @abstractmethod
    def score(self, learner: L) -> float | None:
        """None if the settings skip evaluation."""

    @abstractmethod
    def describe(self, score: float) -> str: ...

    @abstractmethod
    def logged(self, learner: L, record: Record, previous_steps: int) -> tuple[list[Record], str]:
        """The log's lines for a record, with any evaluation that is due, and a caption."""

    @abstractmethod
    def checkpoint_due(self, learner: L, previous_steps: int) -> bool: ...

    @abstractmethod
    def export(self, learner: L, folder: Path) -> None:
        """Write the trained model in the form in which it is used."""

    def merit(self, record: Record) -> tuple[str, float] | None:
        """The name and value of what ranks a checkpoint, if the run keeps its best."""
        return None

    def samples(self, learner: L) -> list[Record]:
        """What to keep of the latest update's completions."""
        return []

    def preferred_backend(self) -> str | None:
        return None

    def resolved(self) -> dict[str, object]:
        return {"algorithm": self.algorithm, **asdict(self.config)}

    def subject(self) -> dict[str, str]:
        """How the summary names what was trained on."""
        return {"task": self.task}

    def prepare(self, learner: L) -> bool:
        """Do what comes before the first score, and say whether that trained anything."""
        return False

    def learn(self, learner: L, callbacks: Sequence[Callback]) -> None:
        learner.learn(self.total, callbacks=callbacks)

    def details(self, learner: L) -> dict[str, object]:
        """More for the summary, after the last score."""
        return {}

    def begin(self, learner: L) -> None:
        """Training is about to start, or to go on."""

    def load_exported(self, learner: L, folder: Path) -> bool:
        """Put what `export` wrote back, if it is there and this job can."""
        return False

    def default_folder(self) -> Path | None:
        return None

    def checkpoint_number(self, learner: L) -> int:
        return learner.steps

    def keeps_log(self) -> bool:
        return True


def crossed(every: int, before: int, now: int) -> bool:
    """Whether a multiple of `every` lies in (before, now]. With 0, never."""
    return every > 0 and now // every > before // every
