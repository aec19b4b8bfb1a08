"""A runtime's optimiser, on losses whose gradients are known."""

import math
from typing import Any

import numpy as np

from rlnn_conformance.inputs.strategies import Draw
from rlnn_conformance.oracle.optimizers import AdamW, clipped
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_close
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_core import Adam, BaseEngine, Loss

_STEPS = 3
# Far from every framework's defaults, so that a setting that is not passed on shows.
_SETTINGS: tuple[dict[str, float], ...] = (
    {},
    {"beta1": 0.5, "beta2": 0.75, "eps": 0.125, "weight_decay": 0.25},
)


def _quadratic(engine: BaseEngine, weights: Any, x: Any) -> Any:
    """Its gradient is w + x, and it leaves the weight `idle` unused."""
    return engine.xp.sum(weights["w"] * (0.5 * weights["w"] + x))


def _train(
    subject: Subject,
    draw: Draw,
    settings: dict[str, float],
    max_norm: float,
    uses: tuple[int, ...],
    factors: tuple[float, ...] | None = None,
) -> None:
    """Steps on the sum of the modules that `uses` lists, where a repeat is a shared module."""
    runtime = subject.engine.runtime()
    # Above 1, so that no gradient is near 0, where Adam magnifies rounding.
    starts = [2.0 + draw.reals((3,)) / 4 for _ in set(uses)]
    inputs, rates = 1 + draw.reals((_STEPS, 3)) / 2, (0.125, 0.25, 0.0625)
    case = {"weights": np.array(starts), "inputs": inputs, **settings, "max_grad_norm": max_norm}
    modules = [
        runtime.module(_quadratic, {"w": start.astype("f"), "idle": np.ones(1, "f")})
        for start in starts
    ]
    optimizer = runtime.optimizer(
        [modules[i] for i in uses], Adam(**settings, max_grad_norm=max_norm), rate_factors=factors
    )

    def step(optimizer: Any, x: Any, rate: Any) -> Any:
        def loss(*nets: Any) -> Loss[Any]:
            return Loss(sum((net(x) for net in nets[1:]), nets[0](x)), {})

        return optimizer.minimize(loss, rate)[1]

    staged = runtime.stage(step, optimizer)
    expected = [AdamW(value, 0.0, **settings) for start in starts for value in (*start, 1.0)]  # type: ignore[arg-type]
    for x, rate in zip(inputs, rates, strict=True):
        slopes = [
            uses.count(i // 4) * (adam.value + x[i % 4]) if i % 4 < 3 else 0.0
            for i, adam in enumerate(expected)
        ]
        norm = subject.engine.to_numpy(staged(x.astype("f"), np.array(rate, "f")))
        expect_close(
            "the gradient's norm before clipping", case, norm, np.array(math.hypot(*slopes))
        )
        for i, (adam, slope) in enumerate(zip(expected, clipped(slopes, max_norm), strict=True)):
            adam.lr = rate * (factors[i // 4] if factors else 1.0)
            adam.step(slope)
    got = np.concatenate([runtime.weights(m)[name] for m in modules for name in ("w", "idle")])
    expect_close(
        "a weight after three steps", case, got, np.array([adam.value for adam in expected])
    )


@promise(level="training", share=0.1, shrinks=False)
def optimiser_steps_match_oracle(subject: Subject, draw: Draw) -> None:
    """Staged steps are AdamW with bias correction, at the rate that each is given."""
    for settings in _SETTINGS:
        _train(subject, draw, settings, math.inf, (0,))


@promise(level="training", share=0.1, shrinks=False)
def gradients_are_clipped_by_global_norm(subject: Subject, draw: Draw) -> None:
    """One norm over all modules scales a large gradient down, and never a small one up."""
    for max_norm in (1.0, 100.0):
        _train(subject, draw, _SETTINGS[1], max_norm, (0, 1))


@promise(level="training", share=0)
def each_module_takes_its_own_rate(subject: Subject, draw: Draw) -> None:
    """`rate_factors` scales a module's step and its decay, under one clip."""
    _train(subject, draw, _SETTINGS[1], 1.0, (0, 1), (0.25, 1.0))


@promise(level="training", share=0.1, shrinks=False)
def a_shared_trunk_is_stepped_once(subject: Subject, draw: Draw) -> None:
    """A module that two heads share gets the sum of their gradients, and one step."""
    _train(subject, draw, _SETTINGS[1], math.inf, (0, 1, 0))


@promise(level="training", share=0.1, shrinks=False)
def staged_code_sees_current_weights(subject: Subject, draw: Draw) -> None:
    """After one staged function trains a module, another that was staged before sees the change."""
    runtime, start = subject.engine.runtime(), 2.0 + draw.reals((3,)) / 4
    module = runtime.module(_quadratic, {"w": start.astype("f")})
    x: Table = np.ones(3, "f")
    infer = runtime.stage(lambda net, x: net(x), module)
    train = runtime.stage(
        lambda optimizer, x, rate: optimizer.minimize(lambda net: Loss(net(x), {}), rate)[1],
        runtime.optimizer([module], Adam()),
    )
    infer(x)
    before = runtime.weights(module)["w"]
    train(x, np.array(0.5, "f"))
    if not np.array_equal(before, start):
        raise Violation("weights() must give a copy", {"w": start}, before, start)
    expected = np.array(math.fsum(w * (w / 2 + 1) for w in start - 0.5))
    expect_close(
        "the output after a step", {"w": start}, subject.engine.to_numpy(infer(x)), expected
    )


@promise(level="training", share=0.05, shrinks=False)
def restored_state_goes_on_alike(subject: Subject, draw: Draw) -> None:
    """Weights and moments put into code that is already staged give the same next step."""
    runtime, start = subject.engine.runtime(), 2.0 + draw.reals((3,)) / 4
    module = runtime.module(_quadratic, {"w": start.astype("f")})
    optimizer = runtime.optimizer([module], Adam(**_SETTINGS[1]))
    train = runtime.stage(
        lambda optimizer, x, rate: optimizer.minimize(lambda net: Loss(net(x), {}), rate)[1],
        optimizer,
    )
    first, second = ((np.full(3, x, "f"), np.array(0.5, "f")) for x in (1.0, -4.0))
    train(*first)
    weights = runtime.weights(module)
    moments = {name: np.array(x) for name, x in optimizer.moments().items()}
    if sorted(moments) != (names := ["0.w.m", "0.w.v", "steps"]):
        raise Violation("moments need the same names on every backend", {}, sorted(moments), names)
    train(*second)
    expected = runtime.weights(module)["w"]
    runtime.set_weights(module, weights)
    optimizer.set_moments(moments)
    train(*second)
    expect_close("a weight after the repeat", {"w": start}, runtime.weights(module)["w"], expected)
