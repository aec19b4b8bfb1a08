"""Losses straight from hidden states, whose gradient is formed while the logits are at hand."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.maths.kl import Estimator
from rlnn_core.maths.linear_scores import prepared
from rlnn_core.maths.policy_losses import PPO_CLIP, Per, policy_loss
from rlnn_core.maths.reductions import Reduce, aggregate
from rlnn_core.maths.surrogates import Level, Surrogate
from rlnn_core.records import Loss


def linear_policy_loss(
    hidden: A,
    weight: A,
    token_ids: A,
    old_log_probs: A,
    advantages: A,
    mask: A | None = None,
    *,
    bias: A | None = None,
    temperature: float = 1.0,
    logit_cap: float | None = None,
    frozen_head: bool = False,
    entropy: bool = False,
    surrogate: Surrogate = PPO_CLIP,
    ratio: Level = "token",
    advantages_per: Per = "token",
    weights: A | None = None,
    ref_log_probs: A | None = None,
    kl_coef: float = 0.0,
    kl_estimator: Estimator = "k3",
    kl_cap: float | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> Loss[A]:
    """`policy_loss` of `linear_log_probs`, in less time than the two. It has no top-k or top-p.

    Knowing the loss, it can form the gradient in the forward pass, and need not make the logits
    again. That is three matrix products in place of four, and two with a frozen head. With
    `entropy`, the metrics gain the mean `entropy`, which has no gradient.

    >>> import numpy as np
    >>> hidden, weight, ids = np.ones((1, 1)), np.log([[1.0], [3.0]]), np.array([1])
    >>> loss = linear_policy_loss(hidden, weight, ids, np.log([0.75]), np.array([2.0]))
    >>> round(float(loss.value), 6)
    -2.0
    """
    tables = {"weights": weights, "ref_log_probs": ref_log_probs}
    call = Call(
        hidden=hidden,
        weight=weight,
        token_ids=token_ids,
        old_log_probs=old_log_probs,
        advantages=advantages,
        mask=mask,
        bias=bias,
        **tables,
    )
    for name in ("old_log_probs", *tables):
        call.has_shape(name, call.without_last_axis("the features"))
    settings: dict[str, Any] = {"surrogate": surrogate, "ratio": ratio, **tables}
    settings.update(kl_coef=kl_coef, kl_estimator=kl_estimator, kl_cap=kl_cap)
    settings.update(advantages_per=advantages_per, reduce=reduce, denominator=denominator)
    return linear_loss(
        lambda log_probs: policy_loss(log_probs, old_log_probs, advantages, mask, **settings),
        hidden,
        weight,
        token_ids,
        mask,
        by_token=is_by_token(surrogate, ratio) and reduce != "none",
        bias=bias,
        temperature=temperature,
        logit_cap=logit_cap,
        frozen_head=frozen_head,
        entropy=entropy,
    )


def is_by_token(surrogate: Surrogate, ratio: Level) -> bool:
    """Whether a token's slope is known to depend on no other's log-prob. A user's may."""
    return ratio == "token" and type(surrogate).__module__ == Surrogate.__module__


def linear_loss(
    objective: Callable[[Any], Loss[Any]],
    hidden: A,
    weight: A,
    token_ids: A,
    mask: A | None,
    *,
    by_token: bool,
    bias: A | None = None,
    frozen_head: bool = False,
    entropy: bool = False,
    **options: Any,
) -> Loss[A]:
    """`objective(linear_log_probs(...))`. `by_token` promises that it is a sum over tokens."""
    call = Call(hidden=hidden, weight=weight, token_ids=token_ids, mask=mask, bias=bias)
    head, counted, scores, finished = prepared(call, frozen_head, entropy, **options)
    found = None
    if by_token and head.floor is None and head.hidden.shape[0] and not call.checking:

        def value(log_probs: Array) -> Array:
            return objective(finished(log_probs)).value

        found = call.engine.scores_with_gradient(head, counted, value, entropy, frozen_head)
    log_probs, spread, *carrier = found or scores()
    loss = objective(finished(log_probs))
    if carrier:
        loss = loss._replace(value=loss.value + carrier[0])
    if not entropy:
        return loss
    mean = aggregate(finished(call.engine.stop_gradient(spread)), mask)
    return loss._replace(metrics={**loss.metrics, "entropy": mean})
