"""`check_function` at its default budget, against faults written without sight of its inputs."""

import pytest
from user_faults import FIRST_SET, SECOND_SET

import rlnn_torch
from rlnn_conformance import check_function

FAULTS = FIRST_SET + SECOND_SET
SOUND = {fault.sound.__name__: fault for fault in FAULTS}

pytestmark = pytest.mark.slow


class _CaughtError(Exception):
    pass


def as_checked(fn, spec):
    """A method is checked as part of its class."""
    name, _, method = spec.partition(".")
    if not method:
        return fn, name

    def call(self, x):
        return fn(self.mean, self.log_std, x)

    cls = type(fn.__name__, (getattr(rlnn_torch, name),), {method: call})
    return (lambda mean, log_std: cls(mean, log_std)), name


def is_caught(fault, seed):
    def stop_at_a_failure(report):
        if report.failures:
            raise _CaughtError

    fault.reset()
    try:
        check_function(
            *as_checked(fault.fn, fault.spec), engine="torch", seed=seed, watch=stop_at_a_failure
        )
    except _CaughtError:
        return True
    finally:
        fault.reset()
    return False


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.fn.__name__)
def test_the_fault_is_caught(fault):
    assert is_caught(fault, seed=0)


@pytest.mark.parametrize("name", SOUND)
def test_its_sound_twin_passes(name):
    report = check_function(*as_checked(SOUND[name].sound, SOUND[name].spec), engine="torch")
    assert report.ok, report
