"""The vectorised oracle, its gradients and its radii, held to the plain loops."""

import inspect
from importlib import import_module

import numpy as np
import pytest
from plain_loops.tables import fill

from rlnn_conformance import reproduce, tolerances
from rlnn_conformance.inputs.real_draw import RealDraw
from rlnn_conformance.inputs.scenes import VALUES
from rlnn_conformance.inputs.strategies import UniformDraw, floats_of
from rlnn_conformance.oracle.balls import Ball, exp
from rlnn_conformance.oracle.distributions import Softmax
from rlnn_conformance.running.compare import misses
from rlnn_conformance.specs import SPECS

SCALAR_ALREADY = ("controllers", "memory")
VECTORISED = [
    name for name, spec in SPECS.items() if not spec.oracle.__module__.endswith(SCALAR_ALREADY)
]


def n_step_estimate(values, **case):
    returns = import_module("plain_loops.returns").n_step_returns(**case)
    return fill(values.shape, case.get("mask"), lambda at: returns[at] - values[at]), returns


def by_loops(spec, case, held=None):
    module = import_module(f"plain_loops.{spec.oracle.__module__.rpartition('.')[2]}")
    loops = getattr(module, spec.oracle.__name__, None) or globals()[spec.oracle.__name__]
    extra = {"held": held or case} if "held" in inspect.signature(loops).parameters else {}
    result = loops(**case, **extra)
    outputs = result if isinstance(result, tuple) else [result]
    return [np.asarray(x) for x in outputs[: len(spec.outputs)]]


def cases_of(spec, size):
    grid = UniformDraw(np.random.default_rng(1))
    yield from (spec.draw(grid) for _ in range(15))
    yield from (spec.draw(RealDraw(seed, size, kind, 1)) for seed, kind in enumerate(VALUES))


def assert_equals_loops(spec, cases):
    compared = 0
    for case in cases:
        try:
            expected = by_loops(spec, case)
        except OverflowError:  # The textbook's own, such as cosh far from 0.
            continue
        compared += 1
        for ball, loops in zip(spec.bounds(case, "float64"), expected, strict=True):
            assert (ball.shape, ball.value.dtype.kind) == (loops.shape, loops.dtype.kind)
            allowed = np.fmin(4 * ball.radius, 1e-6 * (1 + abs(loops)))
            assert not misses(loops, ball.value, allowed).any()
    assert compared >= 15


@pytest.mark.parametrize("name", VECTORISED)
def test_values_equal_the_loops(name):
    assert_equals_loops(SPECS[name], cases_of(SPECS[name], 0))


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("name", VECTORISED)
def test_values_equal_the_loops_on_longer_rows(name, size):
    assert_equals_loops(SPECS[name], cases_of(SPECS[name], size))


@pytest.mark.parametrize("name", [name for name in VECTORISED if SPECS[name].variables])
def test_gradients_equal_the_loops_directional_derivatives(name):
    spec, rng, step = SPECS[name], np.random.default_rng(0), 2.0**-24
    grid, smooth = UniformDraw(rng), 0
    for _ in range(20):
        case = spec.draw(grid)
        # Off the grid, where no kink lies within a step.
        case |= {k: x + rng.uniform(0, 0.01, x.shape) for k, x in floats_of(case).items()}
        names = [each for each in spec.variables if each in case]
        outputs, backward = spec.traced(case, names)
        weights = [rng.uniform(1, 2, x.shape) if x.dtype.kind == "f" else x for x in outputs]
        for variable, gradient in backward(weights).items():
            direction = rng.standard_normal(case[variable].shape)
            ahead, behind = (
                by_loops(spec, {**case, variable: case[variable] + side * direction}, case)
                for side in (step, -step)
            )
            slope = sum(
                np.sum(weights[i] * (ahead[i] - behind[i])) / (2 * step)
                for i in range(len(outputs) - spec.metrics)
                if weights[i].dtype.kind == "f"
            )
            assert np.sum(gradient.value * direction) == pytest.approx(slope, rel=1e-5, abs=1e-5)
            smooth += gradient.radius.max() <= 1e-3 * np.abs(gradient.value).max()
    assert smooth >= 10


@pytest.mark.parametrize("name", VECTORISED)
def test_radii_are_narrow_on_ordinary_inputs(name):
    """A radius that is infinite or wide would make a check that cannot fail."""
    spec, widths = SPECS[name], []
    for seed in range(20):
        ball = spec.bounds(spec.draw(RealDraw(seed, 1, "ordinary")))[0]
        known = ~np.isnan(ball.value)
        widths.append(np.mean(ball.radius[known]) / max(np.mean(np.abs(ball.value[known])), 1))
    assert np.median(widths) < 1e-3


def ball(value, radius):
    return Ball(np.array(value), np.array(radius), tolerances.rounding("float32"))


@np.errstate(all="ignore")
def test_a_radius_is_never_nan():
    far_below = exp(ball([-2000.0, -2000.0, -2000.0], [1000.0, 2000.0, np.inf]))
    np.testing.assert_allclose(far_below.radius, [0, 1, np.inf], atol=1e-30)
    assert (ball(1.0, np.inf) * 0.0).radius == np.inf


@np.errstate(all="ignore")
def test_unbounded_doubt_widens_a_sample_and_does_not_move_it():
    policy = Softmax(ball([-2000.0, 0.0, -2000.0, -2000.0], [np.inf] * 4), None)
    drawn = policy.sample(ball(0.5, 0.0))
    assert (drawn.value, drawn.radius) == (1, 2)


def test_sampling_near_a_temperature_of_zero_raises_no_false_alarm():
    reproduce("sample_tokens.extreme_magnitudes", [208179937, 0], engine="torch")
