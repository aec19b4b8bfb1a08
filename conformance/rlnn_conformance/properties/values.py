"""The right numbers."""

from contextlib import suppress

import numpy as np

from rlnn_conformance.inputs.real_draw import RealDraw
from rlnn_conformance.inputs.scenes import EXTREME_VALUES, SMALL
from rlnn_conformance.inputs.strategies import Case, Draw, arrays_of
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_close, expect_outputs
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation


@promise(share=2, real=1)
def values_match_oracle(subject: Subject, draw: Draw) -> None:
    """Outputs have the shapes and values that the float64 oracle gives."""
    case = subject.draw(draw)
    if isinstance(draw, RealDraw) and draw.size in SMALL and draw.below(3) == 0:
        _expect_no_memory(subject, case, subject.draw(draw.with_other_values()))
        if draw.below(2) == 0:
            later = subject.draw(draw.with_other_values(drift=draw.choice(0.002, 0.02)))
            expect_outputs(subject, later, subject.run(later), how=" once its settings have moved")
    else:
        expect_outputs(subject, case, subject.run(case))


def _expect_no_memory(subject: Subject, first: Case, second: Case) -> None:
    """A cache, or a buffer that is used again, shows only when the same call is made once more."""
    arguments = subject.native(first)
    outputs = subject.attempt(first, lambda: subject.call(arguments))
    expect_outputs(subject, first, subject.read(outputs))
    how = " when the same call is made again with other values"
    expect_outputs(subject, second, subject.run(second), how=how)
    expect_outputs(subject, first, subject.read(outputs), how=" once a later call has been made")
    again = subject.native(second)
    for name in arrays_of(first).keys() & arrays_of(second).keys():
        if arguments[name].shape == again[name].shape:
            with suppress(TypeError, ValueError):  # Some engines' arrays cannot be written to.
                arguments[name][...] = again[name]
                again[name] = arguments[name]
    got = subject.read(subject.attempt(second, lambda: subject.call(again)))
    expect_outputs(subject, second, got, how=" when the same arrays are filled with other values")


@promise(share=0.5, shrinks=False, when=lambda spec: spec.floats, foreign="advised")
def extreme_magnitudes(subject: Subject, draw: Draw) -> None:
    """Values from 1e-30 to 1e30 give the right number, or inf or NaN: never a wrong finite one."""
    case = subject.draw(RealDraw(draw.below(2**30), 0, draw.choice(*EXTREME_VALUES)))
    draw.cases.append(case)  # It came from another draw.
    got, expected = subject.run(case), subject.spec.expected(case)
    shown = [
        np.where(np.isfinite(ours), ours, exact) if ours.shape == exact.shape else ours
        for ours, exact in zip(got, expected, strict=False)
    ]
    expect_outputs(subject, case, shown, how=" at an extreme magnitude")


@promise(share=0, when=lambda spec: any(s.output is not None for s in spec.stated))
def stated_values(subject: Subject, draw: Draw) -> None:
    """At ties and degenerate inputs, the output is the documented one."""
    for stated in subject.spec.stated:
        if stated.output is None:
            continue
        case, expected = stated.arguments(), np.array(stated.output)
        got = subject.run(case)[0]
        what = f"{subject.spec.outputs[0]} ({stated.why})"
        expect_close(what, case, got, expected)
        if np.any(got[expected == 0] != 0):
            raise Violation(f"{what} must be exactly 0", case, got, expected)
