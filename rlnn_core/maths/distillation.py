"""Pulling a student towards a teacher, by whole distributions or by the sampled tokens alone."""

from typing import Literal, TypeAlias, get_args

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths.distributions import read_logits, tempered
from rlnn_core.maths.kl import exact_kl
from rlnn_core.maths.reductions import Reduce, never_zero, reduce_tokens, widen, zero_masked
from rlnn_core.maths.token_returns import discounted_sums

Divergence: TypeAlias = Literal["reverse_kl", "forward_kl", "jsd"]
DIVERGENCES: tuple[str, ...] = get_args(Divergence)
MIXTURE = checks.Range(
    0.0,
    1.0,
    "strictly between 0 and 1 (TRL's 0 is divergence='forward_kl', and its 1 is 'reverse_kl')",
    open_low=True,
    open_high=True,
)


def distillation_loss(
    logits: A,
    teacher_logits: A,
    mask: A | None = None,
    *,
    divergence: Divergence = "reverse_kl",
    beta: float = 0.5,
    temperature: float = 1.0,
    rescale: bool = False,
    reduce: Reduce = "token_mean",
    denominator: A | float | None = None,
) -> A:
    """How far the student q is from the teacher p at each token, reduced as by `aggregate`.

    Logits are [..., tokens, vocabulary], and `mask` lacks the last axis. Both are divided by
    `temperature`, and `rescale` multiplies the loss by its square (Hinton et al. 2015).

        reverse_kl    KL(q‖p)
        forward_kl    KL(p‖q)
        jsd           β · KL(p‖M) + (1 − β) · KL(q‖M),  M = β · p + (1 − β) · q

    `jsd` is that of Agarwal et al. 2024, and is always finite. A logit of −inf rules a token out,
    and KL(a‖b) is infinite if b alone rules one out. The gradient flows to `logits` alone.

    >>> import numpy as np
    >>> student, teacher = np.array([[0.0, -np.inf]]), np.array([[-np.inf, 0.0]])
    >>> round(float(distillation_loss(student, teacher, divergence="jsd")), 4)
    0.6931
    """
    call = Call(logits=logits, teacher_logits=teacher_logits, mask=mask)
    call.has_shape(
        "teacher_logits", call.shape, fix="score the same tokens, over the same vocabulary"
    )
    checks.choice("divergence", divergence, DIVERGENCES)
    beta = call.setting("beta", beta, MIXTURE)
    if divergence != "jsd" and not checks.is_exactly(beta, 0.5):
        raise ArgumentValueError(f"only divergence='jsd' reads beta, not {divergence!r}; drop it")
    temperature = call.setting("temperature", temperature, checks.POSITIVE)
    if checks.switch("rescale", rescale) and checks.is_exactly(temperature, 1.0):
        raise ArgumentValueError("rescale=True changes nothing at a temperature of 1; drop it")
    xp, (student, counted) = call.xp, read_logits(call, temperature)
    teacher = call.constant("teacher_logits", widen(counted), allow="finite or -inf")
    teacher = tempered(call, "teacher_logits", teacher, temperature)
    if divergence == "reverse_kl":
        losses = exact_kl(xp, student, teacher)
    elif divergence == "forward_kl":
        losses = exact_kl(xp, teacher, student)
    else:
        losses = _jensen_shannon(xp, student, teacher, beta)
    if rescale:
        losses = temperature * temperature * losses
    losses = zero_masked(xp, losses, counted)
    return call.result(reduce_tokens(call, losses, counted, reduce, denominator))


def distillation_advantages(
    log_probs: A,
    teacher_log_probs: A,
    mask: A | None = None,
    *,
    coef: float = 1.0,
    gamma: float = 0.0,
) -> A:
    """Advantages for on-policy distillation, from the sampled tokens' log-probs, each [..., time].

        A_t = coef · (teacher_log_probs_t − log_probs_t) + γ · A_{t+1}

    Give them to a policy loss, alone or added to a reward's advantages. With γ = 0 its expected
    gradient is that of each token's reverse KL, and with γ = 1 that of the whole completion's. A
    masked token gets 0 and costs no discount. The result has no gradient.

    >>> import numpy as np
    >>> distillation_advantages(np.array([-1.0, -3.0]), np.array([-2.0, -1.0]), gamma=0.5)
    array([0., 2.])
    """
    call = Call(log_probs=log_probs, teacher_log_probs=teacher_log_probs, mask=mask)
    call.same_shape()
    call.needs_axis("time")
    coef, counted = call.setting("coef", coef, checks.NON_NEGATIVE), call.mask()
    gamma = call.setting("gamma", gamma, checks.UNIT)
    call.require_float("log_probs")
    gaps = coef * (
        call.constant("teacher_log_probs", counted) - call.constant("log_probs", counted)
    )
    if checks.is_exactly(gamma, 0.0):
        return call.result(gaps)
    return call.result(discounted_sums(call, gaps, gamma, counted))


def _jensen_shannon(xp: Namespace, student: Array, teacher: Array, beta: float | Array) -> Array:
    # Where both rule a token out, neither KL reads the mixture, but log 0 would spoil the gradient.
    mixture = xp.log(never_zero(xp, beta * xp.exp(teacher) + (1 - beta) * xp.exp(student)))
    return beta * exact_kl(xp, teacher, mixture) + (1 - beta) * exact_kl(xp, student, mixture)
