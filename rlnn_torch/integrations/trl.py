"""TRL's `GRPOTrainer`, with an rlnn policy loss and advantage estimator."""

import inspect
import math
import warnings
from dataclasses import fields
from functools import partial
from typing import Any, TypeAlias, TypedDict

import torch

from rlnn_core.blocks import adapting, hosting
from rlnn_core.errors import ArgumentValueError, BackendError, require_extra
from rlnn_core.maths.groups import combine_rewards
from rlnn_core.maths.kl import Estimator
from rlnn_core.maths.linear_losses import is_by_token
from rlnn_core.maths.policy_losses import entropy_bonus
from rlnn_core.maths.reductions import Reduce, aggregate
from rlnn_core.maths.sampler import sampler_weights
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss
from rlnn_core.records import Loss
from rlnn_torch.engine import ENGINE
from rlnn_torch.integrations import _trl_head
from rlnn_torch.integrations._outcomes import outcome_advantages

require_extra("trl", "trl")

import trl  # noqa: E402

__all__ = ["GRPOTrainer"]

_TESTED = ("1.20", "1.21")
_STOCK_SCORES = trl.GRPOTrainer._get_per_token_logps_and_entropies
_REPLACED = {
    "policy_loss": (
        *("loss_type", "epsilon", "epsilon_high", "delta", "importance_sampling_level"),
        *("sapo_temperature_pos", "sapo_temperature_neg"),
        *("vespo_k_pos", "vespo_lambda_pos", "vespo_k_neg", "vespo_lambda_neg"),
    ),
    "estimator": ("scale_rewards", "multi_objective_aggregation"),
}

_Batch: TypeAlias = dict[str, torch.Tensor]
"""TRL's batch. The entries that rlnn reads are all tensors."""


class _Scaling(TypedDict):
    reduce: Reduce
    denominator: torch.Tensor | float


class GRPOTrainer(trl.GRPOTrainer):  # type: ignore[misc]
    """TRL's trainer, with rlnn's loss or advantages. A part that is left out stays TRL's.

    The KL term keeps TRL's `beta` as its weight, since that also decides whether a reference model
    is loaded. It uses the loss's `kl_estimator` and `kl_cap` if it has them.

    Where the loss and the model allow it, the loss comes straight from the hidden states, as in
    `linear_policy_loss`.

    Args:
        *args, **kwargs: TRL's own.
        policy_loss: A `PolicyLoss`, in place of TRL's `loss_type`.
        estimator: An `AdvantageEstimator` that needs at most `mask` and `group_ids`.
        allow_untested_trl: Accept a version of TRL that this adapter has not been tested with.
    """

    def __init__(
        self,
        *args: object,
        policy_loss: PolicyLoss | None = None,
        estimator: AdvantageEstimator | None = None,
        allow_untested_trl: bool = False,
        **kwargs: object,
    ) -> None:
        if ".".join(trl.__version__.split(".")[:2]) not in _TESTED and not allow_untested_trl:
            raise BackendError(
                f"this adapter overrides TRL's private methods, and is tested with TRL "
                f"{' and '.join(_TESTED)}, not {trl.__version__}; install one of those, or check "
                "its loss against stock TRL's yourself and pass allow_untested_trl=True"
            )
        if estimator is not None:
            hosting.require_estimator(ENGINE, estimator, "TRL's GRPOTrainer", ("mask", "group_ids"))
        hosting.require_backend(ENGINE, "policy_loss", policy_loss)
        self.policy_loss, self.estimator = policy_loss, estimator
        super().__init__(*args, **kwargs)
        self._check_settings()

    def __repr__(self) -> str:
        parts = (f"{name}={vars(self).get(name)!r}" for name in _REPLACED)
        return f"{type(self).__name__}({', '.join(parts)})"

    def _check_settings(self) -> None:
        defaults = {field.name: field.default for field in fields(trl.GRPOConfig)}
        for part, names in _REPLACED.items():
            for name in names if getattr(self, part) is not None else ():
                if (given := getattr(self.args, name)) != defaults[name]:
                    warnings.warn(hosting.no_effect("TRL", name, part, given), stacklevel=3)
        if self.policy_loss is None:
            return
        self._loss = adapting.per_token(self.policy_loss, "beta", kl_coef=self.beta)
        if self.use_adaptive_entropy:
            raise ArgumentValueError("use_adaptive_entropy is part of TRL's own loss; drop one")
        weighting = {
            "top_entropy_quantile": self.top_entropy_quantile < 1,
            "off_policy_mask_threshold": self.off_policy_mask_threshold is not None,
            "vllm_importance_sampling_correction": self._corrects_for_vllm(),
        }
        for setting in filter(weighting.get, weighting):
            hosting.require_weights(self._loss, setting)
        theirs: Estimator = "k3_ratio" if self.args.use_bias_correction_kl else "k3"
        self._kl = hosting.ReferenceKL.of(self._loss, "TRL", theirs, self.beta)

    def _calculate_rewards(self, *args: object, **kwargs: object) -> torch.Tensor:
        rewards: torch.Tensor = super()._calculate_rewards(*args, **kwargs)
        self._all_rewards = rewards
        return rewards

    def _generate_and_score_completions(self, inputs: object) -> _Batch:
        batch: _Batch = super()._generate_and_score_completions(inputs)
        if self.estimator is not None:
            own, ranks = _loss_mask(batch), self.accelerator
            everyones = ranks.gather(ranks.pad_across_processes(own.int(), dim=1)).bool()
            advantages, first = (
                self._estimate(self.estimator, everyones),
                ranks.process_index * len(own),
            )
            batch["advantages"] = advantages[first : first + len(own), : own.shape[1]]
        return batch

    def _estimate(self, estimator: AdvantageEstimator, mask: torch.Tensor) -> torch.Tensor:
        """For all ranks' rows, as a group may span ranks."""
        scores = combine_rewards(self._all_rewards, weights=self.reward_weights.tolist())
        size = self.num_generations if self.model.training else self.num_generations_eval
        groups = torch.arange(len(mask), device=mask.device) // size
        advantages = outcome_advantages(estimator, scores, mask, groups)
        logged = self._logs["advantages"]
        by_row = advantages.sum(1) / mask.sum(1).clamp(min=1)
        for back, value in zip(range(1, len(logged) + 1), reversed(by_row.tolist()), strict=False):
            logged[-back] = value
        return advantages

    def _compute_loss(self, model: torch.nn.Module, inputs: _Batch) -> torch.Tensor:
        # TRL trims a micro-batch's padding, but not from advantages that have a time axis.
        rows, width = inputs["completion_ids"].shape
        inputs = {**inputs, "advantages": inputs["advantages"].reshape(rows, -1)[:, :width]}
        if self.policy_loss is None:
            stock: torch.Tensor = super()._compute_loss(model, inputs)
            return stock
        if self._skips_trls_head(inputs):
            objective = partial(self._objective, inputs)
            loss = _trl_head.loss(self, model, *_sequences(inputs), _loss_mask(inputs), objective)
        else:
            loss = self._loss_of_trls_scores(model, inputs)
        self._log_means(loss.metrics, _loss_mask(inputs).sum())
        return loss.value

    def _skips_trls_head(self, inputs: _Batch) -> bool:
        """Whether each token's gradient follows from its own log-prob, as `_trl_head` needs."""
        parts = hosting.surrogate_of(self._loss)
        has_old = inputs.get("old_per_token_logps") is not None
        by_row = self._corrects_for_vllm() and "sequence" in self.vllm_importance_sampling_mode
        return (
            parts is not None
            and is_by_token(*parts)
            and self.top_entropy_quantile >= 1
            and self.entropy_coef == 0
            and self.off_policy_mask_threshold is None
            and (has_old or not by_row)
            and not self.aux_loss_enabled
            and not self._extras(inputs)
            and _trl_head.is_plain(self, compared_with_trls=has_old or self.beta != 0)
            # A subclass may score tokens in a way of its own.
            and type(self)._get_per_token_logps_and_entropies is _STOCK_SCORES
        )

    def _loss_of_trls_scores(self, model: torch.nn.Module, inputs: _Batch) -> Loss[torch.Tensor]:
        log_probs, entropy, router_loss = self._scored(model, inputs)
        mask, steps, uncertain = _loss_mask(inputs), self._micro_batches(), None
        if self.top_entropy_quantile < 1:
            uncertain = self.get_high_entropy_mask(entropy, mask, 1 - self.top_entropy_quantile)
        value, metrics = self._objective(inputs, log_probs, uncertain)
        metrics = {**metrics, "entropy": aggregate(entropy, mask)}
        if self.entropy_coef != 0:
            counted = mask if uncertain is None else uncertain
            value = value + entropy_bonus(entropy, counted, coef=self.entropy_coef) / steps
        if self.aux_loss_enabled:
            value = value + self.router_aux_loss_coef * router_loss / steps
            metrics["aux_loss"] = router_loss
        return Loss(value, metrics)

    def _objective(
        self, inputs: _Batch, log_probs: torch.Tensor, uncertain: torch.Tensor | None = None
    ) -> Loss[torch.Tensor]:
        """This micro-batch's share of the policy loss and the KL term."""
        mask, old = _loss_mask(inputs), inputs.get("old_per_token_logps")
        old = log_probs.detach() if old is None else old
        advantages = inputs["advantages"].expand(mask.shape)
        scaling = self._scaling(adapting.reduction_of(self._loss), inputs)
        weights = self._weights(inputs, log_probs, old, advantages, uncertain)
        arrays = (log_probs, old, advantages, mask)
        loss = hosting.share_of(self._loss, arrays, weights, scaling["denominator"])
        if self.beta == 0:
            return loss
        kl = self._kl(log_probs, old, inputs["ref_per_token_logps"], mask)
        value = loss.value + self.beta * aggregate(kl, mask, **scaling)
        return Loss(value, {**loss.metrics, "kl": aggregate(kl, mask)})

    def _scored(self, model: torch.nn.Module, inputs: _Batch) -> Any:
        return self._get_per_token_logps_and_entropies(
            *(model, *_sequences(inputs), inputs["completion_ids"].shape[1]),
            compute_entropy=True,
            compute_aux_loss=self.aux_loss_enabled,
            **self._extras(inputs),
        )

    def _extras(self, inputs: _Batch) -> _Batch:
        """What TRL scores beside the tokens, such as images, whose names vary by version."""
        taken = inspect.signature(self._get_per_token_logps_and_entropies).parameters
        return {name: x for name, x in inputs.items() if name in taken}

    def _micro_batches(self) -> int:
        return int(self.current_gradient_accumulation_steps) if self.model.training else 1

    def _scaling(self, reduce: Reduce, inputs: _Batch) -> _Scaling:
        """TRL adds its micro-batches' losses, and averages its ranks'."""
        ranks, steps = self.accelerator.num_processes, self._micro_batches()
        denominator: torch.Tensor | float = (
            1 / ranks if reduce == "sum" else len(inputs["completion_ids"]) * steps
        )
        if reduce == "token_mean":
            used = steps / self.args.steps_per_generation if self.model.training else 1
            denominator = inputs["num_items_in_batch"].clamp(min=1) * (used / ranks)
        return {"reduce": reduce, "denominator": denominator}

    def _weights(
        self,
        inputs: _Batch,
        log_probs: torch.Tensor,
        old: torch.Tensor,
        advantages: torch.Tensor,
        uncertain: torch.Tensor | None,
    ) -> torch.Tensor | None:
        mask, sampled = _loss_mask(inputs), inputs.get("sampling_per_token_logps", old)
        factors = [] if uncertain is None else [uncertain.float()]
        if (limit := self.off_policy_mask_threshold) is not None:
            factors.append(self.get_off_policy_mask(advantages, log_probs, sampled, mask, limit))
        if self._corrects_for_vllm():
            level, _, outside = self.vllm_importance_sampling_mode.partition("_")
            high = self.vllm_importance_sampling_clip_max
            corrected = sampler_weights(
                old,
                torch.where(sampled.isnan(), old, sampled),  # vLLM could not score these.
                mask,
                level="row" if level == "sequence" else "token",
                low=self.vllm_importance_sampling_clip_min or 0.0,
                high=math.inf if high is None else high,
                outside="zero" if outside == "mask" else "clip",
            )
            factors.append(corrected.weights)
        return math.prod(factors, start=torch.ones_like(old)) if factors else None

    def _corrects_for_vllm(self) -> bool:
        return bool(self.use_vllm and self.vllm_importance_sampling_correction)

    def _log_means(self, metrics: dict[str, torch.Tensor], tokens: torch.Tensor) -> None:
        mode = "train" if self.model.training else "eval"
        names = [name for name in metrics if name != "count"]
        own = torch.stack(
            [tokens.float(), *(metrics[name].detach().float() * tokens for name in names)]
        )
        count, *totals = self.accelerator.reduce(own, reduction="sum").tolist()
        for name, total in zip(names, totals, strict=True):
            key = "clip_ratio/region_mean" if name == "clip_fraction" else name
            self._metrics[mode][key].append(total / max(count, 1))


def _sequences(batch: _Batch) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids of prompts with their completions, and which of them the model attends to."""
    ids, attended = (
        torch.cat([batch[f"prompt_{name}"], batch[f"completion_{name}"]], dim=1)
        for name in ("ids", "mask")
    )
    return ids, attended


def _loss_mask(batch: _Batch) -> torch.Tensor:
    """The tokens that the model wrote. It reads a tool's reply, but is not trained on it."""
    mask: torch.Tensor = (batch["completion_mask"] * batch.get("tool_mask", 1)).bool()
    return mask
