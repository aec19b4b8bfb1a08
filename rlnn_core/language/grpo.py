"""Group relative policy optimisation (Shao et al. 2024).

Each update samples several completions of each prompt, scores them, estimates each one's advantage
over its group, and steps on a clipped policy loss. Those four stages follow, in that order.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from rlnn_core.arguments.binding import Bound
from rlnn_core.arrays import Array, HostArray
from rlnn_core.blocks.adapting import divisor, require_loss
from rlnn_core.blocks.hosting import ReferenceKL
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.dataflow import Batch, ModelCall, Step
from rlnn_core.errors import ModelError
from rlnn_core.language.agents.toolkit import Factories, Tool
from rlnn_core.language.data.examples import Example
from rlnn_core.language.data.tables import Source
from rlnn_core.language.diagnostics import groups_with_signal
from rlnn_core.language.dynamic_sampling import train_on_rounds
from rlnn_core.language.episodes import Episode, TokenizedPrompt, copies_of, sampling_noise
from rlnn_core.language.graph_learner import GraphLearner
from rlnn_core.language.grpo_blocks import blocks_for
from rlnn_core.language.interfaces import GENERATE, INFERENCE, TRAIN, Outputs, model_call
from rlnn_core.language.model.forward import Sequences
from rlnn_core.language.model.policy import Arrays, LanguageRole
from rlnn_core.language.overlap import DRAWING, Overlap
from rlnn_core.language.protocols import AnyTokenizer, Sampler
from rlnn_core.language.rewards.functions import RewardFunction
from rlnn_core.language.rewards.scorer import RewardScorer
from rlnn_core.maths.reductions import aggregate, loss_denominator
from rlnn_core.maths.sampler import behavior_weights, sampler_weights
from rlnn_core.maths.token_returns import overlong_penalty
from rlnn_core.maths.token_scores import high_entropy_mask
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss
from rlnn_core.records import Loss, Trajectory, mean_numbers
from rlnn_core.runtime.contract import Module

Model: TypeAlias = LanguageRole[GRPOConfig]
_log = logging.getLogger("rlnn")


class GRPO(GraphLearner):
    """Group relative policy optimisation of a language model.

    `config` names the model, the data and the rewards. Each keyword replaces one part.

    Args:
        config: A `GRPOConfig`.
        data: Training prompts, as a file or a list of rows.
        eval_data: Held-out prompts. By default a share of `data` is held out.
        rewards: Reward functions, called as TRL calls them, or the names of built-in ones.
        tools: Functions that the model may call, with type hints and docstrings, as in TRL.
        environment_factory: Makes an environment for each episode: one whose methods are tools,
            as in TRL, or one with `reset` and a `step` that takes text.
        model: A transformers, peft or mlx-lm model, or a module that is a `LanguageModel`.
        tokenizer: A Hugging Face tokenizer, or an object that is a `Tokenizer`.
        sampler: A `Sampler`, to draw completions in place of the model.
        estimator: An `AdvantageEstimator`, in place of the comparison within groups.
        policy_loss: A `PolicyLoss`. It is taken to be a mean over tokens unless it has a
            `reduce`, and is given `weights=` when there are any.
        device: Where to train. By default, the best device present.
    """

    algorithm = "grpo"
    _config_type = GRPOConfig
    config: GRPOConfig

    def __init__(
        self,
        config: GRPOConfig | None = None,
        *,
        data: Source | None = None,
        eval_data: Source | None = None,
        rewards: Sequence[RewardFunction | str] | None = None,
        tools: Sequence[Tool] | None = None,
        environment_factory: Factories | None = None,
        model: Module | None = None,
        tokenizer: AnyTokenizer | None = None,
        sampler: Sampler | None = None,
        estimator: AdvantageEstimator | None = None,
        policy_loss: PolicyLoss | None = None,
        device: str | None = None,
    ) -> None:
        self._configure(config)
        blocks_for(
            self.config, self.engine, estimator, policy_loss
        )  # Refuses before a model loads.
        if self.config.num_generations == 1 and estimator is None:
            _log.warning("with num_generations=1 a completion has no others to be compared with")
        super().__init__(
            grpo_graph(self.config, estimator=estimator, policy_loss=policy_loss),
            self.config,
            interfaces={
                "sample": sample,
                "reward": score,
                "reference": score_by_reference,
                "update": Update,
            },
            data=data,
            eval_data=eval_data,
            rewards=rewards,
            tools=tools,
            environment_factory=environment_factory,
            model=model,
            tokenizer=tokenizer,
            sampler=sampler,
            device=device,
        )
        if self.config.max_staleness:
            scores_here = bool(self.config.reward_model)
            self._overlap = Overlap(self.executor, self.runtime.ranks, scores_here=scores_here)

    def _run_graph(self, examples: Sequence[Example], context: Mapping[str, object]) -> Step:
        config, overlap, now = self.config, self._overlap, self.updates
        if not config.dynamic_sampling_rounds and overlap is None:
            return super()._run_graph(examples, context)

        def draw(number: int) -> Step:
            if overlap is None:
                return self.executor._run(
                    DRAWING, {"prompt": self._prompts_of(now, number)}, context
                )
            ahead = (
                () if number else range(now + 1, min(now + config.max_staleness + 1, self._total))
            )
            for key in [(now, number), *((update, 0) for update in ahead)]:
                state = self._trainer_state()._replace(global_step=key[0])
                overlap.begin(key, partial(self._prompts_of, *key), context, state)
            return overlap.finish((now, number))

        step = train_on_rounds(self.executor, draw, config.dynamic_sampling_rounds, context)
        if overlap is not None:
            step.stats["actorGen"]["staleness"] = now - step.data["input_ids"][0].policy_version
        return step

    def _prompts_of(self, update: int, number: int) -> list[TokenizedPrompt]:
        """An update's own, or with a `number` above 0, those of a further round."""
        examples = self._examples_of(update)
        size, which = len(examples), [update, number] if number else [update]
        own = self._some(self._task.train, size, *which, 1) if number else examples
        noise = sampling_noise(self.config, size, *which)
        return copies_of(own, self._tokens, noise, number * size)

    def _has_signal(self, episodes: Sequence[Episode], rewards: Sequence[float]) -> bool:
        masks_cuts = self.config.mask_truncated_completions
        trained = {x.group for x in episodes if not (masks_cuts and x.finish_reason == "length")}
        alone = self.config.num_generations == 1
        return bool(trained if alone else trained & groups_with_signal(episodes, rewards))


def grpo_graph(config: GRPOConfig, **own_blocks: object) -> list[ModelCall]:
    """Which model runs each stage, and what it reads and gives. An executor runs them in order."""
    call = partial(model_call, config)
    reference = [call("refInf", INFERENCE, "reference", "ref", ["input_ids"], ["reflogp"])]
    inputs = ["input_ids", "rew", *(["reflogp"] if config.kl_coeff else [])]
    return [
        call("actorGen", GENERATE, "sample", "actor", ["prompt"], ["input_ids"]),
        call("rewInf", INFERENCE, "reward", "rew", ["input_ids"], ["rew", "rew_parts"]),
        *(reference if config.kl_coeff else []),
        call("actorTrain", TRAIN, "update", "actor", inputs, (), **own_blocks),
    ]


def sample(actor: Model, batch: Batch) -> Outputs:
    """An `Episode` for each prompt. The batch holds `num_generations` copies of each."""
    return {"input_ids": actor.sample(batch["prompt"], batch)}


def score(scorer: RewardScorer, batch: Batch) -> Outputs:
    """Each episode's reward, which is NaN if no reward function scored it."""
    rewards = scorer.score(batch["input_ids"], batch.context["trainer_state"])
    return {"rew": rewards.totals.tolist(), "rew_parts": rewards.parts_by_row()}


def score_by_reference(reference: Model, batch: Batch) -> Outputs:
    """Each token's log-prob under the starting model, for the KL penalty."""
    return {"reflogp": reference.score(batch["input_ids"])}


class Update:
    """From scored episodes to optimiser steps."""

    def __init__(
        self, actor: Model, estimator: AdvantageEstimator | None, policy_loss: PolicyLoss | None
    ) -> None:
        self._actor, self._config, self._runtime = actor, actor.config, actor.replica.runtime
        self._blocks = blocks_for(self._config, self._runtime.engine, estimator, policy_loss)

    def __call__(self, batch: Batch) -> dict[str, float]:
        sequences = self._actor.sequences(batch["input_ids"])
        advantages = self.estimate(batch, sequences)
        if self._config.mask_truncated_completions:
            sequences = sequences.without([x.finish_reason == "length" for x in batch["input_ids"]])
            advantages = advantages * sequences.mask()
        return self.step(batch, sequences, advantages)

    def estimate(self, batch: Batch, sequences: Sequences) -> HostArray:
        """Each token's advantage. By default, (reward − its group's mean) / its group's spread."""
        config, estimator, runtime = self._config, self._blocks.estimator, self._runtime
        scores = np.array(batch["rew"])
        if config.overlong_buffer:
            lengths = np.array([len(episode.token_ids) for episode in batch["input_ids"]])
            limits = config.max_new_tokens, config.overlong_buffer
            scores += overlong_penalty(lengths, *limits, coef=config.overlong_coef)
        rewards, mask = sequences.on_last_tokens(scores.tolist()), sequences.mask()
        groups = np.array([episode.group for episode in batch["input_ids"]])
        engine = estimator.engine if isinstance(estimator, Bound) else runtime.engine
        if engine.owns(mask):  # rlnn's own estimator works on the host.
            estimate = estimator(Trajectory(rewards, mask=mask, group_ids=groups))
            return np.asarray(estimate.advantages, np.float32)
        rewards, mask, groups = map(
            runtime.asarray, (rewards.astype("f"), mask, groups.astype("i"))
        )
        estimate = estimator(Trajectory(rewards, mask=mask, group_ids=groups))
        return runtime.engine.to_numpy(estimate.advantages)

    def step(self, batch: Batch, sequences: Sequences, advantages: HostArray) -> dict[str, float]:
        """`num_iterations` optimiser steps on `loss`."""
        config, mask, has_signal = self._config, sequences.mask(), advantages.any(axis=1)
        tables = {"advantages": advantages, **self._fixed_scores(batch, sequences)}
        trained = np.asarray(has_signal | (not self._blocks.skips_idle_rows))
        pieces = [[row for row in piece if trained[row]] for piece in batch.pieces]
        # The denominator is the whole update's, with the rows that are skipped.
        if config.aggregation == "dr_grpo":
            denominator = float(len(mask) * config.max_completion_length)
        else:
            denominator = float(divisor(mask, self._blocks.reduce))
        numbers = {"denominator": denominator, "tokens": max(1, int(mask[trained].sum()))}
        step = partial(
            self._actor.step,
            self.loss,
            sequences,
            pieces,
            tables,
            numbers,
            by_token=self._blocks.by_token,
        )
        history = [step(batch.context["learning_rate"]) for _ in range(config.num_iterations)]
        idle = {"policy_reward": 0.0, "kl": 0.0}
        return {**idle, **mean_numbers(history), "signal_fraction": float(has_signal.mean())}

    def loss(self, log_probs: Array, mask: Array, tables: Arrays, numbers: Arrays) -> Loss[Array]:
        """One micro-batch's share of policy loss + kl_coeff · KL, as a function of `log_probs`."""
        engine, blocks = self._runtime.engine, self._blocks
        old = tables.get("old_log_probs", engine.stop_gradient(log_probs))
        weights, means = tables.get("weights"), {}
        if (drawn := tables.get("sampler_log_probs")) is not None:
            is_stale = self._config.max_staleness > 0  # The loss is then `decoupled_policy_loss`.
            correction = (behavior_weights if is_stale else sampler_weights)(
                old, drawn, mask
            ).weights
            weights = correction if weights is None else weights * correction
            means["sampler_weight"] = aggregate(correction, mask)
            means["sampler_gap"] = aggregate(engine.xp.abs(old - drawn), mask)
        options = {} if weights is None else {"weights": weights}
        policy = blocks.policy_loss(log_probs, old, tables["advantages"], mask, **options)
        total = require_loss("policy_loss", policy).value
        share = divisor(mask, blocks.reduce) / numbers["denominator"]
        metrics = {"policy_reward": -total * share}
        if (reference := tables.get("ref_log_probs")) is not None:
            kl = ReferenceKL(blocks.kl_estimator, blocks.kl_cap)(log_probs, old, reference, mask)
            total = total + self._config.kl_coeff * aggregate(kl, mask, reduce=blocks.reduce)
            means["kl"] = aggregate(kl, mask)
        means |= {name: x for name, x in policy.metrics.items() if name != "count"}
        of_tokens = loss_denominator(mask) / numbers["tokens"]
        return Loss(total * share, metrics | {name: x * of_tokens for name, x in means.items()})

    def _fixed_scores(self, batch: Batch, sequences: Sequences) -> dict[str, HostArray]:
        """The log-probs and weights that stay the same through an update's steps."""
        config, tables = self._config, {}
        if (drawn := [episode.sampler_log_probs for episode in batch["input_ids"]])[0] is not None:
            tables["sampler_log_probs"] = sequences.table(drawn)
        elif config.max_staleness:
            raise ModelError("max_staleness needs your sampler's log_probs, to correct for it")
        if "reflogp" in batch:
            tables["ref_log_probs"] = sequences.table(batch["reflogp"])
        scores = partial(self._actor.replica.score, sequences, ranks=self._runtime.ranks)
        if config.entropy_filter.enabled:
            tables["old_log_probs"], entropy = scores(entropy=True)
            quantile = config.entropy_filter.top_entropy_quantile
            entropy = sequences.with_exact_ties(entropy)
            tables["weights"] = high_entropy_mask(entropy, sequences.mask(), quantile=quantile)
        elif config.num_iterations > 1:  # Otherwise the one step starts from the old policy.
            (tables["old_log_probs"],) = scores()
        return tables
