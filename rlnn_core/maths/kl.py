"""The KL divergence from a reference policy, estimated from samples or exact."""

from typing import Literal, TypeAlias, get_args

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths import kinks
from rlnn_core.maths.distributions import expectation, read_logits
from rlnn_core.maths.reductions import Reduce, reduce_tokens, widen

Estimator: TypeAlias = Literal["k1", "k2", "k3", "k3_ratio"]
_ESTIMATORS = get_args(Estimator)


def reference_kl_penalty(
    log_probs: A,
    ref_log_probs: A,
    mask: A | None = None,
    *,
    estimator: Estimator = "k3",
    old_log_probs: A | None = None,
    cap: float | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """An estimate of KL(π‖ref) from sampled tokens, reduced as by `aggregate`.

    With x = log_probs − ref_log_probs (Schulman 2020, "Approximating KL divergence"):

        estimator   value           its expected gradient is that of
        k1          x               nothing: it is noise, so k1 belongs in the reward
        k2          ½x²             KL(π‖ref)
        k3          e^−x − 1 + x    KL(ref‖π), the opposite direction to its value
        k3_ratio    ρ · k3          KL(π‖ref), also for tokens that an older policy drew

    ρ is exp(log_probs − old_log_probs); without `old_log_probs` the tokens are taken as π's own.
    The gradient flows to `log_probs` alone. k3 holds x within ±20, and `cap` holds each token's
    value at or below it, with no gradient beyond either.

    >>> import numpy as np
    >>> float(reference_kl_penalty(np.array([-1.0]), np.array([-3.0]), estimator="k2"))
    2.0
    """
    call = Call(
        log_probs=log_probs, ref_log_probs=ref_log_probs, old_log_probs=old_log_probs, mask=mask
    )
    call.same_shape()
    counted = call.mask()
    own = old = call.variable("log_probs", counted)
    if old_log_probs is not None:
        if estimator != "k3_ratio":
            raise ArgumentValueError("only estimator='k3_ratio' reads old_log_probs; drop them")
        old = call.constant("old_log_probs", counted)
    per_token = kl_per_token(call, own, old, counted, estimator, cap)
    return call.result(reduce_tokens(call, per_token, counted, reduce, denominator))


def check_estimator(name: str, estimator: Estimator) -> None:
    checks.choice(name, estimator, _ESTIMATORS)


def kl_per_token(
    call: Call[object],
    log_probs: Array,
    old: Array,
    counted: Array,
    estimator: Estimator,
    cap: object,
) -> Array:
    """The estimate against the call's `ref_log_probs`, and 0 where masked."""
    check_estimator("estimator", estimator)
    xp = call.xp
    kl = gap = log_probs - call.constant("ref_log_probs", counted)
    if estimator == "k2":
        kl = 0.5 * gap * gap
    elif estimator != "k1":
        gap = kinks.bound_log_ratio(xp, gap)
        kl = xp.expm1(-gap) + gap
    if estimator == "k3_ratio":
        kl = kl * xp.exp(kinks.bound_log_ratio(xp, log_probs - call.engine.stop_gradient(old)))
    return kl if cap is None else kinks.at_most(xp, kl, call.setting("cap", cap, checks.LIMIT))


def exact_kl_penalty(
    logits: A,
    ref_logits: A,
    mask: A | None = None,
    *,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """KL(π‖ref) = Σ π · (log π − log ref) over the last axis, which `mask` lacks.

    The gradient is exact too, and flows to `logits` alone.

    >>> import numpy as np
    >>> round(float(exact_kl_penalty(np.array([[0.0, -np.inf]]), np.zeros((1, 2)))), 4)
    0.6931
    """
    call = Call(logits=logits, ref_logits=ref_logits, mask=mask)
    call.same_shape("ref_logits")
    xp, (log_probs, counted) = call.xp, read_logits(call)
    reference = call.constant("ref_logits", widen(counted), allow="finite or -inf")
    per_token = exact_kl(xp, log_probs, call.engine.log_softmax(reference))
    return call.result(reduce_tokens(call, per_token, counted, reduce, denominator))


def exact_kl(xp: Namespace, log_p: Array, log_q: Array) -> Array:
    """KL(p‖q) over the last axis."""
    return expectation(xp, log_p, log_p - log_q)
