"""The thing under test, called with NumPy cases and answering in NumPy."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw, Shape, arrays_of
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.running.violation import Violation
from rlnn_conformance.spec import Spec
from rlnn_core import BaseEngine
from rlnn_core.arrays import Array

_TRIES_FOR_A_MASK = 30


@dataclass(frozen=True)
class Subject:
    spec: Spec
    engine: BaseEngine
    target: Any
    """The function or class itself."""
    generate_code: bool = False
    foreign: bool = False
    """Someone's own function, whose bound on log-ratios is its own choice."""
    lacks: tuple[str, ...] = ()
    """The optional arguments that it does not take."""
    compiled: bool = False
    """Whether each call goes through the engine's compiler."""

    def draw(self, draw: Draw, *shapes: Shape) -> Case:
        draw.shapes = shapes or draw.shapes
        draw.cases.append(case := self.spec.draw(draw))
        return case

    def draw_masked(self, draw: Draw, *shapes: Shape) -> Case:
        """A case that surely has a mask."""
        if draw.real and not shapes:  # Only the spec knows which of a real draw's shapes it takes.
            cases = (self.draw(draw) for _ in range(_TRIES_FOR_A_MASK))
            if case := next((case for case in cases if "mask" in case), None):
                return case
        draw.shapes = shapes or draw.shapes
        shape = draw.shape()
        return {**self.draw(draw, shape), "mask": draw.mask(shape)}

    def variables(self, case: Case) -> list[str]:
        return [name for name in self.spec.variables if name in case]

    def native(self, case: Case, dtype: str = "float32") -> Case:
        return {**case, **{name: self.array(x, dtype) for name, x in arrays_of(case).items()}}

    def array(self, x: Table, dtype: str = "float32") -> Array:
        if x.dtype.kind != "f":
            return self.engine.from_numpy(x)
        array = self.engine.from_numpy(x.astype("float64" if dtype == "float64" else "float32"))
        if dtype in ("float32", "float64"):
            return array
        return self.engine.xp.astype(array, getattr(self.engine.xp, dtype))

    def call(self, arguments: Case) -> list[Array]:
        """The outputs, in the order of `spec.outputs`."""
        if self.compiled:
            names = [name for name, x in arguments.items() if self.engine.owns(x)]
            plain = replace(self, compiled=False)
            whole = self.engine.compile(
                lambda *arrays: plain.call({**arguments, **dict(zip(names, arrays, strict=True))}),
                generate_code=self.generate_code,
            )
            return list(whole(*(arguments[name] for name in names)))
        if self.spec.as_function is None:
            result = self.target(**arguments)
        else:
            result = self.spec.as_function(self.target, **arguments)
        return list(result) if isinstance(result, (tuple, list)) else [result]

    def read(self, outputs: list[Array]) -> list[Table]:
        return [np.array(self.engine.to_numpy(x) if self.engine.owns(x) else x) for x in outputs]

    def run(self, case: Case, dtype: str = "float32") -> list[Table]:
        return self.read(self.attempt(case, lambda: self.call(self.native(case, dtype))))

    def attempt(self, case: Case, action: Callable[[], Any]) -> Any:
        """`action()`, where any error on the good input `case` is a broken promise."""
        try:
            return action()
        except Violation:
            raise
        except Exception as error:
            raise Violation(f"it raised {type(error).__name__}: {error}", case) from error

    def weighted_sum(self, outputs: list[Array], weights: list[Array]) -> Array:
        """Σ weight · output, over the outputs whose weight is a float array."""
        terms = [
            self.engine.xp.sum(output * weight)
            for output, weight in zip(outputs, weights, strict=False)
            if self.engine.kind(weight) == "float"
        ]
        return sum(terms[1:], terms[0])

    def gradient(self, case: Case, name: str, weights: list[Table]) -> Table:
        """The gradient of Σ weights · outputs for the array called `name`."""
        arguments, plain = self.native(case), replace(self, compiled=False)
        names = list(arrays_of(case))

        def differentiate(*arrays: Array) -> list[Array]:
            given = {**arguments, **dict(zip(names, arrays, strict=False))}

            def weighted(x: Array) -> tuple[Array, tuple[()]]:
                outputs = plain.call({**given, name: x})
                return self.weighted_sum(outputs, list(arrays[len(names) :])), ()

            return [self.engine.value_and_grad(weighted, given[name])[1]]

        run: Callable[..., list[Array]] = differentiate
        if self.compiled:
            run = self.engine.compile(run, generate_code=self.generate_code)
        arrays = [*(arguments[each] for each in names), *map(self.array, weights)]
        (gradient,) = self.attempt(case, lambda: run(*arrays))
        return np.array(self.engine.to_numpy(gradient))
