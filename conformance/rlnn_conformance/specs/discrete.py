"""Discrete distributions with choices ruled out, or with several parts.

Small inputs keep to the shapes of `Categorical`'s and the tokens', which JAX has compiled already.
"""

import math
from typing import Any

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw
from rlnn_conformance.oracle import discrete as oracle
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.spec import Spec, Stated, traits
from rlnn_conformance.specs.distributions import FAMILY, METHODS, logits_and_choices, use_choices

# `from_flat` takes a slice for each part, and a compiler's time grows with their number.
_MOST_UNEQUAL_PARTS = 20


def _legal(draw: Draw, logits: Table, actions: Table) -> Table:
    """An action mask that allows `actions`."""
    taken = np.arange(logits.shape[-1]) == actions[..., None]
    return np.asarray(draw.mask(logits.shape) & ~draw.scattered(logits.shape) | taken)


def _masked(draw: Draw) -> Case:
    shape, count = draw.with_vocabulary()
    logits, actions = logits_and_choices(draw, (math.prod(shape), count) if draw.real else shape)
    return {
        "logits": logits,
        "action_mask": _legal(draw, logits, actions),
        "actions": actions,
        "uniform": draw.uniforms(actions.shape),
    }


def _in_parts(draw: Draw) -> Case:
    (rows, parts), count = draw.with_vocabulary()
    layout = draw.choice("table", "unequal", "unequal", "equal")
    if layout == "unequal" and parts > _MOST_UNEQUAL_PARTS:
        rows, parts = rows * (parts // _MOST_UNEQUAL_PARTS), _MOST_UNEQUAL_PARTS
    logits, actions = logits_and_choices(draw, (rows, parts, count))
    sizes = np.resize([count - 1, count, 1] if layout == "unequal" else [count], parts)
    actions %= sizes
    logits[(np.arange(count) == actions[..., None]) & np.isneginf(logits)] = 0.0
    tables: Case = {"logits": logits}
    if draw.below(3) < 2:
        tables["action_mask"] = _legal(draw, logits, actions)
    if layout != "table":
        own = np.arange(count) < sizes[:, None]
        tables = {name: np.ascontiguousarray(x[:, own]) for name, x in tables.items()}
        tables["sizes"] = tuple(sizes.tolist())
    return {**tables, "actions": actions, "uniform": draw.uniforms(actions.shape)}


def _use_parts(cls: Any, logits: Any, sizes: Any = None, **case: Any) -> tuple[Any, ...]:
    def from_flat(logits: Any, **mask: Any) -> Any:
        # Through an instance, since someone's own class comes wrapped in a function.
        return cls(logits).from_flat(logits, sizes, *mask.values())

    return use_choices(cls if sizes is None else from_flat, logits, **case)


def _switches(draw: Draw) -> Case:
    shape = draw.shape()
    logits = draw.logits(shape) if draw.below(2) else draw.reals(shape) * draw.choice(1, 4, 64)
    actions = draw.integers(shape, 2)
    if draw.below(3) == 2:
        logits[draw.scattered(shape) & (actions == 0)] = -math.inf
    return {"logits": logits, "actions": actions, "uniform": draw.uniforms(shape)}


SPECS = (
    Spec(
        "MaskedCategorical",
        FAMILY,
        _masked,
        oracle.masked_categorical,
        outputs=METHODS,
        variables=("logits",),
        traits=traits("action_mask", "empty"),
        shows_nan=("logits",),
        as_function=use_choices,
        stated=(
            Stated(
                "a lone legal choice, one that is ruled out, and a row with none legal",
                {
                    "logits": [[1.0, 2.0, 3.0]] * 3,
                    "action_mask": [[False, True, False], [True, False, True], [False] * 3],
                    "actions": [1, 1, 1],
                    "uniform": [0.5] * 3,
                },
                output=[0.0, -math.inf, math.nan],
            ),
        ),
    ),
    Spec(
        "MultiCategorical",
        FAMILY,
        _in_parts,
        oracle.multi_categorical,
        outputs=METHODS,
        variables=("logits",),
        traits=traits("action_mask", "empty"),
        shows_nan=("logits",),
        as_function=_use_parts,
    ),
    Spec(
        "Bernoulli",
        FAMILY,
        _switches,
        oracle.bernoulli,
        outputs=METHODS,
        variables=("logits",),
        traits=traits("empty"),
        shows_nan=("logits",),
        as_function=use_choices,
        stated=(
            Stated(
                "logits of 0",
                {
                    "logits": [[0.0] * 3] * 3,
                    "actions": [[0, 1, 1]] * 3,
                    "uniform": [[0.25] * 3] * 3,
                },
                output=[-3 * math.log(2)] * 3,
                gradient=[[-0.5, 0.5, 0.5]] * 3,
            ),
        ),
    ),
)
