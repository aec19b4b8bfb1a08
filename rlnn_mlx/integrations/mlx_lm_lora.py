"""mlx-lm-lora's `train_grpo`, with an rlnn policy loss and advantage estimator."""

import inspect
import warnings
from collections.abc import Callable
from functools import wraps
from typing import Any

import mlx.core as mx
import numpy as np

from rlnn_core.blocks import adapting, hosting
from rlnn_core.errors import ArgumentValueError, require_extra
from rlnn_core.maths.groups import combine_rewards
from rlnn_core.maths.reductions import aggregate
from rlnn_core.maths.surrogates import RatioClip, Reinforce, Surrogate
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss
from rlnn_core.records import Trajectory
from rlnn_mlx.engine import ENGINE

require_extra("mlx-lm-lora", "mlx_lm_lora")

from mlx_lm_lora.trainer import grpo_trainer as stock  # noqa: E402

__all__ = ["train_grpo"]

_HOST = "mlx-lm-lora"
_REPLACED = ("epsilon", "epsilon_high", "importance_sampling_level", "grpo_loss_type")


def train_grpo(
    *args: object,
    policy_loss: PolicyLoss | None = None,
    estimator: AdvantageEstimator | None = None,
    **kwargs: object,
) -> None:
    """mlx-lm-lora's trainer, with rlnn's parts as its `loss_fn`. A part left out stays its own.

    The KL term keeps mlx-lm-lora's `beta` as its weight. The trainer uses each rollout once, so
    the probability ratio is always 1 and no clip ever acts.

    Args:
        *args, **kwargs: mlx-lm-lora's own.
        policy_loss: A `PolicyLoss`, in place of `grpo_loss_type`.
        estimator: An `AdvantageEstimator` that compares a group's rewards.
    """
    call = inspect.signature(stock.train_grpo).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    if policy_loss is not None or estimator is not None:
        if given["loss_fn"] is not stock.grpo_loss:
            raise ArgumentValueError("policy_loss and estimator replace loss_fn; drop one")
        loss = given["loss_fn"] = _Loss(policy_loss, estimator, given["args"], given["ref_model"])
        if estimator is not None:
            given["reward_funcs"] = [loss.recording(x) for x in given["reward_funcs"]]
    stock.train_grpo(**given)


class _Loss:
    """A `loss_fn`. The trainer gives it advantages but no rewards, so it records those itself."""

    def __init__(
        self,
        policy_loss: PolicyLoss | None,
        estimator: AdvantageEstimator | None,
        config: Any,
        reference: object,
    ) -> None:
        if estimator is not None:
            hosting.require_row_estimator(ENGINE, estimator, _HOST)
        self._estimator, self._config = estimator, config
        self._rewards: list[list[float]] = []
        self._loss = None if policy_loss is None else _fitted(policy_loss, config, reference)
        self._kl = hosting.ReferenceKL.of(self._loss, _HOST, "k3", config.beta)

    def recording(self, reward: Callable[..., Any]) -> Callable[..., Any]:
        column = len(self._rewards)
        self._rewards.append([])

        @wraps(reward)
        def recorded(**columns: Any) -> Any:
            scores = reward(**columns)
            each = [None] * len(columns["completions"]) if scores is None else scores
            self._rewards[column] = [np.nan if x is None else float(x) for x in each]
            return scores

        return recorded

    def __call__(self, model: Any, **inputs: Any) -> Any:
        if self._estimator is not None:
            inputs["advantages"] = self._advantages(self._estimator, inputs["batch_indices"])
        if self._loss is None:
            return stock.grpo_loss(model, **inputs)
        return self._policy_loss(self._loss, model, **inputs)

    def _advantages(self, estimator: AdvantageEstimator, groups: list[int]) -> mx.array:
        totals = combine_rewards(np.array(self._rewards).T, weights=self._config.reward_weights)
        rewards = mx.array(totals.astype(np.float32))[:, None]
        return estimator(Trajectory(rewards, group_ids=mx.array(groups))).advantages[:, 0]

    def _policy_loss(
        self, loss: PolicyLoss, model: Any, ref_model: Any, advantages: mx.array, **inputs: Any
    ) -> Any:
        beta, longest = inputs["beta"], inputs["max_tokens"]
        batch, groups = inputs["batch"], inputs["batch_indices"]
        ids, mask, lengths = stock._prepare_grpo_inputs(batch, inputs["completions"], groups)
        start = min(len(batch[0][group]) for group in groups) - 1
        mask, reduce = mask[:, start:], adapting.reduction_of(loss)
        log_probs = stock._get_token_logps(model, ids, mask, start)
        reference = old = mx.stop_gradient(log_probs)
        # The trainer counts empty completions in a mean over rows.
        rows = len(groups) if reduce in ("row_mean", "row_sum") else None
        arrays = (log_probs, old, mx.broadcast_to(advantages[:, None], mask.shape), mask)
        value = hosting.share_of(loss, arrays, None, rows).value
        if beta != 0 and ref_model is not None:
            reference = mx.stop_gradient(stock._get_token_logps(ref_model, ids, mask, start))
            kl = self._kl(log_probs, old, reference, mask)
            value = value + beta * aggregate(kl, mask, reduce=reduce, denominator=rows)
        # The trainer logs a fixed set of metrics, which its own objective gives.
        usual = (0.0, 0.0, 0.0, longest, "token", "grpo")
        _, tokens, metrics = stock._grpo_objective(old, reference, mask, advantages, *usual)
        metrics |= {
            "average_generated_tokens": lengths.astype(mx.float32).mean(),
            "max_generated_tokens": lengths.max(),
            "min_generated_tokens": lengths.min(),
            "hit_max_tokens_ratio": (lengths >= longest).astype(mx.float32).mean(),
        }
        return value, tokens, metrics | inputs["reward_metrics"]


def _fitted(loss: PolicyLoss, config: Any, reference: object) -> PolicyLoss:
    hosting.require_backend(ENGINE, "policy_loss", loss)
    fitted = adapting.per_token(loss, "beta", kl_coef=config.beta)
    if reference is None and getattr(loss, "kl_coef", 0.0) != 0:
        raise ArgumentValueError("policy_loss has a kl_coef, so pass a ref_model")
    defaults = {name: getattr(stock.GRPOTrainingArgs, name) for name in _REPLACED}
    hosting.refuse_replaced(_HOST, "policy_loss", config, defaults)
    surrogate, _ = hosting.surrogate_of(loss) or (Reinforce(), None)
    usual = (Reinforce(), RatioClip(), RatioClip(defaults["epsilon"]))
    if surrogate not in usual and type(surrogate).__module__ == Surrogate.__module__:
        warnings.warn(
            f"{_HOST} uses each rollout once, so the ratio is always 1 and {surrogate!r} "
            "has no effect on the gradient",
            stacklevel=4,
        )
    return fitted
