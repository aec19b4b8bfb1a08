"""The learners, bound to JAX."""

from rlnn_core.control import dqn, ppo, sac, td3
from rlnn_core.language import graph_learner, grpo, token_ppo
from rlnn_core.memory_rl import mrl
from rlnn_jax.engine import ENGINE


class PPO(ppo.PPO):
    engine = ENGINE


class SAC(sac.SAC):
    engine = ENGINE


class TD3(td3.TD3):
    engine = ENGINE


class DQN(dqn.DQN):
    engine = ENGINE


class GRPO(grpo.GRPO):
    engine = ENGINE


class GraphLearner(graph_learner.GraphLearner):
    engine = ENGINE


class TokenPPO(token_ppo.TokenPPO):
    engine = ENGINE


class MRL(mrl.MRL):
    engine = ENGINE
