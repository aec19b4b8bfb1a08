"""Positions, masks and scores of tokens."""

import math

import numpy as np

from rlnn_conformance.inputs.real_draw import RealDraw, single
from rlnn_conformance.inputs.scenes import rare
from rlnn_conformance.inputs.strategies import Case, Draw, Shape, without
from rlnn_conformance.oracle import memory
from rlnn_conformance.oracle import tokens as oracle
from rlnn_conformance.spec import Spec, Stated, traits
from rlnn_conformance.specs.distributions import logits_and_choices

FAMILY = "tokens"
_MASKED = traits("mask", "empty")
_MOST_WEIGHTS = 2**20
_MOST_WORDS = 600


def _positions(draw: Draw) -> Case:
    batch, length = draw.shape()
    longest = draw.choice(300, 5000, 200_000) if draw.real else 9
    return {"prompt_lens": 1 + draw.integers((batch,), longest), "response_len": length}


def _real_completions(draw: RealDraw, shape: Shape) -> Case:
    """Rows that stop anywhere or never, some of them padded with the id that stops them."""
    count = draw.choice(300, 50_257, 151_936, 262_144)
    stops = [draw.choice(0, 2, count - 1, count // 2 + 1) for _ in range(draw.choice(1, 1, 2, 4))]
    ids = draw.integers(shape, count)
    ids[np.isin(ids, stops)] = 1
    # Ids that a narrower type, or a float, would take for a stop.
    alike = stops[0] + draw.rng.choice([1, -1, 2**8, -(2**8), 2**16, -(2**16)], shape)
    ids = np.where(rare(draw.rng, shape) & (alike >= 0), alike, ids)
    ends = draw.rng.random(shape) < draw.choice(1, 1, 4, 300) / max(shape[-1], 1)
    ends = np.cumsum(ends, axis=-1) > 0 if draw.below(2) else ends
    ids = np.where(ends, draw.rng.choice(stops, shape), ids)
    return {"token_ids": ids, "eos_ids": stops[0] if len(stops) == 1 else tuple(stops)}


def _completion(draw: Draw) -> Case:
    shape = draw.shape()
    if isinstance(draw, RealDraw):
        case = _real_completions(draw, shape)
    else:
        case = {"token_ids": draw.integers(shape, 4), "eos_ids": draw.choice(2, 0, (1, 3), 9)}
    return {**case, **draw.options(lengths=(draw.integers(shape[:-1], shape[-1] + 1),))}


def _scores(draw: Draw) -> Case:
    shape, count = draw.with_vocabulary()
    logits, token_ids = logits_and_choices(draw, (*shape, count))
    return {
        "logits": logits,
        "token_ids": token_ids,
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(temperature=(0.5, 2.0)),
    }


def _support(draw: Draw) -> Case:
    """Shares that no sum of equal probabilities meets, since rounding would decide there."""
    if draw.real and draw.below(2):
        return {}
    return draw.options(top_k=(2, 1, 99), top_p=(0.5625 + 2**-9, 0.875 + 2**-9))


def from_hidden(draw: Draw) -> Case:
    shape, count = draw.with_vocabulary()
    features = min(count - 1, 130, _MOST_WEIGHTS // count)
    hidden, weight = draw.noise((*shape, features)), draw.noise((count, features))
    if draw.real:
        weight = single(weight * draw.choice(0.1, 1.0, 3.0, 10.0) / math.sqrt(features))
    return {
        "hidden": hidden,
        "weight": weight,
        "token_ids": draw.chosen(hidden @ weight.T),
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(bias=(draw.logits((count,)),), temperature=(0.5, 2.0)),
        **_support(draw),
        **({} if draw.below(3) < 2 else {"logit_cap": draw.choice(2.0, 30.0)}),
    }


def _to_sample(draw: Draw) -> Case:
    shape, count = draw.with_vocabulary()
    logits, _ = logits_and_choices(draw, (*shape, count))
    return {
        "logits": logits,
        "uniform": draw.uniforms(shape),
        **draw.options(temperature=(0.5,)),
        **_support(draw),
    }


def _entropies(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "entropy": np.abs(draw.reals(shape))
        if draw.real
        else draw.integers(shape, draw.choice(4, 200)) / 64,
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(quantile=(0.5, 0.0, 1.0, 0.6, 0.25)),
    }


def _sentences(draw: Draw) -> Case:
    shape = draw.shape(most=_MOST_WORDS)
    words, stride = (draw.choice(3, 12, 60), draw.choice(1, 2**8, 2**16)) if draw.real else (3, 1)
    return {
        "token_ids": draw.integers(shape, words) * stride,
        "reference_ids": draw.integers(shape, words) * stride,
        **draw.maybe(mask=draw.mask(shape), reference_mask=draw.mask(shape)),
        **draw.options(weights=((1.0,), (0.5, 0.25, 0.25)), smooth=(True,)),
    }


SPECS = (
    Spec("bleu", FAMILY, _sentences, memory.bleu),
    Spec(
        "response_logp_positions",
        FAMILY,
        _positions,
        oracle.response_logp_positions,
        traits=traits("empty"),
    ),
    Spec("completion_mask", FAMILY, _completion, oracle.completion_mask, traits=traits("empty")),
    Spec(
        "position_ids",
        FAMILY,
        lambda draw: {"mask": draw.mask(draw.shape())},
        oracle.position_ids,
        traits=_MASKED,
    ),
    Spec(
        "token_log_probs",
        FAMILY,
        lambda draw: _scores(draw) | _support(draw),
        oracle.token_log_probs,
        ("log_probs",),
        ("logits",),
        _MASKED,
    ),
    Spec(
        "linear_log_probs",
        FAMILY,
        from_hidden,
        oracle.linear_log_probs,
        ("log_probs",),
        ("hidden", "weight", "bias"),
        _MASKED,
        layers=("weight",),
    ),
    Spec(
        "sample_tokens",
        FAMILY,
        _to_sample,
        oracle.sample_tokens,
        ("token_ids", "log_probs"),
        traits=traits("empty"),
        shows_nan=("logits",),
    ),
    Spec(
        "token_entropy",
        FAMILY,
        without(_scores, "token_ids"),
        oracle.token_entropy,
        ("entropy",),
        ("logits",),
        _MASKED,
    ),
    Spec(
        "high_entropy_mask",
        FAMILY,
        _entropies,
        oracle.high_entropy_mask,
        traits=_MASKED,
        stated=(
            Stated(
                "ties are all kept", {"entropy": [[0.1] * 5] * 3, "quantile": 0.3}, [[1.0] * 5] * 3
            ),
            Stated(
                "a threshold exactly on a value keeps it",
                {"entropy": [[float(i) for i in range(26)]], "quantile": 0.6},
                [[0.0] * 15 + [1.0] * 11],
            ),
        ),
    ),
)
