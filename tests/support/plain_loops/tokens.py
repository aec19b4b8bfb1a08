"""Positions, masks and scores of tokens."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from plain_loops.distributions import categorical, log_softmax
from plain_loops.distributions import entropy as entropy_of
from plain_loops.tables import Index, Table, counted, fill


def response_logp_positions(prompt_lens: Table, response_len: int) -> Table:
    shape = (*prompt_lens.shape, response_len)
    return fill(shape, None, lambda at: prompt_lens[at[:-1]] + at[-1] - 1).astype(int)


def completion_mask(
    token_ids: Table, eos_ids: int | Sequence[int], lengths: Table | None = None
) -> Table:
    stops = {eos_ids} if isinstance(eos_ids, int) else set(eos_ids)

    def counts(at: Index) -> bool:
        within = lengths is None or bool(at[-1] < lengths[at[:-1]])
        return within and stops.isdisjoint(token_ids[at[:-1]][: at[-1]])

    return fill(token_ids.shape, None, counts).astype(bool)


def position_ids(mask: Table) -> Table:
    return fill(mask.shape, mask, lambda at: sum(map(bool, mask[at[:-1]][: at[-1]]))).astype(int)


def _supported(logits: Table, top_k: int | None, top_p: float, chosen: int | None = None) -> Table:
    """One row, with −inf for each token that is left out."""
    best = sorted(logits, reverse=True)[:top_k]
    if top_p < 1:
        shares = [math.exp(x) for x in log_softmax(np.array(best))]
        best = [x for i, x in enumerate(best) if math.fsum(shares[:i]) < top_p]
    least = min(best[-1], math.inf if chosen is None else logits[chosen])
    return np.array([x if x >= least else -math.inf for x in logits])


def _rows(
    logits: Table, held: Table, ids: Table, mask: Any, top_k: int | None, top_p: float
) -> Table:
    """The support is a constant, so it comes from `held`."""
    kept = logits.copy()
    if top_k is not None or top_p < 1:
        for at in counted(ids.shape, mask):
            kept[at][_supported(held[at], top_k, top_p, ids[at]) == -math.inf] = -math.inf
    return kept


def token_log_probs(
    logits: Table,
    token_ids: Table,
    held: dict[str, Any],
    mask: Table | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> Table:
    kept = _rows(logits / temperature, held["logits"] / temperature, token_ids, mask, top_k, top_p)
    return fill(token_ids.shape, mask, lambda at: log_softmax(kept[at])[token_ids[at]])


def linear_log_probs(
    token_ids: Table,
    held: dict[str, Any],
    mask: Table | None = None,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
    entropy: bool = False,
    logit_cap: float | None = None,
    **layer: Table,
) -> tuple[Table, Table]:
    def logits(arrays: dict[str, Any]) -> Table:
        hidden, weight = arrays["hidden"], arrays["weight"]
        bias = arrays.get("bias", np.zeros(len(weight)))
        table = np.zeros((*token_ids.shape, len(weight)))
        for at in counted(token_ids.shape, mask):
            table[at] = [
                math.fsum(hidden[at] * row) + b for row, b in zip(weight, bias, strict=True)
            ]
        return (
            table if logit_cap is None else logit_cap * np.tanh(table / logit_cap)
        ) / temperature

    kept = _rows(logits(layer), logits(held), token_ids, mask, top_k, top_p)
    return token_log_probs(kept, token_ids, {"logits": kept}, mask), token_entropy(kept, mask)


def sample_tokens(
    logits: Table,
    uniform: Table,
    temperature: float = 1.0,
    top_k: int | None = None,
    top_p: float = 1.0,
) -> tuple[Table, Table]:
    kept = np.zeros(logits.shape)
    for at in np.ndindex(*uniform.shape):
        kept[at] = _supported(logits[at] / temperature, top_k, top_p)
    tokens = categorical(kept, np.zeros(uniform.shape, int), uniform)[2]
    return tokens, categorical(kept, tokens, uniform)[0]


def token_entropy(logits: Table, mask: Table | None = None, temperature: float = 1.0) -> Table:
    return fill(logits.shape[:-1], mask, lambda at: entropy_of(logits[at] / temperature))


def high_entropy_mask(entropy: Table, mask: Table | None = None, quantile: float = 0.8) -> Table:
    """In exact fractions, so that a threshold on a value cannot round past it."""
    ordered = sorted(Fraction(float(entropy[at])) for at in counted(entropy.shape, mask))
    if not ordered:
        return np.zeros(entropy.shape)
    place = Fraction(str(quantile)) * (len(ordered) - 1)
    lower, upper = ordered[math.floor(place)], ordered[math.ceil(place)]
    threshold = lower + place % 1 * (upper - lower)
    return fill(entropy.shape, mask, lambda at: Fraction(float(entropy[at])) >= threshold)
