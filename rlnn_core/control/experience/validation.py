"""Checking the experience that a user hands to a learner, before it can spoil anything."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rlnn_core.arguments.value_checks import refuse
from rlnn_core.arrays import HostArray
from rlnn_core.control.experience.rollout import Rollout, Transitions
from rlnn_core.errors import ArgumentTypeError, ShapeError

if TYPE_CHECKING:
    from rlnn_core.control.experience.collector import Collector

E = TypeVar("E", Rollout, Transitions)
_FLAGS = ("terminated", "truncated", "mask")


def checked_rollout(rollout: Rollout, collector: Collector, *, bounded: bool = False) -> Rollout:
    return _checked(rollout, Rollout, ("environments", "time"), collector, bounded)


def checked_transitions(batch: Transitions, collector: Collector) -> Transitions:
    return _checked(batch, Transitions, ("batch",), collector, True)


def checked_observations(name: str, given: object, collector: Collector) -> tuple[HostArray, bool]:
    """An environment's own observations as an encoded batch, and whether there was just one."""
    if isinstance(given, tuple) and any(isinstance(x, dict) for x in given):
        raise ArgumentTypeError(f"{name} holds the info dict too; pass the observation alone")
    encode, values = collector.encode, np.asarray(given)
    single = values.shape == encode.shape
    if not single and values.shape[1:] != encode.shape:
        raise ShapeError(
            f"{name} has shape {values.shape}, but needs {encode.shape} or a batch of that"
        )
    refuse(name, values, ~np.isfinite(values), "finite")
    return encode(values[None] if single else values), single


def one_each(name: str, given: object, shape: tuple[int, ...]) -> HostArray:
    values = np.asarray(given)
    if values.shape != shape:
        raise ShapeError(f"{name} has shape {values.shape}, but the last explore() needs {shape}")
    refuse(name, values, ~np.isfinite(values), "finite")
    return values.reshape(-1)


def _checked(
    given: E, kind: type[E], axes: tuple[str, ...], collector: Collector, bounded: bool
) -> E:
    if not isinstance(given, kind):
        raise ArgumentTypeError(f"expected a {kind.__name__}, got {type(given).__name__}")
    lead: tuple[int, ...] = np.shape(given.rewards)
    decode, normalized = collector.decode, collector.normalizer is not None
    if len(lead) != len(axes) or 0 in lead:
        raise ShapeError(f"rewards must be a non-empty [{', '.join(axes)}], got shape {lead}")
    rest: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("observations", "next_observations"), collector.encode.encoded_shape
    )
    rest["actions"] = () if decode.discrete else (decode.size,)
    fields: dict[str, Any] = {}
    name: str
    for name, field in given._asdict().items():
        if field is None and name in kind._field_defaults:
            continue
        values = np.asarray(field)
        shape = (*lead, *rest.get(name, ()))
        if values.shape != shape:
            raise ShapeError(f"{name} has shape {values.shape}, but needs {shape}")
        refuse(name, values, ~np.isfinite(values), "finite")
        dtype: type = np.float32
        if name in _FLAGS:
            refuse(name, values, ~np.isin(values, (0, 1)), "0 or 1")
            dtype = bool
        elif name == "actions" and decode.discrete:
            refuse(name, values, ~np.isin(values, range(decode.size)), f"in 0..{decode.size - 1}")
            dtype = np.int32
        elif name == "actions" and bounded:
            refuse(name, values, np.abs(values) > 1, "in [-1, 1], before it is stretched")
        elif name.endswith("observations") and collector.encode.scales_bytes and not normalized:
            refuse(name, values, (values < 0) | (values > 1), "in [0, 1]: divide bytes by 255")
        fields[name] = values.astype(dtype, copy=False)
    return kind(**fields)
