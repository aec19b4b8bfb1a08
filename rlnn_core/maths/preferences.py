"""Losses on preferences. Each array is [pairs], with one number for a whole completion.

Throughout, f(z) = −log σ(z), and w and l mark the chosen and the rejected completion. The result
is the mean over the counted pairs, or whatever `reduce` and `denominator` make of it in
`aggregate`, where a pair takes the place of a token.
"""

import math

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths import kinks
from rlnn_core.maths.reductions import Reduce, never_zero, reduce_tokens, zero_masked

SMOOTHING = checks.Range(0.0, 0.5, "in [0, 0.5)", open_high=True)
_LOG_PROB = checks.Range(-math.inf, 0.0, "a mean log-probability, at most 0")
# About the last log-probability that a float32 softmax can tell from 0.
_SUREST = -1e-7


def dpo_loss(
    chosen: A,
    rejected: A,
    ref_chosen: A,
    ref_rejected: A,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    robust: bool = False,
    mask: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """Direct preference optimisation (Rafailov et al. 2023), on summed log-probs, each [pairs].

    With f(z) = −log σ(z), z = β · ((chosen − ref_chosen) − (rejected − ref_rejected)), and ε the
    `label_smoothing`, which is the share of pairs taken to be labelled the wrong way round:

        smoothed    (1 − ε) · f(z) + ε · f(−z)
        robust      ((1 − ε) · f(z) − ε · f(−z)) / (1 − 2ε)     (Chowdhury et al. 2024)

    The result is the mean over pairs. The gradient flows to `chosen` and `rejected`.

    >>> import numpy as np
    >>> chosen, rejected = np.array([-4.0]), np.array([-6.0])
    >>> round(float(dpo_loss(chosen, rejected, chosen, rejected)), 4)
    0.6931
    """
    call = Call(
        chosen=chosen,
        rejected=rejected,
        ref_chosen=ref_chosen,
        ref_rejected=ref_rejected,
        mask=mask,
    )
    call.same_shape()
    beta, counted = call.setting("beta", beta, checks.POSITIVE), call.mask()
    smoothing = call.setting("label_smoothing", label_smoothing, SMOOTHING)
    if checks.switch("robust", robust):
        if checks.is_exactly(smoothing, 0.0):
            raise ArgumentValueError(
                "robust=True changes nothing while label_smoothing is 0; set label_smoothing to "
                "the share of wrong labels, or drop robust"
            )
        smoothing = -smoothing / (1 - 2 * smoothing)  # The robust loss is smoothing, undone.
    lead = _log_ratio(call, "chosen", counted) - _log_ratio(call, "rejected", counted)
    losses = _logistic_loss(call.xp, beta * lead, smoothing)
    return call.result(_reduce_pairs(call, losses, counted, reduce, denominator))


def ipo_loss(
    chosen: A,
    rejected: A,
    ref_chosen: A,
    ref_rejected: A,
    *,
    beta: float = 0.1,
    chosen_lengths: A | None = None,
    rejected_lengths: A | None = None,
    mask: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """Identity preference optimisation (Azar et al. 2023), on summed log-probs, each [pairs].

        ((chosen − ref_chosen) / n_w − (rejected − ref_rejected) / n_l − 1 / (2β))²

    Without lengths, n is 1, as in the paper's equation. With both, n is each completion's count of
    tokens, as in TRL, and a length of 0 counts as 1. The result is the mean over pairs. The
    gradient flows to `chosen` and `rejected`.

    >>> import numpy as np
    >>> chosen, rejected = np.array([-4.0]), np.array([-6.0])
    >>> float(ipo_loss(chosen + 3, rejected, chosen, rejected))
    4.0
    """
    call = Call(
        chosen=chosen,
        rejected=rejected,
        ref_chosen=ref_chosen,
        ref_rejected=ref_rejected,
        chosen_lengths=chosen_lengths,
        rejected_lengths=rejected_lengths,
        mask=mask,
    )
    call.same_shape()
    if call.given("chosen_lengths") != call.given("rejected_lengths"):
        raise ArgumentValueError(
            "chosen_lengths and rejected_lengths go together; give both, or neither"
        )
    beta, counted = call.setting("beta", beta, checks.POSITIVE), call.mask()

    def score(side: str) -> Array:
        log_ratio, name = _log_ratio(call, side, counted), f"{side}_lengths"
        if not call.given(name):
            return log_ratio
        lengths = call.within(name, call.constant(name, counted), checks.NON_NEGATIVE)
        return log_ratio / never_zero(call.xp, lengths)

    miss = score("chosen") - score("rejected") - 0.5 / beta
    return call.result(_reduce_pairs(call, miss * miss, counted, reduce, denominator))


def simpo_loss(
    chosen: A,
    rejected: A,
    *,
    beta: float = 2.0,
    margin: float = 0.5,
    label_smoothing: float = 0.0,
    mask: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """SimPO (Meng et al. 2024), on log-probs averaged over each completion, each [pairs].

        −log σ(β · (chosen − rejected) − margin)

    It needs no reference model, and is smoothed as `dpo_loss` is. The result is the mean over
    pairs. The gradient flows to both arrays.

    >>> import numpy as np
    >>> round(float(simpo_loss(np.array([-1.0]), np.array([-1.25]))), 4)
    0.6931
    """
    call = Call(chosen=chosen, rejected=rejected, mask=mask)
    call.same_shape()
    beta, counted = call.setting("beta", beta, checks.POSITIVE), call.mask()
    margin = call.setting("margin", margin, checks.NON_NEGATIVE)
    smoothing = call.setting("label_smoothing", label_smoothing, SMOOTHING)
    lead = call.variable("chosen", counted) - call.variable("rejected", counted)
    losses = _logistic_loss(call.xp, beta * lead - margin, smoothing)
    return call.result(_reduce_pairs(call, losses, counted, reduce, denominator))


def orpo_loss(
    chosen: A,
    rejected: A,
    *,
    odds_weight: float = 0.1,
    nll_weight: float = 1.0,
    mask: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """ORPO (Hong et al. 2024), on log-probs averaged over each completion, each [pairs].

        nll_weight · −chosen + odds_weight · −log σ(o_w − o_l),    o = m − log(1 − eᵐ)

    The log-odds o of a mean log-prob m of 0 would be infinite, so inside the logarithm m is held at
    or below −1e-7. The result is the mean over pairs. The gradient flows to both arrays.

    >>> import numpy as np
    >>> round(float(orpo_loss(np.array([-1.0]), np.array([-1.0]))), 4)
    1.0693
    """
    call = Call(chosen=chosen, rejected=rejected, mask=mask)
    call.same_shape()
    xp, counted = call.xp, call.mask()
    odds_weight = call.setting("odds_weight", odds_weight, checks.NON_NEGATIVE)
    nll_weight = call.setting("nll_weight", nll_weight, checks.NON_NEGATIVE)
    better = call.within("chosen", call.variable("chosen", counted), _LOG_PROB)
    worse = call.within("rejected", call.variable("rejected", counted), _LOG_PROB)
    ranking = _logistic_loss(xp, _log_odds(xp, better) - _log_odds(xp, worse))
    losses = odds_weight * ranking - nll_weight * better
    return call.result(_reduce_pairs(call, losses, counted, reduce, denominator))


def kto_loss(
    log_probs: A,
    ref_log_probs: A,
    desirable: A,
    *,
    beta: float = 0.1,
    kl: A | float = 0.0,
    desirable_weight: float = 1.0,
    undesirable_weight: float = 1.0,
    mask: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """KTO (Ethayarajh et al. 2024), on summed log-probs of unpaired completions, each [rows].

    With z = β · (log_probs − ref_log_probs − max(kl, 0)):

        desirable_weight · σ(−z) where `desirable`, and undesirable_weight · σ(z) elsewhere

    `kl` is the reference point: a number or 0-d array that estimates KL(π‖ref). The result is the
    mean over rows. The gradient flows to `log_probs` alone.

    >>> import numpy as np
    >>> log_probs = np.array([-4.0, -6.0])
    >>> float(kto_loss(log_probs, log_probs, np.array([True, False]), undesirable_weight=2.0))
    0.75
    """
    call = Call(log_probs=log_probs, ref_log_probs=ref_log_probs, desirable=desirable, mask=mask)
    call.same_shape()
    xp, counted = call.xp, call.mask()
    beta, point = call.setting("beta", beta, checks.POSITIVE), call.setting("kl", kl, checks.FINITE)
    desirable_weight = call.setting("desirable_weight", desirable_weight, checks.NON_NEGATIVE)
    undesirable_weight = call.setting("undesirable_weight", undesirable_weight, checks.NON_NEGATIVE)
    point = max(point, 0.0) if isinstance(point, float) else kinks.at_least(xp, point, 0.0)
    z, good = (
        beta * (_log_ratio(call, "log_probs", counted) - point),
        call.flags("desirable", counted),
    )
    # σ by way of its logarithm, since 1 / (1 + e^−z) overflows into a NaN gradient.
    regret = xp.exp(-_logistic_loss(xp, xp.where(good, -z, z)))
    losses = xp.where(good, desirable_weight * regret, undesirable_weight * regret)
    return call.result(_reduce_pairs(call, losses, counted, reduce, denominator))


def bradley_terry_loss(
    chosen: A,
    rejected: A,
    *,
    margin: A | float = 0.0,
    center_coef: float = 0.0,
    mask: A | None = None,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """A reward model's loss (Bradley and Terry 1952), on its rewards, each [pairs].

        −log σ(chosen − rejected − margin) + center_coef · (chosen + rejected)²

    `margin` is a number, or one for each pair. The second term pulls rewards towards a mean of 0,
    which the first leaves free. The result is the mean over pairs. The gradient flows to `chosen`
    and `rejected`.

    >>> import numpy as np
    >>> round(float(bradley_terry_loss(np.array([2.0]), np.array([1.0]), margin=1.0)), 4)
    0.6931
    """
    for_each_pair = checks.has_shape(margin) and len(margin.shape) > 0
    margins: Array = margin if for_each_pair else None
    call = Call(chosen=chosen, rejected=rejected, margin=margins, mask=mask)
    call.same_shape()
    center_coef, counted = (
        call.setting("center_coef", center_coef, checks.NON_NEGATIVE),
        call.mask(),
    )
    if for_each_pair:
        margins = call.constant("margin", counted)
    else:
        margins = call.setting("margin", margin, checks.FINITE)
    better, worse = call.variable("chosen", counted), call.variable("rejected", counted)
    losses = _logistic_loss(call.xp, better - worse - margins)
    if not checks.is_exactly(center_coef, 0.0):
        losses = losses + center_coef * call.xp.square(better + worse)
    return call.result(_reduce_pairs(call, losses, counted, reduce, denominator))


def _log_ratio(call: Call[object], name: str, counted: Array) -> Array:
    return call.variable(name, counted) - call.constant(f"ref_{name}", counted)


def _logistic_loss(xp: Namespace, z: Array, smoothing: float | Array = 0.0) -> Array:
    """(1 − ε) · f(z) + ε · f(−z), which is f(z) + ε · z."""
    # The variable goes first: MLX takes the second argument's gradient as 1 less the first's.
    loss = xp.logaddexp(-z, xp.zeros_like(z))
    return loss if checks.is_exactly(smoothing, 0.0) else loss + smoothing * z


def _log_odds(xp: Namespace, log_prob: Array) -> Array:
    return log_prob - xp.log(-xp.expm1(kinks.at_most(xp, log_prob, _SUREST)))


def _reduce_pairs(
    call: Call[object], losses: Array, counted: Array, reduce: Reduce, denominator: object
) -> Array:
    """A masked pair's inputs are 0, but its loss is not."""
    return reduce_tokens(call, zero_masked(call.xp, losses, counted), counted, reduce, denominator)
