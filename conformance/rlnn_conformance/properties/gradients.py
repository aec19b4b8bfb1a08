"""The right gradients, and none where none may flow."""

import numpy as np

from rlnn_conformance.inputs.strategies import Draw, floats_of
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import draw_weights, expect_close, expect_gradients
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation


@promise(level="gradients", real=1, when=lambda spec: spec.variables)
def gradients_match_oracle(subject: Subject, draw: Draw) -> None:
    """Gradients equal the oracle's, at every position."""
    expect_gradients(subject, subject.draw(draw), draw)


@promise(
    level="gradients",
    share=0.25,
    when=lambda spec: spec.differentiable and spec.floats - set(spec.variables),
    any_formula=True,
)
def constants_get_no_gradient(subject: Subject, draw: Draw) -> None:
    """Targets, advantages, old log-probs and other constants get a gradient of exactly 0."""
    case = subject.draw(draw, (3, 3))
    weights = draw_weights(subject, case, draw)
    for name in floats_of(case):
        if name not in subject.spec.variables:
            gradient = subject.gradient(case, name, weights)
            if np.any(gradient != 0):
                raise Violation(f"a gradient flows to {name}", case, gradient, 0.0)


@promise(level="gradients", share=0, when=lambda spec: any(s.gradient for s in spec.stated))
def stated_gradients(subject: Subject, draw: Draw) -> None:
    """At each kink the gradient is the documented one, whatever the framework's own habit."""
    for stated in subject.spec.stated:
        if stated.gradient is None:
            continue
        case, name = stated.arguments(), subject.spec.variables[0]
        got = subject.gradient(case, name, [np.ones(subject.spec.expected(case)[0].shape)])
        expect_close(
            f"the gradient for {name} ({stated.why})", case, got, np.array(stated.gradient)
        )
