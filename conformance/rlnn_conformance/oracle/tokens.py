"""Positions, masks and scores of tokens."""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from rlnn_conformance.oracle.balls import Ball, Truth, indicator, tanh
from rlnn_conformance.oracle.distributions import Softmax, softmax
from rlnn_conformance.oracle.reductions import masked
from rlnn_conformance.oracle.sums import matmul, pick, total, transposed
from rlnn_conformance.oracle.tables import Table, counted


def response_logp_positions(prompt_lens: Table, response_len: int) -> Table:
    return np.asarray(prompt_lens[..., None] + np.arange(response_len) - 1)


def completion_mask(
    token_ids: Table, eos_ids: int | Sequence[int], lengths: Table | None = None
) -> Table:
    stops = np.isin(token_ids, eos_ids)
    within = True if lengths is None else np.arange(token_ids.shape[-1]) < lengths[..., None]
    return np.asarray((np.cumsum(stops, axis=-1) - stops == 0) & within)


def position_ids(mask: Table) -> Table:
    return np.where(mask, np.cumsum(mask != 0, axis=-1) - 1, 0)


def _support(
    logits: Ball, temperature: float, top_k: int | None, top_p: float, chosen: Table | None
) -> Truth:
    """Exact ties are all kept. Tokens that rounding could move across the cut are unsure."""
    order = np.argsort(-logits.value, axis=-1)[..., :top_k]
    best = logits.moved(lambda x: np.take_along_axis(x, order, -1))
    probs = softmax(best, temperature).probs
    before = np.cumsum(probs.value, axis=-1) - probs.value
    doubt = 2 * total(probs, -1, keepdims=True).radius

    def cut(share: Table | float) -> Table:
        needed = (before < share) | (top_p == 1) | (np.arange(best.shape[-1]) == 0)
        least = np.where(needed, best.value, math.inf).min(axis=-1)
        least = least if chosen is None else np.minimum(least, pick(logits, chosen).value)
        return np.asarray(least[..., None])

    # Log-probs, which are the logits less their peak, round otherwise than logits do.
    finite = np.abs(np.where(np.isfinite(logits.value), logits.value, 0))
    reach = logits.radius.max(-1, keepdims=True) + logits.rounding.relative * (
        finite.max(-1, keepdims=True) + temperature * math.log(logits.shape[-1])
    )
    near = (logits.value >= cut(top_p + doubt) - reach) & (
        logits.value <= cut(top_p - doubt) + reach
    )
    contested = (near & (logits.value != cut(top_p))).any(axis=-1, keepdims=True)
    return Truth(logits.value >= cut(top_p), near & contested)


def _policy(
    logits: Ball, temperature: float, top_k: int | None, top_p: float, chosen: Table | None = None
) -> Softmax:
    if top_k is None and top_p == 1:
        return softmax(logits, temperature)
    support = _support(logits, temperature, top_k, top_p, chosen) & (logits.value != -math.inf)
    # Normalised before the cut and again after it, as samplers do, which rounds twice.
    return softmax(softmax(logits, temperature).log_probs, 1.0, support)


def token_log_probs(
    logits: Ball,
    token_ids: Table,
    mask: Table | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Ball:
    policy = _policy(logits, temperature, top_k, top_p, token_ids)
    return masked(pick(policy.log_probs, token_ids), mask)


def linear_log_probs(
    hidden: Ball,
    weight: Ball,
    token_ids: Table,
    mask: Table | None = None,
    bias: Ball | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    entropy: bool = False,
    logit_cap: float | None = None,
) -> Ball | tuple[Ball, Ball]:
    flat = matmul(hidden.reshape((-1, hidden.shape[-1])), transposed(weight))
    logits = (flat if bias is None else flat + bias).reshape((*token_ids.shape, weight.shape[0]))
    if logit_cap is not None:
        logits = logit_cap * tanh(logits / logit_cap)
    policy = _policy(logits, temperature, top_k, top_p, token_ids)
    log_probs = masked(pick(policy.log_probs, token_ids), mask)
    return (log_probs, masked(policy.entropy(), mask)) if entropy else log_probs


def sample_tokens(
    logits: Ball,
    uniform: Ball,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> tuple[Ball, Ball]:
    policy = _policy(logits, temperature, top_k, top_p)
    tokens = policy.sample(uniform)
    log_probs = pick(policy.log_probs, tokens.value)
    return tokens, log_probs.widened(np.where(tokens.radius > 0, math.inf, 0.0))


def token_entropy(logits: Ball, mask: Table | None = None, temperature: float = 1.0) -> Ball:
    return masked(softmax(logits, temperature).entropy(), mask)


def high_entropy_mask(entropy: Ball, mask: Table | None = None, quantile: float = 0.8) -> Ball:
    """No value lies between two neighbours, so the upper one stands for a threshold there."""
    ordered = np.sort(entropy.value[counted(entropy.shape, mask)])
    if not ordered.size:
        return entropy.beside(np.zeros(entropy.shape))
    place = Fraction(str(quantile)) * (ordered.size - 1)
    doubt = 2 * entropy.rounding.relative * float(place)
    lowest, threshold, highest = (
        ordered[min(math.ceil(at), ordered.size - 1)]
        for at in (place - doubt, place, place + doubt)
    )
    # An interpolated threshold may round down onto the lower neighbour.
    lower = ordered[math.floor(place)]
    if float(place % 1) * (threshold - lower) <= entropy.rounding.relative * abs(lower):
        lowest = min(lowest, lower)
    unsure = (entropy.value >= lowest) & (entropy.value < highest)
    return masked(indicator(Truth(entropy.value >= threshold, unsure), entropy), mask)
