"""Calling classes as if they were functions, so that one set of properties serves both."""

from collections.abc import Callable
from typing import Any

import rlnn_core
from rlnn_conformance.inputs.strategies import Case

METRICS = ("clip_fraction", "approx_kl", "count")
VALUE_METRICS = ("clip_fraction", "count")


def on_trajectory(cls: Any, **case: Any) -> Any:
    if "token_rewards" in case:
        case["rewards"] = case.pop("token_rewards")
    fields = {name: case.pop(name) for name in rlnn_core.Trajectory._fields if name in case}
    return cls(**case)(rlnn_core.Trajectory(**fields))


def with_surrogate(case: Case) -> Case:
    """A case holds its surrogate as plain data, which the oracle reads too."""
    if "surrogate" not in case:
        return case
    name, settings = case["surrogate"]
    return {**case, "surrogate": getattr(rlnn_core, name)(**settings)}


def as_loss(arrays: tuple[str, ...], metrics: tuple[str, ...]) -> Callable[..., Any]:
    """The loss's value, and then its metrics."""

    def loss(cls: Any, **case: Any) -> tuple[Any, ...]:
        given = [case.pop(name, None) for name in (*arrays, "mask")]
        extra = {k: case.pop(k) for k in ("denominator", "weights", "ref_log_probs") if k in case}
        result = cls(**with_surrogate(case))(*given, **extra)
        return (result.value, *(result.metrics[name] for name in metrics if name in result.metrics))

    return loss
