"""Action distributions."""

import math
from typing import Any

import numpy as np

from rlnn_conformance.inputs.real_draw import single
from rlnn_conformance.inputs.strategies import Case, Draw, Shape
from rlnn_conformance.oracle import distributions as oracle
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.spec import Spec, Stated, traits

FAMILY = "distributions"
METHODS = ("log_prob", "entropy", "sample", "mode")


def logits_and_choices(draw: Draw, shape: Shape) -> tuple[Table, Table]:
    """Logits, at times large or with choices ruled out, and a possible choice from each."""
    logits = draw.logits(shape)
    if not draw.real:
        logits = logits * draw.choice(1.0, 4.0) + draw.choice(0.0, 0.0, 100.0)
    chosen = draw.chosen(logits)
    if draw.below(3) == 2:
        logits[draw.scattered(shape) & (np.arange(shape[-1]) != chosen[..., None])] = -math.inf
    return logits, chosen


def _categorical(draw: Draw) -> Case:
    shape, count = draw.with_vocabulary()
    logits, actions = logits_and_choices(draw, (math.prod(shape), count) if draw.real else shape)
    return {"logits": logits, "actions": actions, "uniform": draw.uniforms(actions.shape)}


def use_choices(cls: Any, logits: Any, actions: Any, uniform: Any, **mask: Any) -> tuple[Any, ...]:
    policy = cls(logits, **mask)
    return policy.log_prob(actions), policy.entropy(), policy.sample(uniform), policy.mode()


def _gaussian(draw: Draw) -> Case:
    shape = draw.shape()
    case = {
        "mean": draw.reals(shape),
        "log_std": draw.moderate(draw.choice(shape, shape[-1:])) / 2,
        "actions": draw.reals(shape),
        "noise": draw.noise(shape),
    }
    if draw.real:  # From SAC's floor of −20 to above its ceiling, and actions that are likely.
        case["log_std"] = single(case["log_std"] * draw.choice(1, 4) + draw.choice(0, 0, -5, -16))
        if draw.below(3):
            case["actions"] = single(case["mean"] + np.exp(case["log_std"]) * draw.noise(shape))
    return case


def _use_gaussian(cls: Any, mean: Any, log_std: Any, actions: Any, noise: Any) -> tuple[Any, ...]:
    policy = cls(mean, log_std)
    return policy.log_prob(actions), policy.entropy(), policy.sample(noise), policy.mode()


def action_bounds(draw: Draw, dimensions: int) -> Case:
    low = draw.moderate((dimensions,))
    arrays = {"low": -0.5 - np.abs(low), "high": 1.0 + draw.integers((dimensions,), 3)}
    if draw.real:
        size = draw.choice(0.01, 1.0, 100.0)
        arrays = {name: single((x + draw.choice(0, 0.25)) * size) for name, x in arrays.items()}
    return draw.choice({}, {"low": -4.0, "high": 2.0}, arrays)


def _squashed(draw: Draw) -> Case:
    case = _gaussian(draw)
    if draw.real:
        case["mean"] = draw.noise(case["mean"].shape) * draw.choice(0.25, 1.0, 4.0, 32.0)
        case["actions"] = np.exp(case["log_std"]) * draw.noise(case["mean"].shape)
    case["mean"] = single(case["mean"] + draw.choice(0.0, 0.0, 12.0))  # Where tanh saturates.
    case["pre_tanh"] = single(case["mean"] + case.pop("actions"))
    return {**case, **action_bounds(draw, case["mean"].shape[-1])}


def _use_squashed(cls: Any, noise: Any, pre_tanh: Any, **parameters: Any) -> tuple[Any, ...]:
    policy = cls(**parameters)
    sample = policy.sample(noise)
    return policy.log_prob_of_pre_tanh(pre_tanh), sample.actions, sample.log_probs, policy.mode()


SPECS = (
    Spec(
        "TanhGaussian",
        FAMILY,
        _squashed,
        oracle.tanh_gaussian,
        ("log_prob_of_pre_tanh", "sample.actions", "sample.log_probs", "mode"),
        ("mean", "log_std", "pre_tanh"),
        traits("empty"),
        as_function=_use_squashed,
    ),
    Spec(
        "Categorical",
        FAMILY,
        _categorical,
        oracle.categorical,
        outputs=METHODS,
        variables=("logits",),
        traits=traits("empty"),
        shows_nan=("logits",),
        as_function=use_choices,
        stated=(
            Stated(
                "tied logits",
                {"logits": [[0.0, 0.0]], "actions": [0], "uniform": [0.25]},
                output=[-math.log(2)],
                gradient=[[0.5, -0.5]],
            ),
        ),
    ),
    Spec(
        "Gaussian",
        FAMILY,
        _gaussian,
        oracle.gaussian,
        outputs=METHODS,
        variables=("mean", "log_std", "actions"),
        traits=traits("empty"),
        as_function=_use_gaussian,
    ),
)
