"""What the command line can train. Jobs are named and not imported, to keep start-up quick."""

from typing import NamedTuple

from rlnn_core.train import run_config
from rlnn_core.train.run_config import RunConfig


class Algorithm(NamedTuple):
    config: type[RunConfig]
    job: str


_ENV_JOB = "rlnn_core.train.env_job:EnvJob"
ALGORITHMS = {
    "ppo": Algorithm(run_config.PPORunConfig, _ENV_JOB),
    "sac": Algorithm(run_config.SACRunConfig, _ENV_JOB),
    "td3": Algorithm(run_config.TD3RunConfig, _ENV_JOB),
    "dqn": Algorithm(run_config.DQNRunConfig, _ENV_JOB),
}
