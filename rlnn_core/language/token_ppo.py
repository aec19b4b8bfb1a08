"""PPO on a language model's tokens, with a critic and a reference (Ouyang et al. 2022).

Each update samples completions, scores them, estimates each token's advantage by GAE, and steps the
actor and the critic. Those four stages follow, in that order.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import TypeAlias

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.language import LanguageConfig
from rlnn_core.config.token_ppo import TokenPPOConfig
from rlnn_core.dataflow import Batch, ModelCall
from rlnn_core.language.agents.toolkit import Factories, Tool
from rlnn_core.language.data.tables import Source
from rlnn_core.language.graph_learner import GraphLearner
from rlnn_core.language.interfaces import GENERATE, INFERENCE, TRAIN, Outputs, model_call, reward
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.language.protocols import AnyTokenizer
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.maths.advantages import masked_gae
from rlnn_core.maths.kl import reference_kl_penalty
from rlnn_core.maths.policy_losses import ppo_policy_loss
from rlnn_core.maths.value_losses import clipped_value_loss
from rlnn_core.records import Estimate, Loss
from rlnn_core.runtime.contract import Module

Model: TypeAlias = LanguageRole[TokenPPOConfig]


class TokenPPO(GraphLearner):
    """PPO of a language model. The critic is a copy of the starting model, with a value head.

    `config` names the model, the data and the rewards. Each keyword replaces one part.

    Args:
        config: A `TokenPPOConfig`.
        data: Training prompts, as a file or a list of rows.
        eval_data: Held-out prompts. By default a share of `data` is held out.
        rewards: Reward functions, called as TRL calls them, or the names of built-in ones.
        tools: Functions that the model may call, with type hints and docstrings, as in TRL.
        environment_factory: Makes an environment for each episode: one whose methods are tools,
            as in TRL, or one with `reset` and a `step` that takes text.
        model: A transformers, peft or mlx-lm model, or a module that is a `LanguageModel`.
        tokenizer: A Hugging Face tokenizer, or an object that is a `Tokenizer`.
        device: Where to train. By default, the best device present.
    """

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
        tools: Sequence[Tool] | None = None,
        environment_factory: Factories | None = None,
        model: Module | None = None,
        tokenizer: AnyTokenizer | None = None,
        device: str | None = None,
    ) -> None:
        self._configure(config)
        super().__init__(
            token_ppo_graph(self.config),
            self.config,
            interfaces={
                "sample": sample,
                "reward": reward,
                "reference": score_by_reference,
                "values": score_by_critic,
                "ppo_actor": step_actor,
                "ppo_critic": step_critic,
            },
            data=data,
            eval_data=eval_data,
            rewards=rewards,
            tools=tools,
            environment_factory=environment_factory,
            model=model,
            tokenizer=tokenizer,
            device=device,
        )


def token_ppo_graph(config: LanguageConfig) -> list[ModelCall]:
    """Which model runs each stage, and what it reads and gives. An executor runs them in order."""
    call = partial(model_call, config)
    inputs = ["input_ids", "oldlogp", "reflogp", "rew", "oldvalue"]
    return [
        call("actorGen", GENERATE, "sample", "actor", ["prompt"], ["input_ids", "oldlogp"]),
        call("rewInf", INFERENCE, "reward", "rew", ["input_ids"], ["rew"]),
        call("refInf", INFERENCE, "reference", "ref", ["input_ids"], ["reflogp"]),
        call("criticInf", INFERENCE, "values", "critic", ["input_ids"], ["oldvalue"]),
        call("actorTrain", TRAIN, "ppo_actor", "actor", inputs),
        call("criticTrain", TRAIN, "ppo_critic", "critic", inputs),
    ]


def sample(actor: Model, batch: Batch) -> Outputs:
    """An `Episode` for each prompt, and its tokens' log-probs before the update."""
    episodes = actor.sample(batch["prompt"], batch)
    return {"input_ids": episodes, "oldlogp": actor.score(episodes)}


def score_by_reference(reference: Model, batch: Batch) -> Outputs:
    return {"reflogp": reference.score(batch["input_ids"])}


def score_by_critic(critic: Model, batch: Batch) -> Outputs:
    return {"oldvalue": critic.score(batch["input_ids"])}


def estimate(model: Model, batch: Batch) -> Estimate[HostArray]:
    """Each token's advantage and return, from a reward on the last token."""
    config, sequences = model.config, model.sequences(batch["input_ids"])
    rewards, values = sequences.on_last_tokens(batch["rew"]), sequences.table(batch["oldvalue"])
    return masked_gae(
        rewards, values, sequences.mask(), config.gamma, config.lam, whiten=config.whiten_advantages
    )


def step_actor(actor: Model, batch: Batch) -> dict[str, float]:
    batch = _scored_rows(batch)
    return actor.train(
        actor_loss,
        batch["input_ids"],
        batch,
        old_log_probs=batch["oldlogp"],
        ref_log_probs=batch["reflogp"],
        advantages=estimate(actor, batch).advantages,
        clip_eps=actor.config.clip_eps,
        kl_coeff=actor.config.kl_coeff,
    )


def actor_loss(log_probs: Array, mask: Array, **given: Array) -> Loss[Array]:
    old, advantages = given["old_log_probs"], given["advantages"]
    policy = ppo_policy_loss(log_probs, old, advantages, mask, given["clip_eps"])
    kl = reference_kl_penalty(log_probs, given["ref_log_probs"], mask)
    return Loss(policy + given["kl_coeff"] * kl, {"policy_reward": -policy, "kl": kl})


def step_critic(critic: Model, batch: Batch) -> dict[str, float]:
    batch = _scored_rows(batch)
    return critic.train(
        critic_loss,
        batch["input_ids"],
        batch,
        rate_factor=critic.config.critic_rate_factor,
        old_values=batch["oldvalue"],
        returns=estimate(critic, batch).returns,
        clip_eps=critic.config.value_clip_eps,
    )


def critic_loss(
    values: Array, mask: Array, old_values: Array, returns: Array, clip_eps: Array
) -> Array:
    return clipped_value_loss(values, old_values, returns, mask, clip_eps)


def _scored_rows(batch: Batch) -> Batch:
    """An unscored sequence is not one with a reward of 0."""
    return batch.keeping([not math.isnan(reward) for reward in batch["rew"]])
