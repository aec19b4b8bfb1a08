"""The classes and functions that belong to one engine. `backend_api` binds each to a backend's.

Type checkers read this in place of a backend's own copies, whose signatures are the same.
"""

from rlnn_core.blocks.coefficients import DoublingKL, ProportionalKL, SteppedEntropy
from rlnn_core.blocks.entropy_tuner import EntropyTuner
from rlnn_core.blocks.estimators import GAE, NStep, ReinforcePlusPlus, ReMax, TokenGAE, VTrace
from rlnn_core.blocks.gradients import Gradients
from rlnn_core.blocks.group_estimator import GroupAdvantage
from rlnn_core.blocks.policy_losses import ClippedPolicyLoss, SurrogateLoss
from rlnn_core.blocks.value_losses import ClippedValueLoss, HuberValueLoss
from rlnn_core.control.networks.actor_critic import ActorCritic
from rlnn_core.control.networks.actors import DeterministicPolicy, StochasticPolicy
from rlnn_core.control.networks.critics import ContinuousQFunction, QFunction
from rlnn_core.control.networks.factories import Factories
from rlnn_core.engine.numpy_engine import ENGINE
from rlnn_core.memory_rl.factories import MemoryFactories

value_and_grad = Gradients(ENGINE).value_and_grad
mlp = Factories(ENGINE).mlp
cnn = Factories(ENGINE).cnn
memory_norm = MemoryFactories(ENGINE).memory_norm
memory_attention = MemoryFactories(ENGINE).memory_attention
short_term_memory = MemoryFactories(ENGINE).short_term_memory

__all__ = [
    "GAE",
    "ActorCritic",
    "ClippedPolicyLoss",
    "ClippedValueLoss",
    "ContinuousQFunction",
    "DeterministicPolicy",
    "DoublingKL",
    "EntropyTuner",
    "GroupAdvantage",
    "HuberValueLoss",
    "NStep",
    "ProportionalKL",
    "QFunction",
    "ReMax",
    "ReinforcePlusPlus",
    "SteppedEntropy",
    "StochasticPolicy",
    "SurrogateLoss",
    "TokenGAE",
    "VTrace",
    "cnn",
    "memory_attention",
    "memory_norm",
    "mlp",
    "short_term_memory",
    "value_and_grad",
]
