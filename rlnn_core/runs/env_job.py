"""Runs of the learners that act in an environment."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, TypeAlias

from rlnn_core.arguments.binding import bind
from rlnn_core.config.control import EnvLearnerConfig, ReplayConfig
from rlnn_core.config.env_run import EnvRunConfig
from rlnn_core.config.references import anchored_function
from rlnn_core.config.sources import merge
from rlnn_core.control.dqn import DQN
from rlnn_core.control.env_learner import EnvLearner
from rlnn_core.control.envs.making import make_env
from rlnn_core.control.ppo import PPO
from rlnn_core.control.sac import SAC
from rlnn_core.control.td3 import TD3
from rlnn_core.engine import BaseEngine
from rlnn_core.errors import ConfigError
from rlnn_core.learner import Record
from rlnn_core.runs.job import WEIGHTS, Job, crossed
from rlnn_core.storage.tensors import read_tensors, write_tensors

_Learner: TypeAlias = EnvLearner[EnvLearnerConfig]
_LEARNERS: dict[str, type[EnvLearner[Any]]] = {x.algorithm: x for x in (PPO, SAC, TD3, DQN)}
_RECENT_EPISODES = 20


class EnvJob(Job[EnvRunConfig, _Learner]):
    unit = "step"
    identity = ("env", "seed")

    def __init__(self, algorithm: str, config: EnvRunConfig, origin: Record) -> None:
        callbacks = tuple(map(anchored_function, config.callbacks))
        super().__init__(algorithm, replace(config, callbacks=callbacks), origin)
        if config.env is None:
            raise ConfigError("no environment was given; pass one such as --env CartPole-v1")
        make_env(config.env).close()
        self.task, self.total, self.seed = config.env, config.steps, config.seed
        self._recent: deque[float] = deque(maxlen=_RECENT_EPISODES)

    def build(self, engine: BaseEngine, device: str, *, training: bool = True) -> _Learner:
        config = self.config
        if not training and isinstance(config, ReplayConfig):
            config = merge(config, {"buffer_size": 1})
        learner: Callable[..., _Learner] = bind(_LEARNERS[self.algorithm], engine)
        return learner(self.task, config, seed=config.seed, device=device)

    def subject(self) -> dict[str, str]:
        return {"env": self.task}

    def score(self, learner: _Learner) -> float:
        return learner.evaluate(episodes=self.config.eval_episodes)

    def describe(self, score: float) -> str:
        return f"Evaluation return: {score:.1f} (mean of {self.config.eval_episodes} episodes)"

    def logged(
        self, learner: _Learner, record: Record, previous_steps: int
    ) -> tuple[list[Record], str]:
        self._recent.extend(record["episode_returns"])
        recent = fmean(self._recent) if self._recent else None
        line = {name: x for name, x in record.items() if name != "episode_returns"}
        line["recent_return"] = recent
        if crossed(self.config.eval_steps, previous_steps, learner.steps):
            line["score"] = self.score(learner)
        return [line], "" if recent is None else f"return {recent:.1f}"

    def checkpoint_due(self, learner: _Learner, previous_steps: int) -> bool:
        return crossed(self.config.save_steps, previous_steps, learner.steps)

    def export(self, learner: _Learner, folder: Path) -> None:
        learner.runtime.ranks.first(lambda: write_tensors(folder / WEIGHTS, learner.weights()))

    def load_exported(self, learner: _Learner, folder: Path) -> bool:
        if found := (folder / WEIGHTS).exists():
            learner.set_weights(read_tensors(folder / WEIGHTS))
        return found
