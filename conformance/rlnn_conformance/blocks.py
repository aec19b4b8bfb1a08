"""rlnn's own classes before a backend binds them, by name."""

from rlnn_core.arguments.binding import Bound
from rlnn_core.blocks.coefficients import DoublingKL, ProportionalKL, SteppedEntropy
from rlnn_core.blocks.entropy_tuner import EntropyTuner
from rlnn_core.blocks.estimators import GAE, NStep, ReinforcePlusPlus, ReMax, TokenGAE, VTrace
from rlnn_core.blocks.group_estimator import GroupAdvantage
from rlnn_core.blocks.policy_losses import ClippedPolicyLoss, SurrogateLoss
from rlnn_core.blocks.value_losses import ClippedValueLoss, HuberValueLoss
from rlnn_core.control.networks.actor_critic import ActorCritic
from rlnn_core.control.networks.actors import DeterministicPolicy, StochasticPolicy
from rlnn_core.control.networks.critics import ContinuousQFunction, QFunction

_ALL: tuple[type[Bound], ...] = (
    *(GAE, NStep, VTrace, TokenGAE, ReinforcePlusPlus, ReMax, GroupAdvantage),
    *(ClippedPolicyLoss, SurrogateLoss, ClippedValueLoss, HuberValueLoss),
    *(EntropyTuner, SteppedEntropy, ProportionalKL, DoublingKL),
)
BLOCKS = {block.__name__: block for block in _ALL}
FUNCTION_OF = {
    "GAE": "gae",
    "VTrace": "vtrace",
    "TokenGAE": "masked_gae",
    "GroupAdvantage": "group_advantages",
    "ReinforcePlusPlus": "reinforce_pp_advantages",
    "ClippedPolicyLoss": "ppo_policy_loss",
    "SurrogateLoss": "policy_loss",
    "ClippedValueLoss": "clipped_value_loss",
}
"""The function that a class wraps."""
_NETWORKS: tuple[type[Bound], ...] = (
    *(ActorCritic, QFunction, ContinuousQFunction, StochasticPolicy, DeterministicPolicy),
)
NETWORKS = {network.__name__: network for network in _NETWORKS}
