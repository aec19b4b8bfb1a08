"""Positions, masks and scores of tokens."""

from rlnn_conformance.oracle import memory
from rlnn_conformance.oracle import tokens as oracle
from rlnn_conformance.spec import Spec, Stated, traits
from rlnn_conformance.specs.distributions import CHOICES, logits_and_choices
from rlnn_conformance.strategies import Case, Draw, without

FAMILY = "tokens"
_MASKED = traits("mask", "empty")


def _positions(draw: Draw) -> Case:
    batch, length = draw.shape()
    return {"prompt_lens": 1 + draw.integers((batch,), 9), "response_len": length}


def _completion(draw: Draw) -> Case:
    shape = draw.shape()
    case = {"token_ids": draw.integers(shape, 4), "eos_ids": draw.choice(2, 0, (1, 3), 9)}
    return {**case, **draw.options(lengths=(draw.integers(shape[:-1], shape[-1] + 1),))}


def _scores(draw: Draw) -> Case:
    shape = draw.shape()
    logits, token_ids = logits_and_choices(draw, (*shape, CHOICES))
    return {
        "logits": logits,
        "token_ids": token_ids,
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(temperature=(0.5, 2.0)),
    }


def _support(draw: Draw) -> Case:
    """Shares that no sum of equal probabilities meets, since rounding would decide there."""
    return draw.options(top_k=(2, 1, 99), top_p=(0.5625 + 2**-9, 0.875 + 2**-9))


def _from_hidden(draw: Draw) -> Case:
    shape, features = draw.shape(), 2
    return {
        "hidden": draw.reals((*shape, features)),
        "weight": draw.reals((CHOICES, features)),
        "token_ids": draw.integers(shape, CHOICES),
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(bias=(draw.reals((CHOICES,)),), temperature=(0.5, 2.0)),
        **_support(draw),
    }


def _to_sample(draw: Draw) -> Case:
    shape = draw.shape()
    logits, _ = logits_and_choices(draw, (*shape, CHOICES))
    uniform = (draw.integers(shape, 64) + 0.5) / 64
    return {
        "logits": logits,
        "uniform": uniform,
        **draw.options(temperature=(0.5,)),
        **_support(draw),
    }


def _entropies(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "entropy": draw.integers(shape, draw.choice(4, 200)) / 64,
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(quantile=(0.5, 0.0, 1.0, 0.6, 0.25)),
    }


def _sentences(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "token_ids": draw.integers(shape, 3),
        "reference_ids": draw.integers(shape, 3),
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
        _from_hidden,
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
