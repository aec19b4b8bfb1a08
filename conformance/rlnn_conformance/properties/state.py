"""Controllers' state."""

import math
import pickle

import numpy as np

from rlnn_conformance.inputs.strategies import Draw
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_outputs
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_conformance.specs.controllers import split_settings
from rlnn_core import TensorData


@promise(share=0.4, needs="state", foreign="never")
def state_survives_a_save(subject: Subject, draw: Draw) -> None:
    """An update, a save, a load into a new controller and another update equal two updates."""
    case = subject.draw(draw, (3, 3))
    (settings, rest), arrays = split_settings(case), subject.native(case)
    first, second = subject.target(**settings), subject.target(**settings)
    first.update(arrays["first"], *rest)
    saved = pickle.dumps([TensorData.from_native(x) for x in first.state])
    second.state = type(first.state)(*pickle.loads(saved))
    output = second.update(arrays["second"], *rest)
    got = [*subject.read([second.state[0]]), np.array(output)]
    expect_outputs(subject, case, got, how=" after a save")


@promise(share=0.2, needs="state", foreign="never")
def an_error_leaves_the_state_alone(subject: Subject, draw: Draw) -> None:
    """An eager update refuses a NaN, and is then as it was before."""
    case = subject.draw(draw, (3, 3))
    settings, rest = split_settings(case)
    controller = subject.target(**settings)
    before = subject.read(list(controller.state))
    try:
        controller.update(subject.array(np.full_like(case["first"], math.nan)), *rest)
    except (ValueError, ArithmeticError):
        after = subject.read(list(controller.state))
        if not np.array_equal(before, after):
            raise Violation("the state changed", case, np.array(after), np.array(before)) from None
    else:
        raise Violation("a NaN was accepted", case)
