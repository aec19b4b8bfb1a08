"""The shared classes, bound to JAX."""

from rlnn_core.blocks import (
    coefficients,
    entropy_tuner,
    estimators,
    gradients,
    group_estimator,
    policy_losses,
    value_losses,
)
from rlnn_core.control.networks import actor_critic, actors, critics, factories
from rlnn_core.memory_rl.factories import MemoryFactories
from rlnn_jax.engine import ENGINE


class GAE(estimators.GAE):
    engine = ENGINE


class NStep(estimators.NStep):
    engine = ENGINE


class VTrace(estimators.VTrace):
    engine = ENGINE


class TokenGAE(estimators.TokenGAE):
    engine = ENGINE


class ReinforcePlusPlus(estimators.ReinforcePlusPlus):
    engine = ENGINE


class ReMax(estimators.ReMax):
    engine = ENGINE


class GroupAdvantage(group_estimator.GroupAdvantage):
    engine = ENGINE


class ClippedPolicyLoss(policy_losses.ClippedPolicyLoss):
    engine = ENGINE


class SurrogateLoss(policy_losses.SurrogateLoss):
    engine = ENGINE


class ClippedValueLoss(value_losses.ClippedValueLoss):
    engine = ENGINE


class HuberValueLoss(value_losses.HuberValueLoss):
    engine = ENGINE


class EntropyTuner(entropy_tuner.EntropyTuner):
    engine = ENGINE


class SteppedEntropy(coefficients.SteppedEntropy):
    engine = ENGINE


class ProportionalKL(coefficients.ProportionalKL):
    engine = ENGINE


class DoublingKL(coefficients.DoublingKL):
    engine = ENGINE


class ActorCritic(actor_critic.ActorCritic):
    engine = ENGINE


class QFunction(critics.QFunction):
    engine = ENGINE


class ContinuousQFunction(critics.ContinuousQFunction):
    engine = ENGINE


class StochasticPolicy(actors.StochasticPolicy):
    engine = ENGINE


class DeterministicPolicy(actors.DeterministicPolicy):
    engine = ENGINE


value_and_grad = gradients.Gradients(ENGINE).value_and_grad
mlp = factories.Factories(ENGINE).mlp
cnn = factories.Factories(ENGINE).cnn
memory_norm = MemoryFactories(ENGINE).memory_norm
memory_attention = MemoryFactories(ENGINE).memory_attention
short_term_memory = MemoryFactories(ENGINE).short_term_memory
