"""Checking the experience that a user hands to a learner, before it can spoil anything."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from rlnn_core.arguments.value_checks import refuse
from rlnn_core.arrays import HostArray
from rlnn_core.control.envs.fields import MASK, PerCopy
from rlnn_core.control.experience.rollout import Rollout, Transitions
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, ShapeError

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
    encode, (first, *_) = collector.encode, collector.encode.fields
    is_tuple = isinstance(first.path[0], int) if first.path else False
    if not is_tuple and isinstance(given, tuple) and any(isinstance(x, dict) for x in given[1:]):
        raise ArgumentTypeError(f"{name} holds the info dict too; pass the observation alone")
    if first.path and not is_tuple and isinstance(given, list):
        given = PerCopy(given)
    columns, leads = [], set()
    for field in encode.fields:
        which = f"{name}[{field.name!r}]" if field.path else name
        values = np.asarray(encode.column(given, field.path))
        if field.shape not in (values.shape, values.shape[1:]):
            raise ShapeError(
                f"{which} has shape {values.shape}, but needs {field.shape} or a batch of that"
            )
        refuse(which, values, ~np.isfinite(values), "finite")
        leads.add(values.shape[: values.ndim - len(field.shape)])
        columns.append(values.reshape(-1, *field.shape))
    if len(leads) > 1:
        raise ShapeError(f"{name} has fields with batches of different sizes: {sorted(leads)}")
    return encode.of_columns(columns), leads == {()}


def with_masks(
    name: str,
    encoded: HostArray,
    observations: object,
    masks: object,
    single: bool,
    collector: Collector,
    over: HostArray | None = None,
) -> HostArray:
    """`encoded` followed by its action masks. Rows that are `over` may have none, or empty ones."""
    encode, decode, rows = collector.encode, collector.decode, len(encoded)
    if not encode.layout.choices:
        if masks is not None:
            raise ArgumentValueError(f"{name} needs a learner that was made with action_mask=True")
        return encoded
    over = np.zeros(rows, bool) if over is None else over
    if masks is None and encode.has_mask:
        masks = encode.column(
            PerCopy(observations) if isinstance(observations, list) else observations, (MASK,)
        )
    if masks is None and not over.all():
        raise ArgumentValueError(f"this learner obeys an action mask, so pass {name}=")
    legal = np.ones((rows, encode.layout.choices), bool)
    if masks is not None:
        if len(given := decode.masks([masks] if single else masks, name)) != rows:
            raise ShapeError(f"{name} has {len(given)} rows, but there are {rows} observations")
        stuck = decode.are_stuck(given)
        if (stuck & ~over).any():
            raise ArgumentValueError(
                f"{name} leaves no legal action in row {np.argmax(stuck & ~over)}"
            )
        legal[~stuck] = given[~stuck]
    return np.concatenate([encoded.reshape(rows, -1), legal], axis=1, dtype=np.float32)


def checked_state(given: object, rows: int, single: bool, collector: Collector) -> HostArray | None:
    if given is None:
        return collector.blank_state(rows)
    if not (size := collector.layout.memory):
        raise ArgumentValueError("state must be None, since this policy is not recurrent")
    state, shape = np.asarray(given, np.float32), (size,) if single else (rows, size)
    if state.shape != shape:
        raise ShapeError(f"state has shape {state.shape}, but these observations need {shape}")
    refuse("state", state, ~np.isfinite(state), "finite")
    return state.reshape(rows, size)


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
    decode, layout = collector.decode, collector.layout
    raw = collector.normalizer is None or (collector.normalizes_later and kind is Rollout)
    holds_bytes = raw and layout.is_plain and collector.encode.fields[0].scales_bytes
    if len(lead) != len(axes) or 0 in lead:
        raise ShapeError(f"rewards must be a non-empty [{', '.join(axes)}], got shape {lead}")
    rest: dict[str, tuple[int, ...]] = dict.fromkeys(
        ("observations", "next_observations"), layout.shape
    )
    rest["actions"] = decode.shape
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
        elif name == "actions" and decode.choices:
            stray = (values < 0) | (values >= decode.choices) | (values % 1 != 0)
            last = decode.size - 1 if decode.discrete else "each part's size - 1"
            refuse(name, values, stray, f"in 0..{last}")
            dtype = np.int32
        elif name == "actions" and bounded:
            refuse(name, values, np.abs(values) > 1, "in [-1, 1], before it is stretched")
        elif name.endswith("observations") and holds_bytes:
            refuse(name, values, (values < 0) | (values > 1), "in [0, 1]: divide bytes by 255")
        fields[name] = values.astype(dtype, copy=False)
    return kind(**fields)
