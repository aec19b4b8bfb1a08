"""The learners. `backend_api` binds each to a backend's engine when it is first asked for."""

from rlnn_core.control.dqn import DQN
from rlnn_core.control.ppo import PPO
from rlnn_core.control.sac import SAC
from rlnn_core.control.td3 import TD3
from rlnn_core.language.distill import Distill
from rlnn_core.language.dpo import DPO
from rlnn_core.language.graph_learner import GraphLearner
from rlnn_core.language.grpo import GRPO
from rlnn_core.language.reward_model import RewardModel
from rlnn_core.language.sft import SFT
from rlnn_core.language.token_ppo import TokenPPO
from rlnn_core.memory_rl.mrl import MRL

__all__ = [
    "DPO",
    "DQN",
    "GRPO",
    "MRL",
    "PPO",
    "SAC",
    "SFT",
    "TD3",
    "Distill",
    "GraphLearner",
    "RewardModel",
    "TokenPPO",
]
