"""The learners' settings and memory RL's reward, which every package loads only on demand."""

from rlnn_core.config.control import DQNConfig, PPOConfig, SACConfig, TD3Config
from rlnn_core.config.grpo import EntropyFilterConfig, GRPOConfig
from rlnn_core.config.language import LanguageConfig, LoRAConfig
from rlnn_core.config.memory_reward import MemoryRewardConfig
from rlnn_core.config.mrl import MemoryModelConfig, MRLConfig, MRLStage
from rlnn_core.config.post_training import DistillConfig, DPOConfig, RewardModelConfig, SFTConfig
from rlnn_core.config.token_ppo import TokenPPOConfig
from rlnn_core.memory_rl.reward import MemoryReward, RewardMode, RewardTerms

__all__ = [
    "DPOConfig",
    "DQNConfig",
    "DistillConfig",
    "EntropyFilterConfig",
    "GRPOConfig",
    "LanguageConfig",
    "LoRAConfig",
    "MRLConfig",
    "MRLStage",
    "MemoryModelConfig",
    "MemoryReward",
    "MemoryRewardConfig",
    "PPOConfig",
    "RewardMode",
    "RewardModelConfig",
    "RewardTerms",
    "SACConfig",
    "SFTConfig",
    "TD3Config",
    "TokenPPOConfig",
]
