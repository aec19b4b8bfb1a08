"""The names that `rlnn_core` and every backend export alike."""

from rlnn_core.arguments.value_checks import checked
from rlnn_core.blocks.coefficients import CoefficientState
from rlnn_core.blocks.entropy_tuner import EntropyTunerState
from rlnn_core.control.envs.functional import FunctionalEnv
from rlnn_core.control.experience.rollout import Rollout, Transitions
from rlnn_core.control.networks.protocols import Evaluation, PPOStepConfig, Sample, TDStep
from rlnn_core.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    BackendError,
    CheckpointError,
    ConfigError,
    DataError,
    DivergedError,
    EnvError,
    GraphError,
    MissingExtraError,
    MixedBackendsError,
    ModelError,
    RewardError,
    RlnnError,
    RunFolderError,
    SamplerError,
    ShapeError,
    TracingError,
    WorkerError,
)
from rlnn_core.language.protocols import Completions, LanguageModel, Sampler, Sampling, Tokenizer
from rlnn_core.maths.actor_losses import discrete_sac_actor_loss, sac_actor_loss, td3_actor_loss
from rlnn_core.maths.advantages import gae, masked_gae
from rlnn_core.maths.bleu import bleu
from rlnn_core.maths.discrete import Bernoulli, MaskedCategorical, MultiCategorical
from rlnn_core.maths.distillation import distillation_advantages, distillation_loss
from rlnn_core.maths.distributional import (
    categorical_target,
    categorical_value_loss,
    quantile_target,
    quantile_value_loss,
)
from rlnn_core.maths.distributions import Categorical, Gaussian
from rlnn_core.maths.entropy_targets import continuous_target_entropy, discrete_target_entropy
from rlnn_core.maths.groups import (
    GroupSignal,
    combine_rewards,
    group_advantages,
    group_signal,
    multi_reward_advantages,
)
from rlnn_core.maths.kl import exact_kl_penalty, reference_kl_penalty
from rlnn_core.maths.linear_losses import linear_policy_loss
from rlnn_core.maths.linear_scores import TokenScores, linear_log_probs
from rlnn_core.maths.metrics import merge_metrics
from rlnn_core.maths.policy_losses import (
    decoupled_policy_loss,
    entropy_bonus,
    policy_loss,
    ppo_policy_loss,
    reinforce_loss,
)
from rlnn_core.maths.preferences import (
    bradley_terry_loss,
    dpo_loss,
    ipo_loss,
    kto_loss,
    orpo_loss,
    simpo_loss,
)
from rlnn_core.maths.reductions import aggregate, loss_denominator
from rlnn_core.maths.returns import lambda_returns, n_step_returns
from rlnn_core.maths.sampler import SamplerWeights, sampler_weights
from rlnn_core.maths.squashed import SquashedSample, TanhGaussian
from rlnn_core.maths.surrogates import CISPO, SAPO, LogRatioClip, RatioClip, Reinforce
from rlnn_core.maths.targets import q_learning_target, td3_target_actions, td_target, twin_q_target
from rlnn_core.maths.token_returns import (
    kl_shaped_rewards,
    overlong_penalty,
    reinforce_pp_advantages,
    remax_advantages,
    rewards_to_go,
)
from rlnn_core.maths.token_scores import (
    high_entropy_mask,
    sample_tokens,
    token_entropy,
    token_log_probs,
)
from rlnn_core.maths.tokens import completion_mask, position_ids, response_logp_positions
from rlnn_core.maths.value_losses import clipped_value_loss, huber_value_loss, squared_value_loss
from rlnn_core.maths.vtrace import vtrace
from rlnn_core.maths.whitening import whiten
from rlnn_core.memory_rl.protocols import MemoryCritic, MemoryModel, TurnMarkers, TurnTokenizer
from rlnn_core.presets import Preset, preset
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss, ValueLoss
from rlnn_core.records import Estimate, Loss, Trajectory
from rlnn_core.runtime.contract import Adam
from rlnn_core.tensor_data import TensorData

__all__ = [
    "CISPO",
    "SAPO",
    "Adam",
    "AdvantageEstimator",
    "ArgumentTypeError",
    "ArgumentValueError",
    "BackendError",
    "Bernoulli",
    "Categorical",
    "CheckpointError",
    "CoefficientState",
    "Completions",
    "ConfigError",
    "DataError",
    "DivergedError",
    "EntropyTunerState",
    "EnvError",
    "Estimate",
    "Evaluation",
    "FunctionalEnv",
    "Gaussian",
    "GraphError",
    "GroupSignal",
    "LanguageModel",
    "LogRatioClip",
    "Loss",
    "MaskedCategorical",
    "MemoryCritic",
    "MemoryModel",
    "MissingExtraError",
    "MixedBackendsError",
    "ModelError",
    "MultiCategorical",
    "PPOStepConfig",
    "PolicyLoss",
    "Preset",
    "RatioClip",
    "Reinforce",
    "RewardError",
    "RlnnError",
    "Rollout",
    "RunFolderError",
    "Sample",
    "Sampler",
    "SamplerError",
    "SamplerWeights",
    "Sampling",
    "ShapeError",
    "SquashedSample",
    "TDStep",
    "TanhGaussian",
    "TensorData",
    "TokenScores",
    "Tokenizer",
    "TracingError",
    "Trajectory",
    "Transitions",
    "TurnMarkers",
    "TurnTokenizer",
    "ValueLoss",
    "WorkerError",
    "aggregate",
    "bleu",
    "bradley_terry_loss",
    "categorical_target",
    "categorical_value_loss",
    "checked",
    "clipped_value_loss",
    "combine_rewards",
    "completion_mask",
    "continuous_target_entropy",
    "decoupled_policy_loss",
    "discrete_sac_actor_loss",
    "discrete_target_entropy",
    "distillation_advantages",
    "distillation_loss",
    "dpo_loss",
    "entropy_bonus",
    "exact_kl_penalty",
    "gae",
    "group_advantages",
    "group_signal",
    "high_entropy_mask",
    "huber_value_loss",
    "ipo_loss",
    "kl_shaped_rewards",
    "kto_loss",
    "lambda_returns",
    "linear_log_probs",
    "linear_policy_loss",
    "loss_denominator",
    "masked_gae",
    "merge_metrics",
    "multi_reward_advantages",
    "n_step_returns",
    "orpo_loss",
    "overlong_penalty",
    "policy_loss",
    "position_ids",
    "ppo_policy_loss",
    "preset",
    "q_learning_target",
    "quantile_target",
    "quantile_value_loss",
    "reference_kl_penalty",
    "reinforce_loss",
    "reinforce_pp_advantages",
    "remax_advantages",
    "response_logp_positions",
    "rewards_to_go",
    "sac_actor_loss",
    "sample_tokens",
    "sampler_weights",
    "simpo_loss",
    "squared_value_loss",
    "td3_actor_loss",
    "td3_target_actions",
    "td_target",
    "token_entropy",
    "token_log_probs",
    "twin_q_target",
    "vtrace",
    "whiten",
]
