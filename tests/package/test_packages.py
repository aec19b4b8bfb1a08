"""What importing costs, what is exported, and how backends are found."""

import ast
import inspect
import subprocess
import sys
from pathlib import Path

import array_api_strict
import numpy as np
import pytest

import rlnn_core
import rlnn_torch
from rlnn_conformance.blocks import BLOCKS
from rlnn_conformance.inputs.strategies import UniformDraw
from rlnn_conformance.running.backend import find, subject_of
from rlnn_conformance.running.compare import expect_outputs
from rlnn_conformance.specs import SPECS
from rlnn_core import api, learner_api
from rlnn_core.engine import registry


def python(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)


def loaded_by(package):
    return set(python(f"import sys, {package}; print(*sys.modules)").stdout.split())


def test_the_core_loads_no_framework():
    modules = loaded_by("rlnn_core")
    assert "rlnn_core" in modules
    assert not modules & {"torch", "jax", "mlx", "numba", "gymnasium", "msgspec"}


def test_a_backend_loads_only_its_own_framework(rl):
    heavy = {"torch", "jax", "mlx", "numba", "flax", "optax", "gymnasium"}
    assert loaded_by(rl.__name__) & {*heavy, "rlnn_core.control.ppo"} == {rl.ENGINE.name}


@pytest.mark.parametrize("framework", ["torch", "jax", "mlx"])
def test_a_missing_extra_says_what_to_install(framework):
    result = python(f"import sys; sys.modules['{framework}'] = None; import rlnn_{framework}")
    assert f"MissingExtraError: {framework} is not installed" in result.stderr
    assert f"rlnn[{framework}]" in result.stderr


def test_the_core_finds_the_backend_of_an_array():
    result = python(
        "import rlnn_core, mlx.core as mx; print(rlnn_core.aggregate(mx.ones(2)).item())"
    )
    assert result.stdout == "1.0\n"


def test_backends_export_the_same_names(rl):
    assert rl.__all__ == rlnn_torch.__all__
    assert all(hasattr(rl, name) for name in rl.__all__)
    assert {*api.__all__, *learner_api.__all__} <= set(rl.__all__) & set(rlnn_core.__all__)


def test_each_backend_meets_the_protocols(rl, native, host):
    """Each is called as its protocol says, since `isinstance` takes any callable for a loss."""
    x, zeros, mask = native([[1.0, 3.0]]), native([[0.0, 0.0]]), native([[True, False]])
    for loss, given, whole, masked in (
        (rl.ClippedPolicyLoss(), (zeros, zeros, x), -2, -1),
        (rl.ClippedValueLoss(), (zeros, zeros, x), 2.5, 0.5),
    ):
        for extra, expected in (((), whole), ((None,), whole), ((mask,), masked)):
            result = loss(*given, *extra)
            assert (type(result), host(result.value)) == (rlnn_core.Loss, expected)
            assert host(result.metrics["clip_fraction"]) == 0

    estimator = rl.GAE(0.5, 1.0)
    fields = {"values": zeros, "next_values": zeros, "terminated": zeros}
    estimate = estimator(rl.Trajectory(x, **{name: fields[name] for name in estimator.requires}))
    assert (type(estimate), host(estimate.returns).tolist()) == (rlnn_core.Estimate, [[2.5, 3]])

    tuner = rl.EntropyTuner(0.1)
    assert (tuner.alpha(), tuner.update(x, -1.0)) == (1, -1)
    assert tuner.alpha() == pytest.approx(np.exp(0.1))


def test_each_backend_has_every_member_of_the_protocols(rl):
    for protocol, member in (
        (rlnn_core.AdvantageEstimator, rl.GAE()),
        (rlnn_core.EntropyTuner, rl.EntropyTuner()),
        (rlnn_core.Engine, rl.ENGINE),
        (rlnn_core.Runtime, rl.ENGINE.runtime()),
    ):
        assert (isinstance(member, protocol), isinstance(print, protocol)) == (True, False)


def test_every_formula_has_a_conformance_spec():
    members = {name: getattr(rlnn_torch, name) for name in rlnn_torch.__all__}
    formulas = {
        name
        for name, member in members.items()
        if inspect.isfunction(member) and member.__module__.startswith("rlnn_core.maths")
    }
    assert formulas
    of_numbers_only = {"continuous_target_entropy", "discrete_target_entropy"}
    distributions = {
        name
        for name, member in members.items()
        if hasattr(member, "mode") and member.__module__.startswith("rlnn_core.maths")
    }
    assert "Categorical" in distributions
    assert (formulas | distributions | set(BLOCKS)) - of_numbers_only <= set(SPECS)


class StrictEngine:
    """The six members that a backend must write, on a library with nothing but the standard."""

    name, xp = "strict", array_api_strict

    def owns(self, value):
        return isinstance(value, type(array_api_strict.asarray(0)))

    def from_numpy(self, array):
        return array_api_strict.asarray(array, copy=True)

    def to_numpy(self, array):
        return np.from_dlpack(array)

    def stop_gradient(self, array):
        return array


@pytest.mark.parametrize("name", SPECS)
def test_the_maths_needs_only_the_array_api_standard(name, monkeypatch):
    monkeypatch.setattr(registry, "_engines", list(registry._engines))
    subject = subject_of(find(rlnn_core.register_backend(StrictEngine())), SPECS[name])
    draw = UniformDraw(np.random.default_rng(0))
    for _ in range(20):
        case = subject.draw(draw)
        expect_outputs(subject, case, subject.run(case))


def test_an_incomplete_engine_is_refused():
    with pytest.raises(rlnn_core.ArgumentTypeError, match="lacks name, xp, owns"):
        rlnn_core.register_backend(object())


def test_the_maths_avoids_the_bitwise_operators_that_mlx_maps_wrongly():
    for file in Path(rlnn_core.__file__).parent.glob("maths/*.py"):
        functions = [
            n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.FunctionDef)
        ]
        nodes = [
            node for function in functions for line in function.body for node in ast.walk(line)
        ]
        assert not any(isinstance(node, (ast.BitAnd, ast.BitOr)) for node in nodes), file.name
