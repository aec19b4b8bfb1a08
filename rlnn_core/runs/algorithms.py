"""What the command line can train. Jobs are named and not imported, to keep start-up quick."""

from typing import NamedTuple

from rlnn_core.config import env_run, post_training
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.config.mrl import MRLConfig
from rlnn_core.config.run import RunConfig
from rlnn_core.config.token_ppo import TokenPPOConfig


class Algorithm(NamedTuple):
    config: type[RunConfig]
    job: str


_ENV_JOB = "rlnn_core.runs.env_job:EnvJob"
_LANGUAGE_JOB = "rlnn_core.runs.language_job:LanguageJob"
_ROLE_JOB = "rlnn_core.runs.role_job:RoleJob"
ALGORITHMS = {
    "ppo": Algorithm(env_run.PPORunConfig, _ENV_JOB),
    "sac": Algorithm(env_run.SACRunConfig, _ENV_JOB),
    "td3": Algorithm(env_run.TD3RunConfig, _ENV_JOB),
    "dqn": Algorithm(env_run.DQNRunConfig, _ENV_JOB),
    "grpo": Algorithm(GRPOConfig, _LANGUAGE_JOB),
    "token-ppo": Algorithm(TokenPPOConfig, _LANGUAGE_JOB),
    "sft": Algorithm(post_training.SFTConfig, _ROLE_JOB),
    "dpo": Algorithm(post_training.DPOConfig, _ROLE_JOB),
    "reward-model": Algorithm(post_training.RewardModelConfig, _ROLE_JOB),
    "distill": Algorithm(post_training.DistillConfig, _ROLE_JOB),
    "mrl": Algorithm(MRLConfig, "rlnn_core.runs.memory_job:MemoryJob"),
}
