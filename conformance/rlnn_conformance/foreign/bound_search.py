"""Guessing the numbers that a function hides: the limits of a clamp, or a constant divisor.

These are only guesses. The search for conventions holds each to the oracle.
"""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rlnn_conformance.foreign.bounds import LOG_RATIO, Bound, inner_names
from rlnn_conformance.foreign.conventions import CONVENTIONS, DR_GRPO, bearing_on, resolve
from rlnn_conformance.foreign.subject import ForeignSubject
from rlnn_conformance.foreign.witnesses import Witness, under, witness
from rlnn_conformance.inputs.strategies import Case, floats_of
from rlnn_conformance.oracle.kl import BOUND
from rlnn_conformance.oracle.tables import Table

_USUAL = (1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 20, 25, 30, 50, 100, 200, 500, 1000, 10_000)
_LEAST, _MOST = 1e-3, 1e9
_HALVINGS = 24
_PROBED = 3


def suspected(subject: ForeignSubject, seen: Sequence[Witness]) -> Iterator[str]:
    """Declarations that may explain `seen`, the likeliest first."""
    spec = subject.spec
    ordinary = [each for each in seen if each.ordinary]
    if CONVENTIONS[DR_GRPO] in bearing_on(spec):
        yield from _lengths(subject, ordinary)
    for name in sorted(spec.floats):
        cases = [each.case for each in ordinary if name in floats_of(each.case)][:_PROBED]
        low, high = (_limit(subject, cases, name, sign) for sign in (-1, 1))
        if low < high and (low, high) != (-math.inf, math.inf):
            yield str(Bound(name, low, high))
    for at, name in enumerate(spec.outputs):
        outputs = [each.got[at] for each in seen if len(each.got) > at and each.got[at].size]
        if outputs and name not in spec.floats:
            low, high = _short(min(map(np.min, outputs))), _short(max(map(np.max, outputs)))
            size = max(-low, high)
            for limits in ((-size, size), (low, high), (-math.inf, high), (low, math.inf)):
                if limits[0] < limits[1]:
                    yield str(Bound(name, *limits))
    for limit in _USUAL:
        for name in inner_names(spec):
            if name != LOG_RATIO:
                yield str(Bound(name, -math.inf, limit))
            elif limit < BOUND:
                yield from (str(Bound(name, low, limit)) for low in (-limit, -math.inf))


def _short(x: float) -> float:
    return float(f"{x:.4g}")


def _lengths(subject: ForeignSubject, seen: Sequence[Witness]) -> Iterator[str]:
    spec = under(subject, resolve(f"{DR_GRPO}(1)", subject.spec))
    for each in seen[:_PROBED]:
        if each.got[0].size == 1 and each.got[0] != 0 and each.case.get("reduce") is None:
            length = float(spec.expected(each.case)[0] / each.got[0])
            if 1.5 < length < math.inf:
                yield f"{DR_GRPO}({round(length)})"
                return


def _limit(subject: ForeignSubject, cases: Sequence[Case], name: str, sign: int) -> float:
    """The size beyond which some elements of `name` stop changing the outputs."""

    def outputs(size: float) -> list[Table]:
        def pushed(x: Table) -> Table:
            return np.where(np.arange(x.size).reshape(x.shape) % 2, x, sign * size)

        found = (witness(subject, {**case, name: pushed(case[name])}) for case in cases)
        return [x for each in found if each is not None for x in each.got]

    def is_flat_from(size: float) -> bool:
        got = outputs(size)
        return len(got) == len(far) and all(map(np.array_equal, got, far))

    far, low, high = outputs(10 * _MOST), _LEAST, _MOST
    if not is_flat_from(high):
        return sign * math.inf
    if is_flat_from(low):
        return 0.0
    for _ in range(_HALVINGS):
        middle = math.sqrt(low * high)
        low, high = (low, middle) if is_flat_from(middle) else (middle, high)
    return sign * _short(high)
