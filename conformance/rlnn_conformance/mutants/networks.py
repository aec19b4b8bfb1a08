"""Faults in the network protocols, and in what they need of a runtime."""

from rlnn_conformance.mutants.mutant import Mutant

_ACTORS, _CRITICS = "rlnn_core.control.networks.actors:", "rlnn_core.control.networks.critics:"

MUTANTS = (
    Mutant(
        "SAC's actor gets no gradient through the critic",
        "gradient-routing",
        f"{_ACTORS}StochasticPolicy._actor_step",
        "twin_q_values(observations, actions)",
        "twin_q_values(observations, self.engine.stop_gradient(actions))",
        "StochasticPolicy",
    ),
    Mutant(
        "TD3's actor climbs the second critic",
        "wrong-formula",
        f"{_ACTORS}DeterministicPolicy._actor_step",
        "critic.q_value(observations, network._act(observations))",
        "critic.twin_q_values(observations, network._act(observations))[1]",
        "DeterministicPolicy",
    ),
    Mutant(
        "td_step ignores its weights",
        "config-mismatch",
        f"{_CRITICS}QFunction._td_step",
        "(values, targets, weights)",
        "(values, targets)",
        "QFunction",
    ),
    Mutant(
        "the twins' step minimises their mean",
        "loss-normaliser",
        f"{_CRITICS}ContinuousQFunction._critic_step",
        "first + second,",
        "first + second - (first + second - self.engine.stop_gradient(first + second)) / 2,",
        "ContinuousQFunction",
    ),
    Mutant(
        "ppo_step never clips its gradient",
        "config-mismatch",
        "rlnn_core.control.networks.actor_critic:ActorCritic._ppo_step",
        ", config['max_grad_norm']",
        "",
        "ActorCritic",
    ),
    Mutant(
        "a target moves 1 − τ of the way",
        "wrong-formula",
        "rlnn_torch.runtime:TorchRuntime.blend",
        "lerp_(new, tau)",
        "lerp_(new, 1 - tau)",
        "DeterministicPolicy",
    ),
    Mutant(
        "a target is the online module itself",
        "in-place",
        "rlnn_mlx.runtime:MlxRuntime.clone",
        "cloned(module)",
        "module",
        "QFunction",
        "mlx",
    ),
    Mutant(
        "restored moments start from step 0",
        "resume-state",
        "rlnn_torch.optimizer:TorchOptimizer.set_moments",
        "int(moments['steps'])",
        "0",
        "runtime",
    ),
    Mutant(
        "the convolution kernel swaps height and width",
        "memory-layout",
        "rlnn_torch.engine:TorchEngine.conv2d",
        "weight.movedim(3, 1)",
        "weight.transpose(3, 1)",
        "engine",
    ),
)
