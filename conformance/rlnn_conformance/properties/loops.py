"""An engine's `scan`, and its default, against a recurrence that is worked out step by step."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import expect_close
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation
from rlnn_core import BaseEngine
from rlnn_core.arrays import Array
from rlnn_core.trees import map_leaves, named_leaves


class _Carry(NamedTuple):
    state: Any
    steps: Any
    absent: None = None


def _case(draw: Draw) -> Case:
    """Time is the first axis of `x` and `decay`."""
    return {"first": draw.reals((3,)), "x": draw.reals((3, 3)), "decay": draw.reals((3,)) / 2}


def _scans(engine: BaseEngine) -> dict[str, Callable[..., Any]]:
    default: dict[str, Any] = {"the default of scan": partial(BaseEngine.scan, engine)}
    return {"scan": engine.scan, **default} if engine.overrides("scan") else default


def _recur(subject: Subject, scan: Callable[..., Any], first: Array, x: Array, decay: Array) -> Any:
    """state ← decay_t · state + x_t, with a None in the carry, the inputs and the outputs."""

    def step(carry: _Carry, row: dict[str, Any]) -> tuple[_Carry, Any]:
        own_decay, absent = row["rest"]
        state = own_decay * carry.state + row["x"]
        return _Carry(state, carry.steps + 1), {"absent": absent, "seen": (state, carry.steps)}

    start = _Carry(first, subject.array(np.zeros((), "int32")))
    return scan(step, start, {"x": x, "rest": (decay, None)})


def _states(case: Case) -> Any:
    """The first state, and the one after each step."""
    states = [case["first"]]
    for x, decay in zip(case["x"], case["decay"], strict=True):
        states.append(decay * states[-1] + x)
    return np.array(states)


@promise(share=0.1, shrinks=False)
def scan_equals_a_loop(subject: Subject, draw: Draw) -> None:
    """`scan` gives the last carry and the stacked outputs, as trees that keep their None leaves."""
    case = _case(draw)
    states, steps = _states(case), np.arange(len(case["x"]))
    expected = _Carry(states[-1], steps[-1] + 1), {"absent": None, "seen": (states[1:], steps)}
    for what, scan in _scans(subject.engine).items():
        got = tuple(_recur(subject, scan, **subject.native(case)))
        outlines = [map_leaves(lambda x: x if x is None else "array", x) for x in (got, expected)]
        if outlines[0] != outlines[1] or not isinstance(got[0], _Carry):
            raise Violation(f"{what} gives the wrong tree", case, *outlines)
        leaves = dict(named_leaves(got))
        for name, leaf in named_leaves(expected):
            if leaf is not None:
                (ours,) = subject.read([leaves[name]])
                expect_close(f"leaf {name} from {what}", case, ours, np.asarray(leaf))


@promise(level="gradients", share=0.05, shrinks=False)
def scan_has_the_gradients_of_a_loop(subject: Subject, draw: Draw) -> None:
    """Gradients flow back through `scan` to its first carry, its inputs and what `step` holds."""
    case, weights, engine = _case(draw), draw.weights((3, 3)), subject.engine
    states, later, for_x = _states(case), np.ones(3), np.zeros((3, 3))
    for t in reversed(range(3)):
        for_x[t] = later + weights[t]
        later = case["decay"][t] * for_x[t]
    # As rows of one array, so that one backward pass gives them all.
    joined = np.vstack([case["first"], case["decay"], np.ones(3), case["x"]])
    slopes = [later, (for_x * states[:-1]).sum(axis=1), (for_x * case["x"]).sum(axis=0), for_x]

    def total(scan: Callable[..., Any], rows: Array) -> tuple[Array, tuple[()]]:
        def scaling(step: Callable[..., Any], carry: Any, inputs: Any) -> Any:
            return scan(lambda c, row: step(c, {**row, "x": row["x"] * rows[2, :]}), carry, inputs)

        carry, outputs = _recur(subject, scaling, rows[0, :], rows[3:, :], rows[1, :])
        weighted = outputs["seen"][0] * subject.array(weights)
        return engine.xp.sum(carry.state) + engine.xp.sum(weighted), ()

    for what, scan in _scans(engine).items():
        _, got = engine.value_and_grad(partial(total, scan), subject.array(joined))
        expect_close(f"the gradient through {what}", case, engine.to_numpy(got), np.vstack(slopes))
