"""Which real inputs a check gets for its budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from rlnn_conformance.inputs.real_draw import RealDraw
from rlnn_conformance.inputs.scenes import LARGE, SMALL, VALUES
from rlnn_conformance.inputs.strategies import Draw, ReplayedDraw, Shape
from rlnn_conformance.running.check import Check
from rlnn_conformance.running.subject import Subject
from rlnn_core import BaseEngine

_SMALL_PER_EXAMPLE, _LARGE_PER_EXAMPLE = 1.0, 0.25
# A backend has many functions to share its time, and JAX compiles anew for each shape.
_MORE_FOR_ONE_FUNCTION = 3.0, 1.4
_EXAMPLES_PER_SHAPE = 8


def real_draws(check: Check, examples: int, seed: int) -> Iterator[Draw]:
    """The small ones first, so that a fault is shown on the smallest input that reveals it."""
    budget, subject = examples * check.prop.real, check.subject
    if not budget:
        return
    more_small, more_large = _MORE_FOR_ONE_FUNCTION if subject.foreign else (1.0, 1.0)
    small = math.ceil(budget * _SMALL_PER_EXAMPLE * more_small * subject.spec.effort)
    large = round(budget * _LARGE_PER_EXAMPLE * more_large)
    shapes = min(len(SMALL), math.ceil(examples / _EXAMPLES_PER_SHAPE))
    shapes = 1 if only_shape(subject, examples) else shapes
    sizes = sorted(number % shapes for number in range(small))
    sizes += [len(SMALL) + number % len(LARGE) for number in reversed(range(large))]
    rng, wide_ids = np.random.default_rng(seed), int(_keeps_int64(subject.engine))
    kinds = [str(kind) for kind in rng.permutation(list(VALUES))]
    for number, size in enumerate(sizes):
        yield RealDraw(int(rng.integers(2**32)), size, kinds[number % len(kinds)], wide_ids)


def only_shape(subject: Subject, examples: int) -> Shape | None:
    """The one small shape to keep to, where each costs compiling and the budget is modest."""
    modest = examples <= 2 * _EXAMPLES_PER_SHAPE
    return SMALL[0].steps if modest and _pays_for_shapes(subject) else None


def subject_for(subject: Subject, draw: Draw) -> Subject:
    """A large input is met once, so one compilation of the whole call is the cheaper."""
    large = isinstance(draw, RealDraw) and draw.size in LARGE
    return replace(subject, compiled=True) if large and _pays_for_shapes(subject) else subject


def _pays_for_shapes(subject: Subject) -> bool:
    """Someone's own function may not compile, and has the whole budget to itself."""
    return subject.engine.compiles_each_operation and not subject.foreign


def _keeps_int64(engine: BaseEngine) -> bool:
    try:
        return bool(engine.to_numpy(engine.from_numpy(np.ones(1, "int64"))).itemsize == 8)
    except Exception:  # Broken conversions have a check of their own.
        return False


def replayed(history: Sequence[Any]) -> Draw:
    return RealDraw(*history[1:]) if list(history[:1]) == ["real"] else ReplayedDraw(history)
