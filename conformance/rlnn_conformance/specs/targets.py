"""One-step targets."""

from collections.abc import Callable

import numpy as np

from rlnn_conformance.inputs.strategies import CHOICES, Case, Draw
from rlnn_conformance.oracle import targets as oracle
from rlnn_conformance.spec import Spec, traits
from rlnn_conformance.specs.advantages import DISCOUNTS
from rlnn_conformance.specs.distributions import action_bounds

FAMILY = "targets"


def _step(draw: Draw, *names: str, wide: bool = False) -> Case:
    shape, width = draw.with_width(CHOICES) if wide else (draw.shape(), 0)
    return {
        "rewards": draw.reals(shape),
        **{name: draw.reals((*shape, width) if wide else shape) for name in names},
        "terminated": draw.scattered(shape),
        **draw.options(gamma=DISCOUNTS),
    }


def _q_learning(draw: Draw) -> Case:
    case = _step(draw, "next_q_values", wide=True)
    shape = case["next_q_values"].shape
    choosers: tuple[Case, ...] = (
        {},
        {"selector_q_values": draw.reals(shape) if draw.real else draw.integers(shape, 3) * 1.0},
        {"next_actions": draw.integers(shape[:-1], shape[-1])},
        {"next_probs": draw.probabilities(shape)},
    )
    return {**case, **draw.choice(*choosers)}


def _twin(draw: Draw) -> Case:
    case = _step(draw, "next_q_values", "twin_next_q_values")
    if draw.below(2):
        case |= {
            "next_log_probs": draw.log_probs(case["rewards"].shape),
            "alpha": draw.setting("alpha", 0.25),
        }
    return case


def _smoothed(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "actions": draw.moderate(shape),
        "noise": draw.noise(shape) * 2,
        **action_bounds(draw, shape[-1]),
        **draw.options(sigma=(0.5,), noise_clip=(0.25,)),
    }


def _categorical(draw: Draw) -> Case:
    low, high = draw.choice((-2.0, 2.0), (0.0, 1.0))
    case = _step(draw, "next_logits", wide=True)
    if draw.real:
        case["next_logits"] = draw.logits(case["next_logits"].shape)
        size = draw.choice(10.0, 7.3 * float(np.abs(case["rewards"]).mean() or 1))
        low, high = (size * end + draw.choice(0.0, -0.13 * size) for end in (low, high))
    return {**case, "v_min": low, "v_max": high}


def _target(name: str, draw: Callable[[Draw], Case], *shows_nan: str) -> Spec:
    return Spec(
        name,
        FAMILY,
        draw,
        getattr(oracle, name),
        ("target",),
        traits=traits("empty"),
        shows_nan=shows_nan or None,
    )


SPECS = (
    _target("td_target", lambda draw: _step(draw, "next_values")),
    _target("q_learning_target", _q_learning, "rewards", "selector_q_values", "next_probs"),
    _target("twin_q_target", _twin),
    _target("td3_target_actions", _smoothed),
    _target("categorical_target", _categorical),
    _target("quantile_target", lambda draw: _step(draw, "next_quantiles", wide=True)),
)
