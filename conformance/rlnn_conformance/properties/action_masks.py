"""The logits of choices that an action mask rules out are never read."""

import math

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.running.check import promise
from rlnn_conformance.running.compare import draw_weights, expect_gradient, expect_outputs
from rlnn_conformance.running.subject import Subject
from rlnn_conformance.running.violation import Violation

_RUBBISH = np.array([math.nan, math.inf, -math.inf, 1e30])
_TRIES_FOR_A_MASK = 30
_HOW = " with rubbish under the action mask"


def _clean_and_dirty(subject: Subject, draw: Draw) -> tuple[Case, Case]:
    for _ in range(_TRIES_FOR_A_MASK):
        if "action_mask" in (case := subject.draw(draw)):
            rubbish = _RUBBISH[draw.integers(case["logits"].shape, len(_RUBBISH))]
            return case, {**case, "logits": np.where(case["action_mask"], case["logits"], rubbish)}
    return draw.give_up(f"no call of {subject.spec.name} has an action_mask")


@promise(share=0.5, real=0.2, needs="action_mask", foreign="advised")
def ruled_out_logits_change_nothing(subject: Subject, draw: Draw) -> None:
    """No logit that the action mask rules out changes an output: not even NaN or inf."""
    case, dirty = _clean_and_dirty(subject, draw)
    expect_outputs(subject, case, subject.run(dirty), how=_HOW, shown=dirty)


@promise(level="gradients", share=0.4, needs="action_mask", foreign="advised")
def ruled_out_logits_change_no_gradient(subject: Subject, draw: Draw) -> None:
    """A logit that the action mask rules out gets a gradient of exactly 0, and changes no other."""
    case, dirty = _clean_and_dirty(subject, draw)
    weights = draw_weights(subject, case, draw)
    got = subject.gradient(dirty, "logits", weights)
    expect_gradient(subject, case, "logits", weights, got, how=_HOW, shown=dirty)
    if np.any(got[~case["action_mask"]] != 0):
        raise Violation("a logit that is ruled out gets a gradient", dirty, got)
