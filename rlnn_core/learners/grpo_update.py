"""GRPO's update: from scored completions to optimiser steps."""

from typing import Any

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.learners.env_learner import mean_metrics
from rlnn_core.learners.grpo_recipe import Recipe
from rlnn_core.lm.packing import Packed
from rlnn_core.lm.replica import Replica, Sequences
from rlnn_core.lm.trainer import Trainer
from rlnn_core.maths.kl import reference_kl_penalty
from rlnn_core.maths.reductions import aggregate, loss_denominator
from rlnn_core.maths.sampler import sampler_weights
from rlnn_core.maths.token_scores import high_entropy_mask
from rlnn_core.networks.outputs import require_loss
from rlnn_core.records import Loss, Trajectory
from rlnn_core.runtime import Module


class GRPOUpdate:
    def __init__(self, replica: Replica, config: GRPOConfig, recipe: Recipe) -> None:
        self._replica, self._config, self._recipe = replica, config, recipe
        self.trainer = Trainer(replica, self._objective)

    def __call__(
        self,
        sequences: Sequences,
        rewards: HostArray,
        group_ids: HostArray,
        tables: dict[str, HostArray],
        learning_rate: float,
    ) -> dict[str, float]:
        """`tables` may hold `ref_log_probs`, and `sampler_log_probs` to correct for."""
        config, mask = self._config, sequences.mask()
        tables = {**tables, "advantages": self._advantages(rewards, group_ids, mask)}
        if config.entropy_filter.enabled:
            tables["old_log_probs"], entropy = self._replica.score(sequences, entropy=True)
            quantile = config.entropy_filter.top_entropy_quantile
            tables["weights"] = high_entropy_mask(entropy, mask, quantile=quantile)
        elif config.num_iterations > 1:
            (tables["old_log_probs"],) = self._replica.score(sequences)
        has_signal = tables["advantages"].any(axis=1)
        rows = np.flatnonzero(has_signal | (not self._recipe.skips_idle_rows)).tolist()
        numbers = {"denominator": self._denominator(mask), "tokens": max(1, int(mask[rows].sum()))}
        history = [
            self.trainer.step(sequences, rows, tables, numbers, learning_rate)
            for _ in range(config.num_iterations)
        ]
        idle = {"policy_reward": 0.0, "kl": 0.0}
        return {**idle, **mean_metrics(history), "signal_fraction": float(has_signal.mean())}

    def _advantages(self, rewards: HostArray, group_ids: HostArray, mask: HostArray) -> HostArray:
        """Each reward sits on its row's last token. rlnn's own estimator works on the host."""
        estimator, runtime = self._recipe.estimator, self._replica.runtime
        token_rewards = np.zeros(mask.shape)
        token_rewards[np.arange(len(mask)), mask.sum(axis=1) - 1] = rewards
        if getattr(estimator, "engine", runtime.engine).owns(mask):
            estimate = estimator(Trajectory(token_rewards, mask=mask, group_ids=group_ids))
            return np.asarray(estimate.advantages, np.float32)
        native = map(runtime.asarray, (token_rewards.astype("f"), mask, group_ids.astype("i")))
        estimate = estimator(Trajectory(next(native), mask=next(native), group_ids=next(native)))
        return runtime.engine.to_numpy(estimate.advantages)

    def _denominator(self, mask: HostArray) -> float:
        """Of the whole update, with the rows that are skipped."""
        if self._config.aggregation == "dr_grpo":
            return len(mask) * self._config.max_completion_length
        return float(self._count(mask))

    def _count(self, mask: Array) -> Any:
        reduce = self._recipe.reduce
        return 1 if reduce == "sum" else loss_denominator(mask, reduce=reduce)

    def _objective(
        self, model: Module, packed: Packed, tables: dict[str, Array], numbers: dict[str, Array]
    ) -> Loss[Array]:
        engine, recipe, mask = self._replica.runtime.engine, self._recipe, packed.mask
        log_probs = self._replica.log_probs(model, packed)
        old = tables.get("old_log_probs", engine.stop_gradient(log_probs))
        weights, means = tables.get("weights"), {}
        if (drawn := tables.get("sampler_log_probs")) is not None:
            correction = sampler_weights(old, drawn, mask).weights
            weights = correction if weights is None else weights * correction
            means["sampler_weight"] = aggregate(correction, mask)
            means["sampler_gap"] = aggregate(engine.xp.abs(old - drawn), mask)
        options = {} if weights is None else {"weights": weights}
        policy = recipe.policy_loss(log_probs, old, tables["advantages"], mask, **options)
        total = require_loss("policy_loss", policy).value
        share = self._count(mask) / numbers["denominator"]
        metrics = {"policy_reward": -total * share}
        if (reference := tables.get("ref_log_probs")) is not None:
            drift: Any = {"old_log_probs": old} if recipe.kl["estimator"] == "k3_ratio" else {}
            kl = reference_kl_penalty(
                log_probs, reference, mask, reduce="none", **recipe.kl, **drift
            )
            total = total + self._config.kl_coeff * aggregate(kl, mask, reduce=recipe.reduce)
            means["kl"] = aggregate(kl, mask)
        means |= {name: x for name, x in policy.metrics.items() if name != "count"}
        of_tokens = loss_denominator(mask) / numbers["tokens"]
        return Loss(total * share, metrics | {name: x * of_tokens for name, x in means.items()})
