"""rlax. Its functions take one sequence or one sample, so `vmap` gives them a batch, time first."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp

from rlnn_conformance.peers.adapter import Entry


def _compiled(call: Any) -> Any:
    """Under `jit`, as rlax is used. Without it, each operation compiles for each new shape."""
    return jax.jit(call, static_argnames="real")


def _discounts(terminated: Any, gamma: float, like: Any) -> Any:
    return jnp.where(terminated, 0.0, gamma).astype(like.dtype)


def _rows(x: Any) -> Any:
    return x.reshape(-1, x.shape[-1])


def _gae(
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    terminated: Any,
    gamma: float,
    lam: float,
) -> Any:
    every_value = jnp.concatenate([values, next_values[-1:]])
    by_row = jax.vmap(partial(real, stop_target_gradients=True), (1, 1, None, 1), 1)
    return by_row(rewards, _discounts(terminated, gamma, rewards), lam, every_value)


def _lambda_returns(
    real: Any, *, rewards: Any, next_values: Any, terminated: Any, gamma: float, lam: float
) -> Any:
    by_row = jax.vmap(partial(real, stop_target_gradients=True), (1, 1, 1, None), 1)
    return by_row(rewards, _discounts(terminated, gamma, rewards), next_values, lam)


def _n_step(
    real: Any, *, rewards: Any, next_values: Any, terminated: Any, n: int, gamma: float
) -> Any:
    by_row = jax.vmap(partial(real, n=n, stop_target_gradients=True), 1, 1)
    return by_row(rewards, _discounts(terminated, gamma, rewards), next_values)


def _vtrace(
    real: Any,
    *,
    rewards: Any,
    values: Any,
    next_values: Any,
    log_ratios: Any,
    terminated: Any,
    gamma: float,
    lam: float,
    rho_max: float,
    pg_rho_max: float,
) -> Any:
    discounts = _discounts(terminated, gamma, rewards)
    arrays = (values, next_values, rewards, discounts, jnp.exp(log_ratios))
    by_row = jax.vmap(real, (1, 1, 1, 1, 1, None, None, None), 1)
    return by_row(*arrays, lam, rho_max, pg_rho_max).pg_advantage


def _td_target(real: Any, *, rewards: Any, next_values: Any, terminated: Any, gamma: float) -> Any:
    """The error of a prediction of 0 is the target."""
    arrays = (jnp.zeros_like(rewards), rewards, _discounts(terminated, gamma, rewards), next_values)
    return jax.vmap(real)(*(x.ravel() for x in arrays)).reshape(rewards.shape)


def _q_target(real: Any, rewards: Any, terminated: Any, gamma: float, *next_q: Any) -> Any:
    flat, rows = rewards.ravel(), [_rows(x) for x in next_q]
    predicted = (jnp.zeros_like(rows[0]), jnp.zeros(flat.shape, int))
    discounts = _discounts(terminated.ravel(), gamma, flat)
    return jax.vmap(real)(*predicted, flat, discounts, *rows).reshape(rewards.shape)


def _q(real: Any, *, rewards: Any, next_q_values: Any, terminated: Any, gamma: float) -> Any:
    return _q_target(real, rewards, terminated, gamma, next_q_values)


def _double_q(
    real: Any,
    *,
    rewards: Any,
    next_q_values: Any,
    terminated: Any,
    gamma: float,
    selector_q_values: Any,
) -> Any:
    return _q_target(real, rewards, terminated, gamma, next_q_values, selector_q_values)


def _ppo(real: Any, *, log_probs: Any, old_log_probs: Any, advantages: Any, clip_eps: float) -> Any:
    return real(jnp.exp(log_probs - old_log_probs).ravel(), advantages.ravel(), clip_eps)


def _l2(real: Any, *, values: Any, targets: Any) -> Any:
    return real(values, targets)


def _huber(real: Any, *, values: Any, targets: Any, delta: float) -> Any:
    return real(values - targets, delta)


def _cross_entropy(real: Any, *, logits: Any, target_probs: Any) -> Any:
    return jax.vmap(real)(_rows(target_probs), _rows(logits)).reshape(logits.shape[:-1])


def _kl(real: Any, *, logits: Any, ref_logits: Any) -> Any:
    return jax.vmap(real)(_rows(logits), _rows(ref_logits)).reshape(logits.shape[:-1])


def _quantiles(real: Any, *, quantiles: Any, target_quantiles: Any, fractions: Any) -> Any:
    losses = jax.vmap(real)(_rows(quantiles), _rows(fractions), _rows(target_quantiles))
    return losses.reshape(quantiles.shape[:-1])


def _log_probs(real: Any, *, logits: Any, token_ids: Any, temperature: float) -> Any:
    return real(temperature).logprob(token_ids, logits)


def _entropy(real: Any, *, logits: Any, temperature: float) -> Any:
    return real(temperature).entropy(logits)


def _named(name: str, spec: str, call: Any, convention: Any = None, **rest: Any) -> Entry:
    address = f"rlax:{name.partition('/')[0]}"
    return Entry(name, spec, address, _compiled(call), convention, engine="jax", **rest)


_N_STEP = "n_step_bootstrapped_returns"
_TAKES_RATIOS = "it takes the ratio, so the exponential and any bound on it are its caller's"

ENTRIES = (
    _named("truncated_generalized_advantage_estimation", "gae", _gae, "rlax"),
    _named("lambda_returns", "lambda_returns", _lambda_returns, "rlax"),
    # Under `jit` its loop over n would be unrolled, and take minutes to compile.
    Entry(_N_STEP, "n_step_returns", f"rlax:{_N_STEP}", _n_step, "rlax", engine="jax"),
    _named("vtrace_td_error_and_advantage", "vtrace", _vtrace, "rlax"),
    _named("td_learning", "td_target", _td_target),
    _named("q_learning", "q_learning_target", _q),
    _named("double_q_learning", "q_learning_target", _double_q),
    _named("clipped_surrogate_pg_loss", "ppo_policy_loss", _ppo, "rlax", note=_TAKES_RATIOS),
    _named("l2_loss", "squared_value_loss", _l2, ["rlax", "unreduced"]),
    _named("huber_loss", "huber_value_loss", _huber, "unreduced"),
    _named("categorical_cross_entropy", "categorical_value_loss", _cross_entropy, "unreduced"),
    _named("quantile_regression_loss", "quantile_value_loss", _quantiles, ["rlax", "unreduced"]),
    _named("categorical_kl_divergence", "exact_kl_penalty", _kl, "unreduced"),
    _named("softmax/logprob", "token_log_probs", _log_probs),
    _named("softmax/entropy", "token_entropy", _entropy),
)
