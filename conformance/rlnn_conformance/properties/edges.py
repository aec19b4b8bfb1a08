"""Awkward inputs: rubbish under the mask, nothing to count, huge ratios, and a NaN that counts."""

import math
from collections.abc import Callable

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw, floats_of, per_token
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import (
    draw_weights,
    expect_close,
    expect_gradients,
    expect_outputs,
)
from rlnn_conformance.running.origins import is_deliberate
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation

_IGNORED_LABEL = -100


def _with_rubbish(case: Case, draw: Draw) -> Case:
    dirty = dict(case)
    for name, array in per_token(case).items():
        if name != "mask":
            rubbish = {"b": True, "i": _IGNORED_LABEL}.get(array.dtype.kind)
            dirty[name] = array.copy()
            dirty[name][~case["mask"]] = rubbish or draw.choice(math.nan, math.inf, -math.inf, 1e30)
    return dirty


def _with_mild_rubbish(case: Case) -> Case:
    """Other legal values under the mask, so small that even a product with 0 hides them."""
    dirty = dict(case)
    for number, (name, x) in enumerate(per_token(case).items()):
        if x.dtype.kind == "f":
            other = np.copysign(3.0 + number + np.arange(x.size).reshape(x.shape) % 3, x)
        else:
            other = ~x if x.dtype == bool else x.max(initial=0) - x
        if name != "mask":
            dirty[name] = x.copy()
            dirty[name][~case["mask"]] = other[~case["mask"]]
    return dirty


def _try_rubbish(case: Case, wild: Case, expect_no_change: Callable[[Case], None]) -> None:
    """Tells a mask that leaks from one that is a plain product, which only NaN and inf cross."""
    expect_no_change(_with_mild_rubbish(case))
    try:
        expect_no_change(wild)
    except Violation as violation:
        values = [*floats_of(wild).values(), violation.got]
        if violation.__cause__ or not all(np.isfinite(x).all() for x in values):
            violation.hardening = "NaN, inf or a stray id under the mask gets through"
        raise


def _degenerate(subject: Subject, draw: Draw) -> list[Case]:
    """A case in which nothing counts, and one in which a single position does."""
    case = subject.draw_masked(draw, (3, 3))
    none = np.zeros_like(case["mask"])
    one = none.copy()
    one.flat[draw.below(one.size)] = True
    return [{**case, "mask": none}, {**case, "mask": one}]


def _extremes(subject: Subject, draw: Draw) -> list[Case]:
    case, name = subject.draw(draw, (3, 3)), str(subject.spec.log_ratio)
    spots = draw.flags(case[name].shape) | (np.eye(3) > 0)
    # One sign at a time, or terms of e²⁰ would cancel and leave only their rounding.
    return [{**case, name: case[name] + jump * spots} for jump in (100.0, -100.0)]


@promise(share=0.5, real=0.2, needs="mask", any_formula=True)
def masked_values_change_nothing(subject: Subject, draw: Draw) -> None:
    """No value at a masked position changes an output: not even NaN, inf or a stray id."""
    case = subject.draw_masked(draw)
    wild, clean = _with_rubbish(case, draw), subject.run(case)

    def expect_no_change(dirty: Case) -> None:
        how = " with rubbish under the mask"
        expect_outputs(subject, case, subject.run(dirty), clean, how=how, shown=dirty)

    _try_rubbish(case, wild, expect_no_change)


@promise(
    level="gradients", share=0.4, needs="mask", when=lambda spec: spec.variables, any_formula=True
)
def masked_values_change_no_gradient(subject: Subject, draw: Draw) -> None:
    """No value at a masked position changes a gradient, and that position gets exactly 0."""
    case = subject.draw_masked(draw, (3, 3))
    wild, weights = _with_rubbish(case, draw), draw_weights(subject, case, draw)
    clean = {name: subject.gradient(case, name, weights) for name in subject.variables(case)}

    def expect_no_change(dirty: Case) -> None:
        for name, expected in clean.items():
            got = subject.gradient(dirty, name, weights)
            expect_close(
                f"the gradient for {name} with rubbish under the mask", dirty, got, expected
            )
            if name in per_token(case) and np.any(got[~case["mask"]] != 0):
                raise Violation(f"a masked position of {name} gets a gradient", dirty, got)

    _try_rubbish(case, wild, expect_no_change)


@promise(share=0.25, needs="mask")
def a_count_of_one(subject: Subject, draw: Draw) -> None:
    """A mask of one position gives the documented finite outputs."""
    _, case = _degenerate(subject, draw)
    expect_outputs(subject, case, subject.run(case))


@promise(level="gradients", share=0.2, needs="mask", when=lambda spec: spec.variables)
def counts_of_zero_and_one_in_gradients(subject: Subject, draw: Draw) -> None:
    """An empty mask, and a mask of one position, give the right finite gradients."""
    refusals = []
    for case in _degenerate(subject, draw):
        try:
            expect_gradients(subject, case, draw)
        except Violation as violation:
            if not is_deliberate(violation.__cause__):
                raise
            refusals.append(violation)  # The other count may still show a fault.
    if refusals:
        raise refusals[0]


@promise(share=0.2, needs="mask", any_formula=True)
def nothing_counted_gives_zeros(subject: Subject, draw: Draw) -> None:
    """Whatever the formula, an empty mask gives 0, in outputs of the right shape."""
    case, _ = _degenerate(subject, draw)
    zeros = [np.zeros(output.shape) for output in subject.spec.expected(case)]
    expect_outputs(subject, case, subject.run(case), zeros)


@promise(share=0.1, shrinks=False, needs="empty", foreign="advised")
def empty_batch(subject: Subject, draw: Draw) -> None:
    """A batch of no rows gives empty outputs, or a loss of 0."""
    case = subject.draw(draw, (0, 3))
    expect_outputs(subject, case, subject.run(case))


@promise(share=0.4, when=lambda spec: spec.log_ratio, any_formula=True)
def huge_log_ratios(subject: Subject, draw: Draw) -> None:
    """Log-ratios of ±100 are held to ±20 before `exp`, and give finite outputs in float32."""
    for case in _extremes(subject, draw):
        outputs = subject.run(case)
        for name, output in zip(subject.spec.outputs, outputs, strict=False):
            if not np.isfinite(output).all():
                raise Violation(f"{name} is not finite", case, output, "finite values")
        if not subject.foreign:
            expect_outputs(subject, case, outputs)


@promise(
    level="gradients",
    share=0.4,
    when=lambda spec: spec.log_ratio and spec.variables,
    any_formula=True,
)
def huge_log_ratios_in_gradients(subject: Subject, draw: Draw) -> None:
    """Log-ratios of ±100 give finite gradients."""
    name = subject.spec.variables[0]
    for case in _extremes(subject, draw):
        gradient = subject.gradient(case, name, draw_weights(subject, case, draw))
        if not np.isfinite(gradient).all():
            raise Violation(f"the gradient for {name} is not finite", case, gradient)


@promise(
    share=0.25,
    when=lambda spec: spec.floats and spec.shows_nan != (),
    any_formula=True,
    foreign="advised",
)
def counted_nan_shows(subject: Subject, draw: Draw) -> None:
    """A NaN at a position that counts reaches an output. It is never swallowed."""
    case = subject.draw(draw, (3, 3))
    for name in case.keys() & {"mask", "action_mask"}:
        case[name] = np.ones_like(case[name])
    if "terminated" in case:  # It would leave some values unread.
        case["terminated"] = np.zeros_like(case["terminated"])
    for name, array in floats_of(case).items():
        if subject.spec.shows_nan is None or name in subject.spec.shows_nan:
            spoilt: Table = array.copy()
            spoilt.flat[draw.below(array.size)] = math.nan
            outputs = subject.run({**case, name: spoilt})
            if not any(np.isnan(output).any() for output in outputs):
                raise Violation(
                    f"a NaN in {name} was swallowed", {**case, name: spoilt}, outputs[0]
                )


def _with_unscored(subject: Subject, draw: Draw) -> Case:
    case = subject.draw(draw, (3, 3))
    case["rewards"].flat[draw.below(case["rewards"].size)] = math.nan
    return case


@promise(share=0.4, needs="groups", foreign="advised")
def unscored_samples_are_left_out(subject: Subject, draw: Draw) -> None:
    """A NaN reward means unscored: it gets 0, and enters no statistic."""
    case = _with_unscored(subject, draw)
    expect_outputs(subject, case, subject.run(case))


@promise(share=0.4, needs="groups")
def missing_is_not_zero(subject: Subject, draw: Draw) -> None:
    """A NaN reward is left out or shows. It never passes for a number."""
    case = _with_unscored(subject, draw)
    outputs = subject.run(case)
    if not any(np.isnan(output).any() for output in outputs):
        expect_outputs(subject, case, outputs)
