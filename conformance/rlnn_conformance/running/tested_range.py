"""The range of the inputs that were tried, so that a report can say what a pass covers."""

import math
import textwrap
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from rlnn_conformance.inputs.strategies import Case, arrays_of


@dataclass(frozen=True)
class Range:
    examples: int = 0
    largest_shape: tuple[int, ...] = ()
    """Of the array with the most elements."""
    longest_axis: int = 0
    magnitudes: tuple[float, float] | None = None
    """The smallest and the largest in any float array, apart from 0 and inf."""
    arguments: tuple[tuple[str, float, float], ...] = ()
    """The name of each numeric array or setting, with its lowest and highest finite value."""

    def describe(self, *, by_argument: bool) -> str:
        if not self.examples:
            return ""
        facts = [f"Tested on {self.examples:,} examples"]
        if self.longest_axis:
            shape = " × ".join(f"{size:,}" for size in self.largest_shape)
            facts.append(f"arrays of up to {shape}, and axes of up to {self.longest_axis:,}")
        if self.magnitudes:
            facts.append("magnitudes from {:.2g} to {:.2g}".format(*self.magnitudes))
        # A no-break space keeps each argument on one line.
        spans = [f"{k}\xa0{low:.3g}\xa0to\xa0{high:.3g}" for k, low, high in self.arguments]
        text = "; ".join(facts) + "." + (f" {', '.join(spans)}." if by_argument and spans else "")
        return textwrap.fill(text, 100, break_on_hyphens=False).replace("\xa0", " ")


def range_of(cases: Iterable[Case]) -> Range:
    """Of one example, which may use several cases."""
    return merged([Range(examples=1), *(part for case in cases for part in _parts(case))])


def merged(ranges: Iterable[Range]) -> Range:
    ranges = list(ranges)
    spans: dict[str, tuple[float, float]] = {}
    for name, low, high in (argument for each in ranges for argument in each.arguments):
        lowest, highest = spans.get(name, (low, high))
        spans[name] = (min(low, lowest), max(high, highest))
    sizes = [size for each in ranges for size in each.magnitudes or ()]
    return Range(
        sum(each.examples for each in ranges),
        max((each.largest_shape for each in ranges), key=_elements, default=()),
        max((each.longest_axis for each in ranges), default=0),
        (min(sizes), max(sizes)) if sizes else None,
        tuple((name, *span) for name, span in spans.items()),
    )


def _elements(shape: tuple[int, ...]) -> int:
    return math.prod(shape) if shape else 0


def _parts(case: Case) -> Iterable[Range]:
    for name, value in case.items():
        if type(value) in (int, float) and math.isfinite(value) and name != "axis":
            yield Range(arguments=((name, float(value), float(value)),))
    for name, x in arrays_of(case).items():
        yield Range(largest_shape=x.shape, longest_axis=max(x.shape, default=0))
        if x.dtype == bool or x.size == 0:
            continue
        if not (math.isfinite(low := x.min()) & math.isfinite(high := x.max())):
            if not (x := x[np.isfinite(x)]).size:
                continue
            low, high = x.min(), x.max()
        yield Range(arguments=((name, float(low), float(high)),))
        if x.dtype.kind == "f" and (largest := max(-low, high)) > 0:
            smallest = np.abs(x).min(initial=largest, where=x != 0)
            yield Range(magnitudes=(float(smallest), float(largest)))
