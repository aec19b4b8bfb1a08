"""A spec's cases, cut down to what someone's own function takes and may assume."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from rlnn_conformance import backend
from rlnn_conformance.spec import EVERY_ROW, Spec, Stated
from rlnn_conformance.specs import SPECS
from rlnn_conformance.strategies import Case, Draw, arrays_of
from rlnn_core import RlnnError
from rlnn_core.registry import preferring

_REDRAWS = 100


def narrowed(
    spec: Spec,
    lacks: tuple[str, ...],
    insists_on: tuple[str, ...],
    options: dict[str, Any],
    *,
    ordinary: bool,
) -> Spec:
    """`spec` on the arguments that the function takes, with its convention as the defaults."""
    reference = backend.subject_of(backend.find("numpy"), SPECS[spec.name])
    arrays = {name for case in spec.samples for name in arrays_of(case)}
    settings = {name: value for name, value in options.items() if value != EVERY_ROW}

    def taken(case: Case) -> Case:
        # An infinite limit, for "none", is rlnn's own spelling.
        return {name: x for name, x in case.items() if name not in lacks and x is not math.inf}

    def objection(case: Case) -> str | None:
        if missing := [name for name in insists_on if name in arrays and name not in case]:
            return f"it needs {missing[0]}"
        if ordinary and not _is_ordinary(case):
            return "it needs ordinary inputs"
        try:  # Without one argument, the others may no longer fit together.
            with preferring(reference.engine), np.errstate(all="ignore"):
                reference.call({**settings, **case})
        except RlnnError as error:
            return str(error)
        return None

    def draw(source: Draw) -> Case:
        for _ in range(_REDRAWS):
            case = taken(spec.draw(source))
            if "groups" in spec.traits:  # Unscored samples have checks of their own.
                case["rewards"] = np.nan_to_num(case["rewards"], nan=0.25)
            if (why := objection(case)) is None:
                return _chained(case)
        return source.give_up(f"no call of {spec.name} fits fn and its convention: {why}")

    divides = options.get("reduce") not in ("sum", "none")
    traits = spec.traits if divides else spec.traits - {"reduce"}
    theirs = replace(spec, draw=draw, convention=options, traits=traits)

    def still_holds(stated: Stated) -> bool:
        case = stated.arguments()
        if (
            stated.kink
            or (stated.gradient and options)
            or set(case) & set(lacks)
            or objection(case)
        ):
            return False
        return np.array_equal(theirs.expected(case)[0], spec.expected(case)[0])

    return replace(theirs, stated=tuple(filter(still_holds, spec.stated)))


def _is_ordinary(case: Case) -> bool:
    first = next(iter(arrays_of(case).values()))
    counted = case.get("mask", np.ones(first.shape, bool))
    sizes = np.unique(case["group_ids"], return_counts=True)[1] if "group_ids" in case else 2
    return bool(np.all(np.atleast_1d(counted).sum(axis=-1) > 1) and np.all(sizes > 1))


def _chained(case: Case) -> Case:
    """Within an episode the next value is the next step's value, which a function may rely on."""
    if {"values", "next_values", "terminated"} <= case.keys():
        ended = case["terminated"] | case.get("truncated", False)
        arrays = (case["values"], case["next_values"], ended, case.get("mask", ended | True))
        values, next_values, ended, mask = (
            np.moveaxis(x, case.get("axis", -1), -1) for x in arrays
        )
        counted = np.argwhere(mask)
        same_row = np.all(counted[:-1, :-1] == counted[1:, :-1], axis=-1)
        goes_on = same_row & ~ended[tuple(counted[:-1].T)]
        next_values[tuple(counted[:-1][goes_on].T)] = values[tuple(counted[1:][goes_on].T)]
    return case
