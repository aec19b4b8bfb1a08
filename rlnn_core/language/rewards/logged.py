"""What reward functions log, through TRL's `log_metric` and `log_extra`."""

import math
from collections.abc import Iterable, Mapping
from statistics import fmean
from typing import Any, SupportsFloat

_ADDED_LATER = ("score", "em", "em_subset", "seconds")
"""A run adds these to a record."""


class Logged:
    def __init__(self) -> None:
        self._metrics: dict[str, list[float]] = {}
        self._extras: dict[str, list[object]] = {}
        self.parts: list[dict[str, float]] = []
        """Each reward's own score, for each sample."""

    def log_metric(self, name: str, value: SupportsFloat) -> None:
        self._metrics.setdefault(str(name), []).append(float(value))

    def log_extra(self, column: str, values: Iterable[object]) -> None:
        if isinstance(values, str) or not isinstance(values, Iterable):
            raise TypeError(f"log_extra needs a value for each sample, got {values!r:.60}")
        listed = values.tolist() if hasattr(values, "tolist") else values
        self._extras.setdefault(str(column), []).extend(listed)


def with_logged(record: Mapping[str, Any], logs: Iterable[Logged]) -> dict[str, Any]:
    """Each metric's mean and each column. A name that the record has gets the prefix `logged/`."""
    whole, merged = Logged(), dict(record)
    for each in logs:
        for name, values in each._metrics.items():
            whole._metrics.setdefault(name, []).extend(filter(math.isfinite, values))
        for column, extras in each._extras.items():
            whole.log_extra(column, extras)
    for name, values in whole._metrics.items():
        taken = name in record or name in _ADDED_LATER
        merged[f"logged/{name}" if taken else name] = fmean(values) if values else None
    return merged | {f"extra/{column}": x for column, x in whole._extras.items()}
