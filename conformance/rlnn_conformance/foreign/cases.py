"""A spec's cases, cut down to what someone's own function takes and may assume."""

import math
from dataclasses import replace

import numpy as np

from rlnn_conformance.foreign.dialect import Dialect
from rlnn_conformance.inputs.strategies import Case, Draw, HypothesisDraw, arrays_of
from rlnn_conformance.running import backend
from rlnn_conformance.spec import EVERY_ROW, Spec, Stated
from rlnn_conformance.specs import SPECS
from rlnn_core import RlnnError
from rlnn_core.engine.registry import preferring

_REDRAWS = 100
# Hypothesis repeats its simplest choices, so it gains little from a redraw, and each is slow.
_HYPOTHESIS_REDRAWS = 3


def narrowed(
    spec: Spec,
    lacks: tuple[str, ...],
    insists_on: tuple[str, ...],
    dialect: Dialect,
    *,
    last_value: bool,
) -> Spec:
    """`spec` on the arguments that the function takes, with its convention as the defaults."""
    options = dialect.options
    reference = backend.subject_of(backend.find("numpy"), SPECS[spec.name])
    arrays = {name for case in spec.samples for name in arrays_of(case)}
    settings = {name: value for name, value in options.items() if value != EVERY_ROW}

    def taken(case: Case) -> Case:
        if "advantages_per" in lacks and settings.get("advantages_per") == "row":
            by_token = case["advantages"].shape == case["log_probs"].shape
            case = case | ({"advantages": case["advantages"][..., 0].copy()} if by_token else {})
        # An infinite limit, for "none", is rlnn's own spelling.
        return {name: x for name, x in case.items() if name not in lacks and x is not math.inf}

    def objection(case: Case) -> str | None:
        if missing := [name for name in insists_on if name in arrays and name not in case]:
            return f"it needs {missing[0]}"
        try:  # Without one argument, the others may no longer fit together.
            with preferring(reference.engine), np.errstate(all="ignore"):
                reference.call({**settings, **case})
        except RlnnError as error:
            return str(error)
        return None

    def draw(source: Draw) -> Case:
        for _ in range(_HYPOTHESIS_REDRAWS if isinstance(source, HypothesisDraw) else _REDRAWS):
            case = taken(spec.draw(source))
            if "groups" in spec.traits:  # Unscored samples have checks of their own.
                case["rewards"] = np.nan_to_num(case["rewards"], nan=0.25)
            if (why := objection(case)) is None:
                return chained(case, across_ends=last_value)
        return source.give_up(f"no call of {spec.name} fits fn and its convention: {why}")

    divides = options.get("reduce") not in ("sum", "none")
    traits = spec.traits if divides else spec.traits - {"reduce"}
    theirs = replace(dialect.applied_to(spec), draw=draw, traits=traits)
    if last_value:  # It reads no other next value.
        shown = spec.floats if spec.shows_nan is None else spec.shows_nan
        theirs = replace(theirs, shows_nan=tuple(sorted(set(shown) - {"next_values"})))

    def still_holds(stated: Stated) -> bool:
        case = stated.arguments()
        if (
            stated.kink
            or (stated.gradient and dialect.changes_the_formula)
            or set(case) & set(lacks)
            or objection(case)
        ):
            return False
        return np.array_equal(theirs.expected(case)[0], spec.expected(case)[0])

    return replace(theirs, stated=tuple(filter(still_holds, spec.stated)))


def chained(case: Case, *, across_ends: bool) -> Case:
    """Within an episode the next value is the next step's value, which a function may rely on.

    One that takes only a last value can know no other `across_ends` of episodes either.
    """
    if {"values", "next_values", "terminated"} <= case.keys():
        ended = case["terminated"] | case.get("truncated", False)
        arrays = (case["values"], case["next_values"], ended, case.get("mask", ended | True))
        values, next_values, ended, mask = (
            np.moveaxis(x, case.get("axis", -1), -1) for x in arrays
        )
        counted = np.argwhere(mask)
        same_row = np.all(counted[:-1, :-1] == counted[1:, :-1], axis=-1)
        goes_on = same_row & (across_ends | ~ended[tuple(counted[:-1].T)])
        next_values[tuple(counted[:-1][goes_on].T)] = values[tuple(counted[1:][goes_on].T)]
    return case
