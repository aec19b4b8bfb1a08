"""PPO on a language model's tokens, with a critic and a reference (Ouyang et al. 2022)."""

import math
from collections.abc import Sequence
from typing import Any

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.token_ppo import TokenPPOConfig
from rlnn_core.dataflow.worker import Batch
from rlnn_core.language.data.tables import Source
from rlnn_core.language.graph_learner import GraphLearner
from rlnn_core.language.graphs import token_ppo_graph
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.protocols import Tokenizer
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.maths.advantages import masked_gae
from rlnn_core.maths.kl import reference_kl_penalty
from rlnn_core.maths.policy_losses import ppo_policy_loss
from rlnn_core.maths.value_losses import clipped_value_loss
from rlnn_core.records import Estimate, Loss
from rlnn_core.runtime.contract import Module


class TokenPPO(GraphLearner):
    """The critic is a copy of the starting model with a value head. Keywords are as for `GRPO`."""

    algorithm = "token-ppo"
    _config_type = TokenPPOConfig
    config: TokenPPOConfig

    def __init__(
        self,
        config: TokenPPOConfig | None = None,
        *,
        data: Source | None = None,
        eval_data: Source | None = None,
        rewards: Sequence[RewardFunction | str] | None = None,
        model: Module | None = None,
        tokenizer: Tokenizer | None = None,
        device: str | None = None,
    ) -> None:
        self._configure(config)
        super().__init__(
            token_ppo_graph(self.config),
            self.config,
            interfaces={"ppo_actor": train_actor, "ppo_critic": train_critic},
            data=data,
            eval_data=eval_data,
            rewards=rewards,
            model=model,
            tokenizer=tokenizer,
            device=device,
        )


def train_actor(model: LanguageRole, batch: Batch) -> dict[str, float]:
    config, batch = model.config, _scored_rows(batch)
    return model.train(
        _actor_loss,
        batch["input_ids"],
        batch,
        old_log_probs=batch["oldlogp"],
        ref_log_probs=batch["reflogp"],
        advantages=_estimate(model, batch).advantages,
        clip_eps=config.clip_eps,
        kl_coeff=config.kl_coeff,
    )


def train_critic(model: LanguageRole, batch: Batch) -> dict[str, float]:
    config: Any = model.config
    batch = _scored_rows(batch)
    return model.train(
        _critic_loss,
        batch["input_ids"],
        batch,
        rate_factor=config.critic_rate_factor,
        old_values=batch["oldvalue"],
        returns=_estimate(model, batch).returns,
        clip_eps=config.value_clip_eps,
    )


def _scored_rows(batch: Batch) -> Batch:
    """An unscored sequence is not one with a reward of 0."""
    return batch.keeping([not math.isnan(reward) for reward in batch["rew"]])


def _estimate(model: LanguageRole, batch: Batch) -> Estimate[HostArray]:
    config: Any = model.config
    sequences = model.sequences(batch["input_ids"])
    rewards, values = sequences.on_last_tokens(batch["rew"]), sequences.table(batch["oldvalue"])
    return masked_gae(
        rewards, values, sequences.mask(), config.gamma, config.lam, whiten=config.whiten_advantages
    )


def _actor_loss(log_probs: Array, mask: Array, **given: Array) -> Loss[Array]:
    old, advantages = given["old_log_probs"], given["advantages"]
    policy = ppo_policy_loss(log_probs, old, advantages, mask, given["clip_eps"])
    kl = reference_kl_penalty(log_probs, given["ref_log_probs"], mask)
    return Loss(policy + given["kl_coeff"] * kl, {"policy_reward": -policy, "kl": kl})


def _critic_loss(
    values: Array, mask: Array, old_values: Array, returns: Array, clip_eps: Array
) -> Any:
    return clipped_value_loss(values, old_values, returns, mask, clip_eps)
