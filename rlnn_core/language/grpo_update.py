"""GRPO's update: from scored completions to optimiser steps."""

from functools import partial
from typing import Any, cast

import numpy as np

from rlnn_core.arrays import Array, HostArray
from rlnn_core.blocks.adapting import divisor
from rlnn_core.config.grpo import GRPOConfig
from rlnn_core.control.networks.outputs import require_loss
from rlnn_core.dataflow.worker import Batch
from rlnn_core.language.grpo_recipe import recipe
from rlnn_core.language.model.policy import LanguageRole
from rlnn_core.maths.kl import reference_kl_penalty
from rlnn_core.maths.reductions import aggregate, loss_denominator
from rlnn_core.maths.sampler import sampler_weights
from rlnn_core.maths.token_scores import high_entropy_mask
from rlnn_core.records import Loss, Trajectory, mean_numbers


class GRPOUpdate:
    """The interface of the graph's training call."""

    def __init__(self, model: LanguageRole, **parts: Any) -> None:
        self._model, self._replica = model, model.replica
        self._config = cast(GRPOConfig, model.config)
        self._recipe = recipe(self._config, model.replica.runtime.engine, **parts)

    def __call__(self, batch: Batch) -> dict[str, float]:
        config, sequences = self._config, self._model.sequences(batch["input_ids"])
        mask, score = (
            sequences.mask(),
            partial(self._replica.score, ranks=self._replica.runtime.ranks),
        )
        group_ids = np.array([reply.prompt.group for reply in batch["input_ids"]])
        tables = {
            "advantages": self._advantages(sequences.on_last_tokens(batch["rew"]), group_ids, mask)
        }
        for name, key in (("sampler_log_probs", "sampler_logp"), ("ref_log_probs", "reflogp")):
            if key in batch and batch[key][0] is not None:
                tables[name] = sequences.table(batch[key])
        if config.entropy_filter.enabled:
            tables["old_log_probs"], entropy = score(sequences, entropy=True)
            quantile = config.entropy_filter.top_entropy_quantile
            tables["weights"] = high_entropy_mask(entropy, mask, quantile=quantile)
        elif config.num_iterations > 1:
            (tables["old_log_probs"],) = score(sequences)
        has_signal = tables["advantages"].any(axis=1)
        trained: Any = has_signal | (not self._recipe.skips_idle_rows)
        pieces = [[row for row in piece if trained[row]] for piece in batch.pieces]
        numbers = {
            "denominator": self._denominator(mask),
            "tokens": max(1, int(mask[trained].sum())),
        }
        step = partial(
            self._model.trainer.step, self._objective, sequences, pieces, tables, numbers
        )
        history = [step(batch.context["learning_rate"]) for _ in range(config.num_iterations)]
        idle = {"policy_reward": 0.0, "kl": 0.0}
        return {**idle, **mean_numbers(history), "signal_fraction": float(has_signal.mean())}

    def _advantages(
        self, token_rewards: HostArray, group_ids: HostArray, mask: HostArray
    ) -> HostArray:
        """rlnn's own estimator works on the host."""
        estimator, runtime = self._recipe.estimator, self._replica.runtime
        if getattr(estimator, "engine", runtime.engine).owns(mask):
            estimate = estimator(Trajectory(token_rewards, mask=mask, group_ids=group_ids))
            return np.asarray(estimate.advantages, np.float32)
        native = map(runtime.asarray, (token_rewards.astype("f"), mask, group_ids.astype("i")))
        estimate = estimator(Trajectory(next(native), mask=next(native), group_ids=next(native)))
        return runtime.engine.to_numpy(estimate.advantages)

    def _denominator(self, mask: HostArray) -> float:
        """Of the whole update, with the rows that are skipped."""
        if self._config.aggregation == "dr_grpo":
            return float(len(mask) * self._config.max_completion_length)
        return float(divisor(mask, self._recipe.reduce))

    def _objective(
        self, log_probs: Array, mask: Array, tables: dict[str, Array], numbers: dict[str, Array]
    ) -> Loss[Array]:
        engine, recipe = self._replica.runtime.engine, self._recipe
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
        share = divisor(mask, self._recipe.reduce) / numbers["denominator"]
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
