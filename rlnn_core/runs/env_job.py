"""Runs of the learners that act in an environment."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from rlnn_core.arguments.binding import bind
from rlnn_core.config.control import EnvLearnerConfig, ReplayConfig
from rlnn_core.config.env_run import EnvRunConfig
from rlnn_core.config.references import anchored_function
from rlnn_core.config.sources import merge
from rlnn_core.config.wrapper_names import NamedWrapper
from rlnn_core.control.dqn import DQN
from rlnn_core.control.env_learner import EnvLearner
from rlnn_core.control.envs.making import GYMNAX, EnvMaker
from rlnn_core.control.ppo import PPO
from rlnn_core.control.sac import SAC
from rlnn_core.control.td3 import TD3
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ConfigError
from rlnn_core.learner import Record
from rlnn_core.ranks import launcher
from rlnn_core.runs.job import WEIGHTS, Job, crossed
from rlnn_core.storage.tensors import read_tensors, write_tensors

_Learner: TypeAlias = EnvLearner[EnvLearnerConfig]
_LEARNERS: dict[str, type[EnvLearner[Any]]] = {x.algorithm: x for x in (PPO, SAC, TD3, DQN)}


class EnvJob(Job[EnvRunConfig, _Learner]):
    unit = "step"
    identity = ("env", "seed")
    scoring = ("env_kwargs", "wrappers", "eval_sample")

    def __init__(self, algorithm: str, config: EnvRunConfig, origin: Record) -> None:
        if config.env is None:
            raise ConfigError(
                "no environment was given; pass one such as --env CartPole-v1, or env=CartPole-v1"
            )
        self.task, self.total, self.seed = config.env, config.steps, config.seed
        self._env = anchored_function(config.env)
        config = replace(
            config, env=self._env, callbacks=tuple(map(anchored_function, config.callbacks))
        )
        if isinstance(config, EnvLearnerConfig):
            wrappers = tuple(NamedWrapper.read(text).anchored() for text in config.wrappers)
            config = merge(config, {"wrappers": wrappers}, coerce=False)
            EnvMaker(self._env, config)
        super().__init__(algorithm, config, origin)
        self.video: Path | None = None

    @property
    def _eval_steps(self) -> int:
        return self.config.eval_steps if self.config.eval_episodes else 0

    def preferred_backend(self) -> str | None:
        return "jax" if self.task.startswith(GYMNAX) else None

    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> _Learner:
        config = self.config
        if not training and launcher() is None:  # Evaluation makes copies of its own.
            config = merge(config, {"num_envs": 1})
        if not training and isinstance(config, ReplayConfig):
            config = merge(config, {"buffer_size": 1})
        make: Callable[..., _Learner] = bind(_LEARNERS[self.algorithm], engine)
        learner = make(self._env, config, seed=config.seed, device=device)
        if training:  # A factory's vector environment has its own number.
            self.config = merge(config, {"num_envs": learner._collector.stepper.copies})
        return learner

    def subject(self) -> dict[str, str]:
        return {"env": self.task}

    def score(self, learner: _Learner) -> float | None:
        if not (episodes := self.config.eval_episodes):
            return None
        return learner.evaluate(episodes=episodes, sample=self.config.eval_sample, video=self.video)

    def describe(self, score: float) -> str:
        kind = "sampled episodes" if self.config.eval_sample else "episodes"
        shown = f"{score:.1f}" if abs(score) >= 10 else f"{score:.3f}"
        return f"Evaluation return: {shown} (mean of {self.config.eval_episodes} {kind})"

    def logged(
        self, learner: _Learner, record: Record, previous_steps: int
    ) -> tuple[list[Record], str]:
        line = {name: x for name, x in record.items() if name != "episode_returns"}
        if crossed(self._eval_steps, previous_steps, learner.steps):
            line["score"] = self.score(learner)
        recent = record["recent_return"]
        return [line], "" if recent is None else f"return {recent:.4g}"

    def merit(self, record: Record) -> tuple[str, float] | None:
        name = "score" if self._eval_steps else "recent_return"
        return None if record.get(name) is None else (name, record[name])

    def checkpoint_due(self, learner: _Learner, previous_steps: int) -> bool:
        return crossed(self.config.save_steps, previous_steps, learner.steps)

    def export(self, learner: _Learner, folder: Path) -> None:
        learner.runtime.ranks.first(lambda: write_tensors(folder / WEIGHTS, learner.weights()))

    def load_exported(self, learner: _Learner, folder: Path) -> bool:
        if found := (folder / WEIGHTS).exists():
            learner.set_weights(read_tensors(folder / WEIGHTS))
        return found
