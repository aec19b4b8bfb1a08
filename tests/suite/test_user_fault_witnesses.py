"""Each fault in `user_faults` is real: its witness parts it from rlnn, and not its sound twin."""

import pytest
import torch
from user_faults import FIRST_SET, SECOND_SET

import rlnn_torch
from rlnn_core.engine.cpu_kernels import host_engine

FAULTS = FIRST_SET + SECOND_SET
# As shares of the largest entry of a float result. One rounding of a float32 is 6e-8.
AGREES, DIFFERS = 2e-5, 1e-3


def each(faults):
    return pytest.mark.parametrize("fault", faults, ids=lambda fault: fault.fn.__name__)


@pytest.fixture(autouse=True)
def _leave_no_state():
    yield
    for fault in FAULTS:
        fault.reset()


@pytest.fixture(autouse=True)
def _without_kernels(monkeypatch):
    """Compiling them would take several times as long as all the rest."""
    monkeypatch.setattr(host_engine, "catalogue", lambda: None)


def reference(spec):
    name, _, method = spec.partition(".")
    found = getattr(rlnn_torch, name)
    if not method:
        return found

    def call(**arguments):
        fields = {name: arguments.pop(name) for name in found._fields if name in arguments}
        return getattr(found(**fields), method)(**arguments)

    return call


def values(fn, arguments):
    result = fn(**arguments)
    return result if isinstance(result, tuple) else (result,)


def gradient(fn, arguments, name):
    trained = arguments[name].requires_grad_()
    return torch.autograd.grad(fn(**arguments).sum(), trained)


def distance(found, expected):
    gaps = []
    for x, y in zip(found, expected, strict=True):
        assert (x.shape, x.dtype) == (y.shape, y.dtype)
        assert x.isfinite().all(), "a fault must be silent"
        size = y.abs().max() if y.is_floating_point() else 1
        gaps.append(float((x.double() - y.double()).abs().max() / size))
    return max(gaps)


@each(FAULTS)
def test_the_witness_shows_the_fault(fault):
    expected = values(reference(fault.spec), fault.witness())
    assert distance(values(fault.sound, fault.witness()), expected) < AGREES
    fault.reset()
    if fault.earlier:
        fault.fn(**fault.earlier())
    gap = distance(values(fault.fn, fault.witness()), expected)
    if fault.gradient_of:
        assert gap < AGREES
        expected, sound, faulty = (
            gradient(fn, fault.witness(), fault.gradient_of)
            for fn in (reference(fault.spec), fault.sound, fault.fn)
        )
        assert distance(sound, expected) < AGREES
        gap = distance(faulty, expected)
    assert gap > DIFFERS


@each([fault for fault in FAULTS if fault.earlier])
def test_a_reset_hides_a_second_call_fault(fault):
    fault.fn(**fault.earlier())
    fault.reset()
    expected = values(fault.sound, fault.witness())
    assert distance(values(fault.fn, fault.witness()), expected) < AGREES


def test_the_sets_are_broad_and_apart():
    for faults in (FIRST_SET, SECOND_SET):
        assert len(faults) == 30
        assert len({fault.spec for fault in faults}) >= 12
    assert len({fault.spec for fault in FAULTS}) >= 18
    assert len({fault.fn.__name__ for fault in FAULTS}) == len(FAULTS)
