"""Policy-gradient losses: ratio level × surrogate × importance weight × KL × reduction."""

from typing import Literal, TypeAlias, get_args

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError
from rlnn_core.maths import kinks
from rlnn_core.maths.kl import Estimator, check_estimator, kl_per_token
from rlnn_core.maths.metrics import token_means
from rlnn_core.maths.reductions import Reduce, read_rows, reduce_tokens
from rlnn_core.maths.sampler import MAX_BEHAVIOR_WEIGHT, behavior_weights
from rlnn_core.maths.surrogates import Level, RatioClip, Reinforce, Surrogate, Tokens
from rlnn_core.records import Loss

Per: TypeAlias = Literal["token", "row"]
_LEVELS, _PER = get_args(Level), get_args(Per)
PPO_CLIP = RatioClip()


def policy_loss(
    log_probs: A,
    old_log_probs: A,
    advantages: A,
    mask: A | None = None,
    *,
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
    """weights · surrogate(ρ, A) + kl_coef · KL for each token, reduced as by `aggregate`.

    With d = log_probs − old_log_probs, `ratio` makes ρ:

        token       exp(d)
        row         exp(the row's mean of d), as in GSPO (Zheng et al. 2025)
        row_token   the same value, with each token's gradient going to that token alone

    Arrays have one shape, but with `advantages_per="row"` the advantages lack the last axis.
    `weights` are constants, such as `sampler_weights` or `high_entropy_mask` give; they change
    neither the KL term nor the denominator. The KL options are those of `reference_kl_penalty`.

    The gradient flows to `log_probs` alone. The metrics are `clip_fraction`, `approx_kl` (the mean
    of e^d − 1 − d), `count`, and with `ref_log_probs` also `kl`.

    >>> import numpy as np
    >>> from rlnn_core import CISPO
    >>> log_probs, old = np.array([[-1.0, -1.0]]), np.array([[-1.0, -9.0]])
    >>> loss = policy_loss(log_probs, old, np.ones(1), advantages_per="row", surrogate=CISPO())
    >>> float(loss.value), float(loss.metrics["clip_fraction"])
    (3.0, 0.5)
    """
    call = Call(
        log_probs=log_probs,
        old_log_probs=old_log_probs,
        advantages=advantages,
        mask=mask,
        weights=weights,
        ref_log_probs=ref_log_probs,
    )
    check_axes(surrogate, ratio, advantages_per, kl_estimator)
    call.same_shape("weights", "ref_log_probs")
    kl_coef = call.setting("kl_coef", kl_coef, checks.NON_NEGATIVE)
    xp, (tokens, old) = call.xp, _read_tokens(call, ratio, advantages_per)
    counted = tokens.counted
    losses, clipped = surrogate.per_token(tokens)
    if weights is not None:
        losses = losses * call.constant("weights", counted)
    drift = kinks.bound_log_ratio(xp, call.engine.stop_gradient(tokens.log_ratio))
    measures = {"clip_fraction": clipped, "approx_kl": xp.expm1(drift) - drift}
    penalised = not (isinstance(kl_coef, float) and kl_coef == 0)
    if ref_log_probs is not None:
        measures["kl"] = kl_per_token(call, tokens.log_probs, old, counted, kl_estimator, kl_cap)
        losses = losses + kl_coef * measures["kl"] if penalised else losses
    elif penalised:
        raise ArgumentValueError("kl_coef is set, so pass ref_log_probs too, or leave it out")
    value = reduce_tokens(call, losses, counted, reduce, denominator)
    return Loss(call.result(value), token_means(call, losses, counted, measures))


def check_axes(surrogate: Surrogate, ratio: Level, per: Per, kl_estimator: Estimator) -> None:
    if not isinstance(surrogate, Surrogate):
        raise ArgumentTypeError(f"surrogate must be one such as RatioClip(), got {surrogate!r}")
    checks.choice("ratio", ratio, _LEVELS)
    checks.choice("advantages_per", per, _PER)
    check_estimator("kl_estimator", kl_estimator)
    if ratio != "token" and not surrogate.uses_ratio:
        raise ArgumentValueError(f"ratio={ratio!r} has no meaning for {surrogate!r}; drop it")


def ppo_policy_loss(
    log_probs: A,
    old_log_probs: A,
    advantages: A,
    mask: A | None = None,
    clip_eps: float = 0.2,
    *,
    clip_eps_high: float | None = None,
    dual_clip: float | None = None,
    advantages_per: Per = "token",
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """PPO's clipped loss (Schulman et al. 2017): `policy_loss` with `RatioClip`, and no metrics.

        −min(ρ · A, clip(ρ, 1 − ε, 1 + ε) · A)          ρ = exp(log_probs − old_log_probs)

    The gradient flows to `log_probs` alone. A ratio exactly on a bound keeps its gradient, and a
    log-ratio beyond ±20 is held there and has none.

    >>> import numpy as np
    >>> float(ppo_policy_loss(np.log([1.5]), np.zeros(1), np.ones(1)))
    -1.2
    """
    call = Call(log_probs=log_probs, old_log_probs=old_log_probs, advantages=advantages, mask=mask)
    surrogate = RatioClip(clip_eps, clip_eps_high=clip_eps_high, dual_clip=dual_clip)
    tokens, _ = _read_tokens(call, "token", advantages_per)
    losses, _ = surrogate.per_token(tokens)
    return call.result(reduce_tokens(call, losses, tokens.counted, reduce, denominator))


def decoupled_policy_loss(
    log_probs: A,
    old_log_probs: A,
    sampler_log_probs: A,
    advantages: A,
    mask: A | None = None,
    *,
    clip_eps: float = 0.2,
    clip_eps_high: float | None = None,
    max_weight: float = MAX_BEHAVIOR_WEIGHT,
    advantages_per: Per = "token",
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """PPO on stale samples (Hilton et al. 2022), as AReaL has it (Fu et al. 2025).

        w · 1[w ≤ max_weight] · `ppo_policy_loss`      w = exp(old_log_probs − sampler_log_probs)

    `old_log_probs` are the proximal policy's, which is the trainer's before this update, and
    `sampler_log_probs` the behaviour policy's. A token over `max_weight` still counts in the
    denominator. The gradient flows to `log_probs` alone.

    >>> import numpy as np
    >>> now, then = np.log([0.4, 0.9]), np.log([0.2, 0.1])
    >>> round(float(decoupled_policy_loss(now, now, then, np.ones(2))), 6)
    -1.0
    """
    call = Call(
        log_probs=log_probs,
        old_log_probs=old_log_probs,
        sampler_log_probs=sampler_log_probs,
        advantages=advantages,
        mask=mask,
    )
    call.same_shape("sampler_log_probs")
    most = checks.number("max_weight", max_weight, checks.POSITIVE_LIMIT)
    tokens, old = _read_tokens(call, "token", advantages_per)
    drawn = call.constant("sampler_log_probs", tokens.counted)
    losses, _ = RatioClip(clip_eps, clip_eps_high=clip_eps_high).per_token(tokens)
    losses = losses * behavior_weights(old, drawn, most=most).weights
    return call.result(reduce_tokens(call, losses, tokens.counted, reduce, denominator))


def reinforce_loss(
    log_probs: A,
    advantages: A,
    mask: A | None = None,
    *,
    advantages_per: Per = "token",
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """−A · log π (Williams 1992), reduced as by `aggregate`. The gradient flows to `log_probs`.

    >>> import numpy as np
    >>> float(reinforce_loss(np.array([-2.0]), np.array([3.0])))
    6.0
    """
    call = Call(log_probs=log_probs, advantages=advantages, mask=mask)
    call.same_shape("mask")
    counted = call.mask()
    gains = _read_advantages(call, advantages_per, counted)
    tokens = Tokens(call, call.variable("log_probs", counted), None, gains, counted, "token")
    losses, _ = Reinforce().per_token(tokens)
    return call.result(reduce_tokens(call, losses, counted, reduce, denominator))


def entropy_bonus(
    entropy: A,
    mask: A | None = None,
    *,
    coef: float,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """−coef · entropy, to add to a loss, reduced as by `aggregate`. `coef` gets no gradient.

    >>> import numpy as np
    >>> float(entropy_bonus(np.array([1.0, 3.0]), coef=0.25))
    -0.5
    """
    call = Call(entropy=entropy, mask=mask)
    call.same_shape()
    coef, counted = call.setting("coef", coef, checks.NON_NEGATIVE), call.mask()
    losses = -coef * call.variable("entropy", counted)
    return call.result(reduce_tokens(call, losses, counted, reduce, denominator))


def _read_tokens(call: Call[object], level: Level, per: Per) -> tuple[Tokens, Array]:
    """The batch, and its old log-probs."""
    call.same_shape("old_log_probs", "mask")
    if level != "token":
        call.needs_axis(f"ratio={level!r}")
    counted = call.mask()
    new, old = call.variable("log_probs", counted), call.constant("old_log_probs", counted)
    return Tokens(call, new, new - old, _read_advantages(call, per, counted), counted, level), old


def _read_advantages(call: Call[object], per: Per, counted: Array) -> Array:
    checks.choice("advantages_per", per, _PER)
    if per == "row":
        return read_rows(call, "advantages", counted)
    if call.shape_of("advantages") == tuple(call.shape[:-1]):
        call.has_shape("advantages", call.shape, fix="pass advantages_per='row'")
    call.same_shape("advantages")
    return call.constant("advantages", counted)
