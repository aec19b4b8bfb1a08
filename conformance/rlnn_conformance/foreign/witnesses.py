"""Examples that a function has already been run on, which rule out a formula cheaply."""

from dataclasses import dataclass, replace

import numpy as np

from rlnn_conformance.foreign.dialect import Dialect
from rlnn_conformance.foreign.subject import ForeignSubject
from rlnn_conformance.inputs.degenerate import degeneracy
from rlnn_conformance.inputs.strategies import Case, UniformDraw, arrays_of
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.compare import expect_gradients, expect_outputs
from rlnn_conformance.running.violation import Violation
from rlnn_conformance.spec import Spec
from rlnn_conformance.specs import SPECS
from rlnn_core.engine.registry import preferring


@dataclass(frozen=True)
class Witness:
    case: Case
    got: list[Table]
    ordinary: bool
    of_gradients: bool = False
    """Its gradients are compared too, which takes another call of the function."""

    @property
    def size(self) -> int:
        return sum(x.size for x in arrays_of(self.case).values())


def witness(subject: ForeignSubject, case: Case, *, of_gradients: bool = False) -> Witness | None:
    """None where the function raises or gives a NaN, which no formula explains."""
    try:
        with preferring(subject.engine), np.errstate(all="ignore"):
            got = subject.run(case)
        if any(np.isnan(x).any() for x in got):
            return None
    except (Violation, TypeError):
        return None
    # What it was given for an option is settled, whatever a candidate says of that option.
    settled = {**subject.target.stand_ins, **case}
    return Witness(settled, got, degeneracy(subject.spec, case) is None, of_gradients)


def under(subject: ForeignSubject, dialect: Dialect) -> Spec:
    """The subject's spec, with another formula."""
    plain = replace(subject.spec, oracle=SPECS[subject.spec.name].oracle)
    options = {name: value for name, value in dialect.options.items() if name != "axis"}
    return replace(dialect, options=subject.dialect.options | options).applied_to(plain)


def agrees(subject: ForeignSubject, spec: Spec, seen: Witness) -> bool:
    """Whether the formula of `spec` gives what the function gave."""
    candidate = replace(subject, spec=spec)
    try:
        with preferring(subject.engine), np.errstate(all="ignore"):
            expect_outputs(candidate, seen.case, seen.got)
            if seen.of_gradients:
                expect_gradients(candidate, seen.case, UniformDraw(np.random.default_rng(0)))
    except (Violation, ValueError, TypeError, IndexError):  # Its options may not fit the case.
        return False
    return True
