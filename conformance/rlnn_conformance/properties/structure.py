"""Rearranging the input rearranges the output: padding, episodes and micro-batches."""

import math

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw, arrays_of, floats_of, per_token
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_close, expect_outputs
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation


def _time_last(case: Case) -> Case:
    return {name: value for name, value in case.items() if name != "axis"}


def _micro_batches(subject: Subject, draw: Draw) -> tuple[Case, list[Case]]:
    """A batch, and its rows one by one, each with the whole batch's denominator."""
    case = subject.draw_masked(draw, (3, 3))
    case.pop("denominator", None)
    if case.get("reduce") in ("none", "sum"):
        del case["reduce"]
    by_token = {**subject.spec.convention, **case}.get("reduce", "token_mean") == "token_mean"
    count = int(case["mask"].sum() if by_token else case["mask"].any(axis=-1).sum())
    rows = {k: x for k, x in arrays_of(case).items() if k not in subject.spec.shared}
    return case, [
        {**case, **{k: x[row : row + 1] for k, x in rows.items()}, "denominator": count}
        for row in range(len(case["mask"]))
    ]


@promise(share=0.4, needs="mask", any_formula=True)
def extra_padding_changes_nothing(subject: Subject, draw: Draw) -> None:
    """Masked positions put before, between or after the counted ones change no output."""
    case = _time_last(subject.draw_masked(draw, (3, 3)))
    axis = case["mask"].ndim - 1
    gaps = sorted(draw.below(case["mask"].shape[axis] + 1) for _ in range(2))
    padded = {**case, **{k: np.insert(x, gaps, 0, axis) for k, x in per_token(case).items()}}
    plain, got = subject.run(case), subject.run(padded)
    added = [gap + i for i, gap in enumerate(gaps)]
    got = [
        np.delete(output, added, axis) if output.shape != before.shape else output
        for output, before in zip(got, plain, strict=True)
    ]
    expect_outputs(subject, case, got, plain, how=" after padding", shown=padded)


@promise(share=0.4, needs="episodes", any_formula=True)
def joined_episodes_equal_separate(subject: Subject, draw: Draw) -> None:
    """Episodes joined along time give what they give apart, whichever flag ends them."""
    case = _time_last(subject.draw(draw, (3, 3)))
    case.pop("mask", None)
    for row in range(3):
        case[draw.choice(*(k for k in ("terminated", "truncated") if k in case))][row, -1] = True
    joined = {**case, **{name: x.reshape(1, -1) for name, x in arrays_of(case).items()}}
    apart = [output.reshape(1, -1) for output in subject.run(case)]
    expect_outputs(subject, joined, subject.run(joined), apart, how=" when episodes are joined")


@promise(share=0.2, needs="episodes", any_formula=True, foreign="advised")
def nan_stays_in_its_episode(subject: Subject, draw: Draw) -> None:
    """Not even a NaN crosses from an episode into the one before it."""
    case = _time_last(subject.draw(draw, (3, 3)))
    case.pop("mask", None)
    case[draw.choice(*(k for k in ("terminated", "truncated") if k in case))][:, 1] = True
    for array in floats_of(case).values():
        array[:, 2] = math.nan
    for name, output in zip(subject.spec.outputs, subject.run(case), strict=True):
        if np.isnan(output[:, :2]).any():
            raise Violation(f"a NaN leaked into the episode before, in {name}", case, output)


@promise(share=0.4, needs="groups")
def shuffling_rows_shuffles_outputs(subject: Subject, draw: Draw) -> None:
    """Samples are grouped by their id, and never by their position."""
    case = subject.draw(draw, (3, 3))
    order = np.argsort(draw.integers((len(case["rewards"]),), 256), stable=True)[::-1]
    shuffled = {**case, **{name: x[order] for name, x in arrays_of(case).items()}}
    moved = [output[order] if output.ndim else output for output in subject.run(case)]
    expect_outputs(subject, shuffled, subject.run(shuffled), moved, how=" after a shuffle")


@promise(share=0.4, needs="reduce")
def any_split_equals_the_whole(subject: Subject, draw: Draw) -> None:
    """Given the whole batch's `denominator`, the losses of micro-batches add up to its loss."""
    case, parts = _micro_batches(subject, draw)
    losses = np.array([subject.run(part)[0] for part in parts], float)
    slack = np.abs(losses).sum() * np.finfo("f").eps
    expect_close("the sum over micro-batches", case, losses.sum(), subject.run(case)[0], slack)


@promise(level="gradients", share=0.2, needs="reduce")
def any_split_gives_the_whole_gradient(subject: Subject, draw: Draw) -> None:
    """Given the whole batch's `denominator`, micro-batches give its gradient."""
    case, parts = _micro_batches(subject, draw)
    name, one = subject.spec.variables[0], [np.ones(())]
    got = np.concatenate([subject.gradient(part, name, one) for part in parts])
    expect_close("the micro-batches' gradient", case, got, subject.gradient(case, name, one))
