"""What the suite knows about one function or class."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from rlnn_conformance import tolerances
from rlnn_conformance.inputs.strategies import Case, Draw, UniformDraw, floats_of
from rlnn_conformance.oracle.balls import EXACT, Ball, Rounding, enclosed
from rlnn_conformance.oracle.sums import gradients, total
from rlnn_conformance.oracle.tables import Table

Trait: TypeAlias = Literal[
    "mask",  # It takes `mask`, and a masked position changes nothing.
    "action_mask",  # It takes `action_mask`, and a logit that is ruled out changes nothing.
    "episodes",  # It takes `terminated` and `truncated`, and runs along time.
    "scan",  # It runs along time, and may have a kernel.
    "reduce",  # It takes `reduce` and `denominator`.
    "groups",  # It takes `group_ids`.
    "state",  # It is a controller: its arrays are successive measurements, and its state float32.
    "parts",  # Its arrays only hold the parts of a list, which is what it really takes.
    "empty",  # An empty batch is good input.
]

EVERY_ROW = "every row"
"""As a convention's `denominator`: the number of rows, empty ones included."""


@dataclass(frozen=True)
class Stated:
    """An input whose right answer is written down, as the oracle would allow more than one."""

    why: str
    case: Mapping[str, Any]
    """Lists stand for arrays."""
    output: Any = None
    """The first output. Zeros and integers must be exact."""
    gradient: Any = None
    """Of the first output's sum, for the first array."""
    kink: bool = False
    """Other gradients would be as right, so only a backend is held to this one."""

    def arguments(self) -> Case:
        return {k: np.array(v) if isinstance(v, list) else v for k, v in self.case.items()}


@dataclass(frozen=True)
class Spec:
    name: str
    """The exported name."""
    family: str
    draw: Callable[[Draw], Case]
    oracle: Callable[..., Any]
    outputs: tuple[str, ...] = ("result",)
    variables: tuple[str, ...] = ()
    """The arrays that get a gradient. Every other gets exactly none."""
    traits: frozenset[Trait] = frozenset()
    stated: tuple[Stated, ...] = ()
    shows_nan: tuple[str, ...] | None = None
    """The arrays in which a NaN that counts must reach the outputs. By default, every float one."""
    as_function: Callable[..., Any] | None = None
    """For a class: `as_function(cls, **case)` makes one and calls it."""
    metrics: int = 0
    """How many of the last outputs are metrics, which carry no gradient."""
    log_ratio: str | None = None
    """An array that is exponentiated, less another or as it is."""
    convention: Mapping[str, Any] = field(default_factory=dict)
    """Options that the oracle takes in place of its defaults."""
    layers: tuple[str, ...] = ()
    """The arrays that are a layer's weights, and so may have any number of rows."""
    shared: tuple[str, ...] = ()
    """The arrays of a loss that every micro-batch is given whole."""
    effort: int = 1
    """Multiplies the example budget, for a function with many variants."""

    @cached_property
    def samples(self) -> list[Case]:
        """Enough cases to show every argument."""
        draw = UniformDraw(np.random.default_rng(0))
        return [self.draw(draw) for _ in range(60)]

    @cached_property
    def floats(self) -> frozenset[str]:
        return frozenset(name for case in self.samples for name in floats_of(case))

    @cached_property
    def differentiable(self) -> bool:
        """Whether any gradient could flow, rightly or not."""
        return bool(self.floats) and any(
            x.dtype.kind == "f" for x in self.expected(self.samples[0])
        )

    def expected(self, case: Case) -> list[Table]:
        """The oracle's outputs."""
        return [x.value for x in self._evaluate(_enclosed(case, EXACT), "float64")]

    def bounds(self, case: Case, dtype: str = "float32") -> list[Ball]:
        """The oracle's outputs, each with how far from it a program in `dtype` may land."""
        return self._evaluate(_enclosed(case, tolerances.rounding(dtype)), dtype)

    def traced(
        self, case: Case, names: Sequence[str]
    ) -> tuple[list[Table], Callable[[list[Table]], dict[str, Ball]]]:
        """The outputs, and what turns weights into the gradients of Σ weights · outputs."""
        arguments = _enclosed(case, tolerances.rounding("float32"), names)
        outputs = self._evaluate(arguments, "float32")

        def backward(weights: list[Table]) -> dict[str, Ball]:
            pairs = zip(outputs[: len(outputs) - self.metrics], weights, strict=False)
            with np.errstate(all="ignore"):
                first, *rest = (total(x * w) for x, w in pairs if w.dtype.kind == "f")
                return gradients(sum(rest, first), {name: arguments[name] for name in names})

        return [x.value for x in outputs], backward

    def _evaluate(self, case: Case, dtype: str) -> list[Ball]:
        arguments = {**self.convention, **case}
        if arguments.get("denominator") == EVERY_ROW:
            by_row = "mask" in case and arguments["reduce"].startswith("row")
            arguments["denominator"] = len(case["mask"]) if by_row else None
        with np.errstate(all="ignore"):
            result = self.oracle(**arguments)
        outputs = result if isinstance(result, tuple) else [result]
        return [_as_ball(x, dtype) for x in outputs[: len(self.outputs)]]

    def first_output(self) -> Spec:
        return replace(self, outputs=self.outputs[:1], metrics=0)


def _enclosed(case: Case, rounding: Rounding, varying: Sequence[str] = ()) -> Case:
    return {name: enclosed(x, rounding, varies=name in varying) for name, x in case.items()}


def _as_ball(output: Any, dtype: str) -> Ball:
    """Integers must be exact, and a short scalar formula needs no radius of its own."""
    if isinstance(output, Ball):
        return output
    table = np.asarray(output)
    radius = tolerances.allowance(table, dtype, table.size) if table.dtype.kind == "f" else 0.0
    return Ball(table, radius, tolerances.rounding(dtype))


def traits(*names: Trait) -> frozenset[Trait]:
    return frozenset(names)
