"""Coefficients that tune themselves."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rlnn_conformance.inputs.real_draw import RealDraw, single
from rlnn_conformance.inputs.scenes import decades
from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.oracle import controllers as oracle
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.spec import Spec, traits
from rlnn_core import TensorData

FAMILY = "EntropyTuner"


def _tuner(draw: Draw) -> Case:
    shape = draw.shape()
    return {
        "first": draw.moderate(shape),
        "second": draw.moderate(shape),
        # Beyond the data: Adam takes a full step on a gradient that is only rounding.
        "target_entropy": draw.choice(-2.1, 2.1),
        "lr": draw.setting("lr", 0.5, 0.1),
        **draw.options(
            weight_decay=(0.5,), eps=(0.25,), objective=("log_alpha",), initial_alpha=(0.5,)
        ),
    }


def _measurement(draw: Draw) -> Table:
    if isinstance(draw, RealDraw):
        return single(decades(draw.rng, -6, 3) if draw.below(2) else draw.rng.random() / 2)
    return np.asarray(draw.integers((), 32) / 64)


def _rule(**options: Any) -> Callable[[Draw], Case]:
    def draw_case(draw: Draw) -> Case:
        first, second = (_measurement(draw) for _ in range(2))
        return {"first": first, "second": second, **draw.options(**options)}

    return draw_case


def split_settings(case: Case) -> tuple[Case, list[Any]]:
    """What makes the controller, and what each step takes after its measurement."""
    rest = [case[name] for name in ("target_entropy", "samples") if name in case]
    unused = ("first", "second", "target_entropy", "samples")
    return {name: value for name, value in case.items() if name not in unused}, rest


def _two_steps(cls: Any, **case: Any) -> tuple[Any, Any]:
    settings, rest = split_settings(case)
    controller = cls(**settings)
    state, _ = controller.step(controller.init(), case["first"], *rest)
    state, output = controller.step(state, case["second"], *rest)
    return TensorData(state[0]) if isinstance(output, TensorData) else state[0], output


def _controller(name: str, draw: Callable[[Draw], Case], oracle: Any, *outputs: str) -> Spec:
    return Spec(
        name,
        FAMILY,
        draw,
        oracle,
        outputs or ("level", "coefficient"),
        traits=traits("state"),
        as_function=_two_steps,
    )


_PROPORTIONAL = _rule(target=(0.25,), initial=(1.0, 2.0), horizon=(2000,))

SPECS = (
    _controller("EntropyTuner", _tuner, oracle.entropy_tuner, "log_alpha", "loss"),
    _controller(
        "SteppedEntropy",
        _rule(target=(0.25,), step_size=(0.25,), initial=(0.125, 0.5), maximum=(0.5,)),
        oracle.stepped_entropy,
    ),
    _controller(
        "ProportionalKL",
        lambda draw: {**_PROPORTIONAL(draw), "samples": draw.setting("samples", 1000)},
        oracle.proportional_kl,
    ),
    _controller("DoublingKL", _rule(target=(0.1875, 0.1), initial=(0.5,)), oracle.doubling_kl),
)
