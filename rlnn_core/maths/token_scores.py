"""Log-probabilities and entropies of tokens, from logits of shape [..., vocabulary]."""

import math

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A
from rlnn_core.errors import ShapeError
from rlnn_core.maths.distributions import (
    chosen_log_probs,
    expectation,
    inverse_cdf,
    normalized,
    pick,
    read_logits,
    within_support,
)
from rlnn_core.maths.reductions import tally, zero_masked
from rlnn_core.maths.support import Support


def token_log_probs(
    logits: A,
    token_ids: A,
    mask: A | None = None,
    *,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> A:
    """log softmax(logits / temperature) at each token id, and 0 where masked.

    Use the settings that the tokens were sampled at: `top_k` and `top_p` are `sample_tokens`'s,
    except that a token outside them widens the support down to itself. A masked id may be anything,
    such as −100; a counted one that is out of range gives NaN. The gradient flows to `logits`.

    >>> import numpy as np
    >>> np.exp(token_log_probs(np.log([[1.0, 3.0]]), np.array([1])))
    array([0.75])
    """
    call = Call(logits=logits, token_ids=token_ids, mask=mask)
    support = Support.read(top_k, top_p)
    return call.result(chosen_log_probs(call, "token_ids", temperature, support))


def sample_tokens(
    logits: A, uniform: A, *, temperature: float = 1.0, top_k: int | None = None, top_p: float = 1.0
) -> tuple[A, A]:
    """A token for each row of `logits`, and its log-probability under the same settings.

    `top_k` keeps the likeliest tokens, and `top_p` then the fewest of those whose share reaches it.
    Ties are all kept. `uniform` is [...], from [0, 1). Nothing receives a gradient.

    >>> import numpy as np
    >>> sample_tokens(np.log([[0.1, 0.2, 0.7]]), np.array([0.0]), top_k=1)
    (array([2]), array([0.]))
    """
    call = Call(logits=logits, uniform=uniform)
    log_probs = call.engine.stop_gradient(normalized(call, None, temperature))
    if (support := Support.read(top_k, top_p)) is not None:
        log_probs = within_support(call, log_probs, support)
    token_ids = inverse_cdf(call, log_probs)
    return call.result(token_ids), call.result(pick(call, log_probs, token_ids))


def token_entropy(logits: A, mask: A | None = None, *, temperature: float = 1.0) -> A:
    """−Σ p · log p of softmax(logits / temperature), and 0 where masked. It has a gradient.

    >>> import numpy as np
    >>> token_entropy(np.array([[0.0, 0.0, -np.inf]])).round(4)
    array([0.6931])
    """
    call = Call(logits=logits, mask=mask)
    log_probs, counted = read_logits(call, temperature)
    return call.result(zero_masked(call.xp, -expectation(call.xp, log_probs, log_probs), counted))


def high_entropy_mask(entropy: A, mask: A | None = None, *, quantile: float = 0.8) -> A:
    """1 for each counted token at or above the batch's linear `quantile` of entropy, and else 0.

    0.8 keeps about the top fifth (Wang et al. 2025), and ties are all kept. Arrays are
    [batch, time]. The result is a float, to be used as the `weights` of `policy_loss`.

    >>> import numpy as np
    >>> high_entropy_mask(np.array([[0.1, 0.5, 0.9, 0.3]]), quantile=0.5)
    array([[0., 1., 1., 0.]])
    """
    call = Call(entropy=entropy, mask=mask)
    call.same_shape()
    if len(call.shape) != 2:
        raise ShapeError(f"entropy must be [batch, time], got shape {tuple(call.shape)}")
    xp, quantile = call.xp, call.setting("quantile", quantile, checks.UNIT)
    counted = call.mask()
    values = call.constant("entropy", counted)
    if math.prod(call.shape) == 0:
        return call.result(values)
    counted = xp.ones_like(values) > 0 if counted is None else counted
    ordered = xp.sort(xp.reshape(xp.where(counted, values, math.inf), (-1,)))
    # Nothing lies between two neighbours, so the upper one stands for the interpolated threshold.
    # The place shrinks by two roundings, so that 0.6 · 5 is not taken to be above 3.
    gaps = xp.astype(tally(xp, counted), values.dtype) - 1.0
    place = xp.ceil(gaps * quantile * (1.0 - 2.0**-22))
    place = call.engine.as_index(xp.reshape(xp.where(gaps < 0, 0.0, place), (1,)))
    keep = xp.astype(values >= xp.take(ordered, place, axis=0), values.dtype)
    return call.result(zero_masked(xp, xp.where(xp.any(xp.isnan(values)), math.nan, keep), counted))
