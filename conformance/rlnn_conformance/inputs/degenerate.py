"""Naming what is unusual about a batch."""

import numpy as np

from rlnn_conformance.inputs.strategies import Case, arrays_of, floats_of
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.spec import Spec

EMPTY_MASK = "an empty mask"
LONE_VALUE, GROUP_OF_ONE = "a lone value", "a group of one"
EQUAL_VALUES = "equal values"
RULED_OUT = "a logit of −inf"


def degeneracy(spec: Spec, case: Case) -> str | None:
    """The most extreme way in which `case` is degenerate, or None for an ordinary batch."""
    arrays = arrays_of(case)
    if not arrays:
        return None
    first = next(iter(arrays.values()))
    counted = np.atleast_1d(arrays["mask"] != 0 if "mask" in arrays else _positions(arrays, first))
    if first.size == 0:
        return "an empty batch"
    if not counted.any():
        return EMPTY_MASK
    if any(np.isnan(x).any() for x in floats_of(case).values()):
        return "a NaN"
    if spec.family == "PolicyLoss" and case.get("clip_eps", 0) >= 1:
        return "a clip_eps of 1 or more"  # Then no ratio is below its lower bound.
    if counted.sum() == 1:
        return LONE_VALUE
    if "groups" in spec.traits and (odd := _odd_group(first, arrays.get("group_ids"))):
        return odd
    if (least := counted.sum(axis=-1).min()) < 2:
        return "an empty row" if least == 0 else "a row of one"
    if first.dtype.kind == "f" and first.shape == counted.shape and np.ptp(first[counted]) == 0:
        return EQUAL_VALUES
    return None


def has_ruled_out_logit(case: Case) -> bool:
    return any("logits" in name and np.isneginf(x).any() for name, x in floats_of(case).items())


def _positions(arrays: dict[str, Table], first: Table) -> Table:
    return np.ones(first.shape[:-1] if "logits" in arrays else first.shape, bool)


def _odd_group(rewards: Table, ids: Table | None) -> str | None:
    if ids is None:
        groups = np.atleast_2d(rewards)
        scores = groups.reshape(groups.shape[0] * groups.shape[1], -1).sum(axis=-1)
        ids = np.repeat(np.arange(groups.shape[0]), groups.shape[1])
    else:
        scores, ids = rewards.reshape(ids.size, -1).sum(axis=-1), ids.ravel()
    _, firsts, group, sizes = np.unique(ids, True, True, True)
    if sizes.min() == 1:
        return GROUP_OF_ONE
    varied = np.bincount(group, scores != scores[firsts][group]) > 0
    return None if varied.all() else EQUAL_VALUES
