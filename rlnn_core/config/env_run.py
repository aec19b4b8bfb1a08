"""The settings of a run in an environment, on top of its learner's."""

from dataclasses import dataclass

from rlnn_core.config.control import DQNConfig, PPOConfig, SACConfig, TD3Config
from rlnn_core.config.run import RunConfig
from rlnn_core.config.settings import COUNT, NATURAL, within


@dataclass(frozen=True, kw_only=True)
class EnvRunConfig(RunConfig):
    env: str | None = None
    """A Gymnasium id, `module:id`, `module:function`, `envpool/ID` or `gymnax/ID`."""
    steps: int = within(100_000, COUNT)
    """Environment steps in all, rounded up to a multiple of `num_envs`."""
    seed: int = within(0, NATURAL)
    """Seeds the weights, the environments and the exploration."""
    eval_episodes: int = within(20, NATURAL)
    """Episodes in each score. 0 skips all evaluation."""
    eval_sample: bool = False
    """Whether evaluation draws its actions, and does not take the greedy ones."""
    eval_steps: int = within(0, NATURAL)
    """Steps between evaluations during the run. 0 is none."""
    save_steps: int = within(20_000, NATURAL)
    """Steps between checkpoints. 0 leaves only the one at the end."""


@dataclass(frozen=True, kw_only=True)
class PPORunConfig(PPOConfig, EnvRunConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class SACRunConfig(SACConfig, EnvRunConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class TD3RunConfig(TD3Config, EnvRunConfig):
    pass


@dataclass(frozen=True, kw_only=True)
class DQNRunConfig(DQNConfig, EnvRunConfig):
    pass
