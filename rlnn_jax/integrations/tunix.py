"""rlnn's estimators and losses in tunix's registries, for its GRPO and PPO learners."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp

from rlnn_core.blocks import adapting, hosting
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, require_extra, suggestion
from rlnn_core.maths.kl import Estimator
from rlnn_core.maths.policy_losses import entropy_bonus
from rlnn_core.maths.reductions import aggregate
from rlnn_core.maths.token_scores import token_entropy
from rlnn_core.protocols import AdvantageEstimator, PolicyLoss, ValueLoss
from rlnn_core.records import Estimate, Trajectory
from rlnn_jax.engine import ENGINE

require_extra("tunix", "tunix")

from flax import nnx  # noqa: E402
from tunix.rl import common, function_registry  # noqa: E402
from tunix.rl.grpo.grpo_learner import GRPOConfig  # noqa: E402
from tunix.rl.ppo.ppo_learner import PPOConfig  # noqa: E402

__all__ = ["register_estimator", "register_policy_loss", "register_value_loss"]

_KL_ESTIMATORS: dict[str, Estimator] = {"kl": "k1", "mse_kl": "k2", "low_var_kl": "k3"}
_Result: TypeAlias = tuple[jax.Array, dict[str, jax.Array]]
"""A loss, and the metrics that tunix's learner logs."""


def register_estimator(name: str, estimator: AdvantageEstimator) -> None:
    """Make `advantage_estimator=name` select `estimator`.

    One that compares groups, such as `GroupAdvantage`, serves `GRPOConfig`. Any other, such as
    `TokenGAE`, serves `PPOConfig`.
    """
    if "group_ids" in getattr(estimator, "requires", ()):
        hosting.require_row_estimator(ENGINE, estimator, "tunix's GRPO")
    else:
        hosting.require_estimator(ENGINE, estimator, "tunix's PPO", ("values", "mask"))

    def estimate(rewards: Any, **rest: Any) -> jax.Array | Estimate[jax.Array]:
        how = _group_advantages if "num_generations" in rest else _token_advantages
        return how(estimator, jnp.asarray(rewards, jnp.float32), **rest)

    _register("advantage_estimator", name, estimate)


def register_policy_loss(name: str, policy_loss: PolicyLoss) -> None:
    """Make `policy_loss_fn=name` select `policy_loss`, in `GRPOConfig` or `PPOConfig`.

    The loss's own clipping and `reduce` replace tunix's. The KL term's weight stays tunix's `beta`.
    """
    hosting.require_backend(ENGINE, "policy_loss", policy_loss)
    adapting.per_token(policy_loss, "beta", kl_coef=getattr(policy_loss, "kl_coef", 0.0))

    def compute(
        model: Any, train_example: Any, algo_config: Any, pad_id: int, eos_id: int
    ) -> _Result:
        score = partial(_scores, model, train_example, pad_id=pad_id, eos_id=eos_id)
        parts = hosting.surrogate_of(policy_loss)
        if train_example.segment_ids is not None and parts and parts[1] != "token":
            raise ArgumentValueError(
                f"ratio={parts[1]!r} would mix the completions that share a packed row; "
                "turn sequence packing off"
            )
        if isinstance(algo_config, GRPOConfig):
            return _grpo_loss(policy_loss, train_example, algo_config, score)
        if isinstance(algo_config, PPOConfig):
            return _ppo_loss(policy_loss, train_example, algo_config, score)
        kind = type(algo_config)
        raise ArgumentTypeError(
            f"{name!r} serves tunix's GRPOLearner and PPOLearner, and not the learner of "
            f"{kind.__module__}.{kind.__name__}"
        )

    _register("policy_loss_fn", name, compute)


def register_value_loss(name: str, value_loss: ValueLoss) -> None:
    """Make `value_loss_fn=name` select `value_loss`, in `PPOConfig`."""
    hosting.require_backend(ENGINE, "value_loss", value_loss)
    if isinstance(value_loss, type) or not callable(value_loss):
        raise ArgumentTypeError(
            f"value_loss must be an instance, such as HuberValueLoss(), got {value_loss!r}"
        )

    def compute(
        model: Any, train_example: Any, clip_range_value: float, pad_id: int, eos_id: int
    ) -> _Result:
        batch, mask = train_example, train_example.completion_mask
        if batch.segment_ids is not None:
            raise ArgumentValueError(f"{name!r} takes no packed rows; turn sequence packing off")
        _refuse_other("clip_range_value", clip_range_value, "value_loss", value_loss, "clip_eps")
        tokens = (batch.prompt_ids, batch.completion_ids, pad_id, eos_id)
        scores = common.compute_score(model, *tokens, stop_gradient=False)
        values = scores[:, -mask.shape[1] - 1 : -1].astype(jnp.float32)
        result = value_loss(values, batch.old_values, batch.returns, mask)
        value, metrics = adapting.require_loss("value_loss", result)
        clipped = metrics.get("clip_fraction", jnp.zeros(()))
        return value, {"vpred_mean": aggregate(values, mask), "vf_clipfrac": clipped}

    _register("value_loss_fn", name, compute)


def _register(category: str, name: str, function: Callable[..., object]) -> None:
    registry = function_registry.default_registry
    if name in registry.list_functions(category):
        raise ArgumentValueError(f"tunix already has {name!r}; choose another name")
    registry.register(category, name)(function)


def _refuse_other(name: str, given: float, part: str, block: object, own: str) -> None:
    """A setting of PPO's must have its default, or agree with the block's setting `own`."""
    if given not in (getattr(PPOConfig(), name), getattr(block, own, None)):
        raise ArgumentValueError(hosting.no_effect("tunix", name, part, given))


def _group_advantages(
    estimator: AdvantageEstimator, rewards: jax.Array, num_generations: int
) -> jax.Array:
    hosting.require_row_estimator(ENGINE, estimator, "tunix's GRPO")
    groups = jnp.arange(len(rewards)) // num_generations
    return estimator(Trajectory(rewards[:, None], group_ids=groups)).advantages[:, 0]


def _token_advantages(
    estimator: AdvantageEstimator,
    rewards: jax.Array,
    values: jax.Array,
    completion_mask: jax.Array,
    gamma: float,
    gae_lambda: float,
) -> Estimate[jax.Array]:
    hosting.require_estimator(ENGINE, estimator, "tunix's PPO", ("values", "mask"))
    _refuse_other("gamma", gamma, "estimator", estimator, "gamma")
    _refuse_other("gae_lambda", gae_lambda, "estimator", estimator, "lam")
    return estimator(Trajectory(rewards, values=values.astype(jnp.float32), mask=completion_mask))


def _scores(model: Any, batch: Any, **options: object) -> Any:
    """Log-probs and logits. The compiler drops what is made from the logits and not used."""
    return common.compute_per_token_logps(
        *nnx.split(model),
        prompt_tokens=batch.prompt_ids,
        completion_tokens=batch.completion_ids,
        segment_ids=batch.segment_ids,
        segment_positions=batch.segment_positions,
        stop_gradient=False,
        return_logits=True,
        **options,
    )


def _policy_term(loss: PolicyLoss, batch: Any, log_probs: jax.Array, old: jax.Array) -> _Result:
    mask, weights = batch.completion_mask, batch.sampler_is_weights
    if weights is not None:
        hosting.require_weights(loss, "sampler_is_weights")
    advantages = jnp.broadcast_to(batch.advantages.reshape(len(mask), -1), mask.shape)
    value, metrics = hosting.share_of(loss, (log_probs, old, advantages, mask), weights, None)
    return value, {"pg_clipfrac": metrics.get("clip_fraction", jnp.zeros(()))}


def _grpo_loss(given: PolicyLoss, batch: Any, config: Any, score: Callable[..., Any]) -> _Result:
    beta, mask = config.beta or 0.0, batch.completion_mask
    loss = adapting.per_token(given, "beta", kl_coef=beta)
    # A subclass, such as DAPO's, has defaults of its own. Only some have the last two settings.
    replaced = ("epsilon", "loss_algo", "loss_agg_mode", "epsilon_high", "epsilon_c")
    defaults = {name: getattr(type(config), name, None) for name in replaced}
    hosting.refuse_replaced("tunix", "policy_loss", config, defaults)
    if (mode := config.kl_loss_mode) not in _KL_ESTIMATORS:
        raise ArgumentValueError(
            f"unknown kl_loss_mode {mode!r}; {suggestion(mode, _KL_ESTIMATORS)}"
        )
    if beta != 0 and getattr(loss, "kl_estimator", None) not in (None, _KL_ESTIMATORS[mode]):
        hosting.refuse_replaced("tunix", "policy_loss", config, {"kl_loss_mode": "kl"})
    kl_of = hosting.ReferenceKL.of(loss, "tunix", _KL_ESTIMATORS[mode], beta)
    log_probs, _ = score(temperature=config.temperature)
    old = batch.old_per_token_logps
    old = jax.lax.stop_gradient(log_probs) if old is None else old
    value, metrics = _policy_term(loss, batch, log_probs, old)
    if batch.ref_per_token_logps is None:
        return value, {**metrics, "kl": jnp.zeros(())}
    kl = kl_of(log_probs, old, batch.ref_per_token_logps, mask)
    if (bound := config.kl_clamp_value) is not None:
        kl = jnp.clip(kl, -bound, bound)
    if beta != 0:
        value = value + beta * aggregate(kl, mask, reduce=adapting.reduction_of(loss))
    return value, {**metrics, "kl": aggregate(kl, mask)}


def _ppo_loss(given: PolicyLoss, batch: Any, config: Any, score: Callable[..., Any]) -> _Result:
    loss = adapting.per_token(given, "beta, which tunix's PPO puts in the rewards")
    if config.epsilon_c is not None:
        raise ArgumentValueError("epsilon_c is part of tunix's own loss; use dual_clip in rlnn's")
    defaults = {x: getattr(PPOConfig(), x) for x in ("epsilon", "epsilon_low", "epsilon_high")}
    hosting.refuse_replaced("tunix", "policy_loss", config, defaults)
    log_probs, logits = score()
    value, metrics = _policy_term(loss, batch, log_probs, batch.old_per_token_logps)
    if not config.entropy_coef:
        return value, metrics
    mask = batch.completion_mask
    entropy = token_entropy(logits, mask)
    value = value + entropy_bonus(entropy, mask, coef=config.entropy_coef)
    return value, {**metrics, "loss/entropy": aggregate(entropy, mask)}
