"""The same answers compiled, vectorised, and through a kernel."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rlnn_conformance.inputs.real_draw import SIZES, RealDraw
from rlnn_conformance.inputs.strategies import Case, Draw, arrays_of
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.check import promise, without_member
from rlnn_conformance.running.compare import draw_weights, expect_gradient, expect_outputs
from rlnn_conformance.running.subject import Subject
from rlnn_core.arrays import Array

_ROUND_SIZE = [size.steps for size in SIZES].index((16, 4096))


def _of_arrays(subject: Subject, case: Case) -> Callable[..., list[Array]]:
    """The subject as a function of its arrays alone, with its options fixed."""
    names = list(arrays_of(case))
    options = {name: value for name, value in case.items() if name not in names}
    return lambda *arrays: subject.call({**dict(zip(names, arrays, strict=True)), **options})


def _another(x: Table) -> Table:
    """Different values that are just as valid."""
    return np.roll(x, 1) if x.dtype == bool else np.asarray(x / 2) if x.dtype.kind == "f" else x


def _worth_compiling(subject: Subject, draw: Draw) -> Case:
    """Compilers treat long scans and sums in ways of their own, so those get a real size."""
    if not subject.spec.traits & {"scan", "reduce"}:
        return subject.draw(draw, (3, 5))
    draw.cases.append(case := subject.draw(RealDraw(draw.below(2**30), _ROUND_SIZE, "ordinary")))
    return case


@promise(share=0.01, shrinks=False, foreign="never", lacks=without_member("compile"))
def compiled_equals_eager(subject: Subject, draw: Draw) -> None:
    """It compiles as one whole graph, and gives the same outputs and gradients."""
    case, engine = _worth_compiling(subject, draw), subject.engine
    names, plain = list(arrays_of(case)), _of_arrays(subject, case)
    weights = draw_weights(subject, case, draw)
    name = next(iter(subject.spec.variables), None) if engine.overrides("value_and_grad") else None
    native_weights = [subject.array(weight) for weight in weights]

    def with_gradient(*arrays: Array) -> list[Array]:
        at = names.index(str(name))

        def weighted(x: Array) -> tuple[Array, list[Array]]:
            outputs = plain(*arrays[:at], x, *arrays[at + 1 :])
            return subject.weighted_sum(outputs, native_weights), outputs

        (_, outputs), gradient = engine.value_and_grad(weighted, arrays[at])
        return [*outputs, gradient]

    compiled = engine.compile(with_gradient if name else plain, generate_code=subject.generate_code)
    arrays = [subject.array(case[key]) for key in names]
    got = subject.read(subject.attempt(case, lambda: compiled(*arrays)))
    if name:
        expect_gradient(subject, case, name, weights, got.pop(), how=" when compiled")
    expect_outputs(subject, case, got, how=" when compiled")


@promise(share=0.04, shrinks=False, foreign="never", lacks=without_member("vmap"))
def vmap_equals_a_loop(subject: Subject, draw: Draw) -> None:
    """Under vmap each batch gives what it gives alone, whether all arrays are mapped or some."""
    case = subject.draw(draw, (3, 3))
    first, *others = arrays_of(case)
    names = [first, *(name for name in others if draw.below(3) > 0)]
    cases = [case, {**case, **{name: _another(case[name]) for name in names}}]
    fixed = subject.native(case)
    mapped = subject.engine.vmap(
        lambda *xs: subject.call({**fixed, **dict(zip(names, xs, strict=True))})
    )
    stacked = [subject.array(np.stack([each[name] for each in cases])) for name in names]
    got = subject.read(subject.attempt(case, lambda: mapped(*stacked)))
    for i, each in enumerate(cases):
        how = f" under vmap over {', '.join(names)}"
        expect_outputs(subject, each, [np.asarray(x[i : i + 1].squeeze(0)) for x in got], how=how)


@promise(share=0.1, shrinks=False, needs="scan")
def long_sequences(subject: Subject, draw: Draw) -> None:
    """Rows longer than a scan's first few doublings match the oracle."""
    case = subject.draw(draw, (1, 70))
    if not subject.foreign:  # Whose next values must stay in step with its flags.
        case.pop("axis", None)
        for name in ("terminated", "truncated"):
            if name in case:
                case[name] &= draw.integers(case[name].shape, 64) == 1
    expect_outputs(subject, case, subject.run(case))
