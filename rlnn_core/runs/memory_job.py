"""Runs of memory RL."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from rlnn_core.arguments.binding import bind
from rlnn_core.config.mrl import MRLConfig
from rlnn_core.config.references import anchored, anchored_function
from rlnn_core.config.sources import S
from rlnn_core.engine import BaseEngine
from rlnn_core.learner import Callback, Record
from rlnn_core.memory_rl import recall
from rlnn_core.memory_rl.curriculum import Curriculum
from rlnn_core.memory_rl.mrl import MRL
from rlnn_core.runs.job import WEIGHTS, Job, crossed
from rlnn_core.runs.terminal import TERMINAL
from rlnn_core.storage.files import writing
from rlnn_core.storage.tensors import write_tensors

_SHOWN = ("epochs", "steps", "lr", "critic_lr", "update_epochs", "entropy_coef", "gradient_writes")


class MemoryJob(Job[MRLConfig, MRL]):
    unit = "epoch"
    identity = ("tokenizer", "seed", "eval_fraction")

    def __init__(self, algorithm: str, config: MRLConfig, origin: Record) -> None:
        config = replace(_anchored(config), stages=tuple(map(_anchored, config.stages)))
        super().__init__(algorithm, config, origin)
        self.seed = config.seed
        self.splitting = () if config.eval_data else ("seed", "eval_fraction")
        self._curriculum = Curriculum(config)
        last = self._curriculum.stages[-1].settings.data or config.data
        self.task = recall.NAME if self._curriculum.is_recall else Path(str(last)).name
        self.total = self._curriculum.epochs if config.steps is None else config.steps
        self._exact: dict[str, float] = {}

    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> MRL:
        return bind(MRL, engine)(self.config, datasets=self._curriculum, device=device)

    def prepare(self, learner: MRL) -> bool:
        if report := learner.warm_start():
            shown = ", ".join(f"{name} {x:.3g}" for name, x in report.items())
            print(f"After the supervised warm start: {shown}", file=TERMINAL.out)
        return bool(report)

    def begin(self, learner: MRL) -> None:
        for number, stage in enumerate(self._curriculum.stages, 1):
            shown = ", ".join(f"{name} {getattr(stage.settings, name)}" for name in _SHOWN)
            print(f"Stage {number}: {shown}", file=TERMINAL.out)

    def learn(self, learner: MRL, callbacks: Sequence[Callback]) -> None:
        learner.learn(callbacks=callbacks)  # Stages that stop early make the total smaller.

    def score(self, learner: MRL) -> float:
        score, wiped = learner.evaluate(), learner.evaluate(wipe_memory=True)
        self._exact = {"exact": score.exact, "exact_with_memory_wiped": wiped.exact}
        return score.reward

    def describe(self, score: float) -> str:
        exact, wiped = self._exact.values()
        return (
            f"Exact answers: {exact:.1%}, and {wiped:.1%} with the memory wiped\n"
            f"Held-out reward: {score:.3f}"
        )

    def details(self, learner: MRL) -> dict[str, object]:
        return {**self._exact, "warm_start": learner.warm_start_report or None}

    def logged(self, learner: MRL, record: Record, previous_steps: int) -> tuple[list[Record], str]:
        if record["stopped_early"]:
            tqdm.write(f"Stage {record['stage']} met its condition to stop", TERMINAL.out)
        return [record], f"stage {record['stage']}, reward {record['eval_reward']:.3f}"

    def checkpoint_due(self, learner: MRL, previous_steps: int) -> bool:
        return crossed(self.config.save_steps, previous_steps, learner.steps)

    def export(self, learner: MRL, folder: Path) -> None:
        def write() -> None:
            write_tensors(folder / WEIGHTS, learner.weights())
            with writing(folder / "tokenizer"):
                (folder / "tokenizer").mkdir(exist_ok=True)
                learner.tokenizer.save(folder / "tokenizer")  # type: ignore[attr-defined]

        learner.runtime.ranks.first(write)


def _anchored(settings: S) -> S:
    changes: dict[str, Any] = {}
    for name, value in vars(settings).items():
        if name in ("data", "eval_data", "tokenizer"):
            changes[name] = anchored(value)
        elif name in ("listeners", "callbacks") and value:
            changes[name] = tuple(map(anchored_function, value))
        elif name == "unfreeze_epoch" and isinstance(value, str):
            changes[name] = anchored_function(value)
    return replace(settings, **changes)
