"""Drawing small inputs on a grid, which meet ties and can be shrunk. `RealDraw` has the rest."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias, TypeVar

import hypothesis
import numpy as np
from hypothesis import strategies as st

from rlnn_conformance.oracle.tables import Table
from rlnn_core import ArgumentTypeError

T = TypeVar("T")

Shape: TypeAlias = tuple[int, ...]
Case: TypeAlias = dict[str, Any]
"""A call's arguments by name. Arrays are NumPy's: float64, int64 or bool."""

# Smallest first, for shrinking. One has batch equal to time, where a broadcast would go unseen.
SHAPES: tuple[Shape, ...] = ((1, 1), (1, 3), (3, 3), (3, 5))
CHOICES = 3


class Draw(ABC):
    """Inputs made from two primitives. The first choice, and zero bytes, are the simplest."""

    real = False
    """Whether the inputs are those of training, and not the small grid's."""

    def __init__(self, only_shape: Shape | None = None) -> None:
        self._only_shape = only_shape
        self.cases: list[Case] = []
        """Every case that a subject was tried on, so that a report can state their range."""
        self.shapes: Sequence[Shape] = SHAPES
        self.history: list[int | str] = []
        """Every draw so far, for `ReplayedDraw`."""

    @abstractmethod
    def _below(self, count: int) -> int: ...

    @abstractmethod
    def _bytes(self, count: int) -> bytes: ...

    def give_up(self, why: str) -> NoReturn:
        raise ArgumentTypeError(why)

    def below(self, count: int) -> int:
        self.history.append(drawn := self._below(count))
        return drawn

    def choice(self, *choices: T) -> T:
        return choices[self.below(len(choices))]

    def shape(self, most: int | None = None) -> Shape:
        """Rows and time. `most` limits their product, where each position is costly."""
        if len(self.shapes) == 1:
            return self.shapes[0]
        shape = self._only_shape or self.shapes[self._below(len(self.shapes))]
        self.history.append(SHAPES.index(shape))  # So that a replay need not know the pool.
        return shape

    def with_vocabulary(self) -> tuple[Shape, int]:
        """A shape of tokens, and the number of logits for each."""
        return self.shape(), CHOICES

    def with_width(self, usual: int, *, paired: bool = False) -> tuple[Shape, int]:
        """A shape, and a number of atoms, quantiles or actions for each position.

        If they are `paired`, the work grows with the square of that number.
        """
        return self.shape(), usual

    def integers(self, shape: Shape, count: int) -> Table:
        """In [0, count), for a count of up to 256."""
        drawn = self._bytes(math.prod(shape))
        self.history.append(drawn.hex())
        octets = np.frombuffer(drawn, np.uint8)
        return (octets.astype(np.int64) % count).reshape(shape)

    def reals(self, shape: Shape) -> Table:
        """Multiples of 1/64 in [−2, 2), which every float dtype holds exactly."""
        octets = self.integers(shape, 256)
        return np.asarray(((octets * 64 + octets // 4 + 128) % 256 - 128) / 64)

    def moderate(self, shape: Shape) -> Table:
        """Within ±2, for what has no scale of its own to vary."""
        return self.reals(shape)

    def noise(self, shape: Shape) -> Table:
        return self.reals(shape)

    def weights(self, shape: Shape) -> Table:
        return np.asarray(1 + self.reals(shape) / 2)

    def uniforms(self, shape: Shape) -> Table:
        return np.asarray((self.integers(shape, 64) + 0.5) / 64)

    def logits(self, shape: Shape) -> Table:
        return self.reals(shape)

    def chosen(self, logits: Table) -> Table:
        """An id for each row of logits."""
        return self.integers(logits.shape[:-1], logits.shape[-1])

    def log_ratios(self, shape: Shape) -> Table:
        return self.reals(shape)

    def log_probs(self, shape: Shape) -> Table:
        return np.asarray(-1.0 - np.abs(self.reals(shape)))

    def probabilities(self, shape: Shape) -> Table:
        masses = 1.0 + self.integers(shape, 4)
        return np.asarray(masses / masses.sum(axis=-1, keepdims=True))

    def near(self, x: Table) -> Table:
        """Log-probs that are equal to `x`, or close enough to straddle a clip, or far from it."""
        return np.asarray(x + self.reals(x.shape) * self.choice(0.0, 0.25, 0.25, 0.5, 1.0))

    def earlier(self, values: Table) -> Table:
        """What a critic gave for `values` some steps ago."""
        return self.near(values)

    def scattered(self, shape: Shape) -> Table:
        return self.flags(shape)

    def flags(self, shape: Shape) -> Table:
        return np.asarray(self.integers(shape, 4) == 1)

    def mask(self, shape: Shape) -> Table:
        """With gaps anywhere, and at times an empty row."""
        mask = np.asarray(self.integers(shape, 3) != 1)
        if mask.ndim > 1 and len(mask) > 1 and self.below(4) == 3:
            mask[self.below(len(mask))] = False
        return mask

    def maybe(self, **arguments: Any) -> Case:
        """Each argument, or at times nothing, so that its default is tested too."""
        return {name: value for name, value in arguments.items() if self.below(4) > 0}

    def setting(self, name: str, *usual: T) -> T:
        """One of the `usual` values. A real draw takes any that is legal for `name`."""
        return usual[0] if len(usual) == 1 else self.choice(*usual)

    def options(self, **choices: Sequence[Any]) -> Case:
        """One of each option's values, or its default."""
        picks = {name: self.below(len(values) + 1) for name, values in choices.items()}
        return {name: choices[name][pick - 1] for name, pick in picks.items() if pick > 0}


class HypothesisDraw(Draw):
    """Hypothesis seeks out ties and repeats, and shrinks a failure to its smallest input."""

    def __init__(self, data: st.DataObject, only_shape: Shape | None) -> None:
        super().__init__(only_shape)
        self._data = data

    def give_up(self, why: str) -> NoReturn:
        hypothesis.reject()

    def _below(self, count: int) -> int:
        return self._data.draw(st.integers(0, count - 1))

    def _bytes(self, count: int) -> bytes:
        return self._data.draw(st.binary(min_size=count, max_size=count))


class UniformDraw(Draw):
    """Hypothesis spends its first examples on the simplest inputs; these are all ordinary ones."""

    def __init__(self, rng: np.random.Generator, only_shape: Shape | None = None) -> None:
        super().__init__(only_shape)
        self.shapes = SHAPES[2:]
        self._rng = rng

    def _below(self, count: int) -> int:
        return int(self._rng.integers(count))

    def _bytes(self, count: int) -> bytes:
        return self._rng.bytes(count) if count else b""


class ReplayedDraw(Draw):
    def __init__(self, history: Sequence[int | str]) -> None:
        super().__init__()
        self._left = iter(history)

    def _below(self, count: int) -> int:
        return int(next(self._left))

    def _bytes(self, count: int) -> bytes:
        return bytes.fromhex(str(next(self._left)))


def without(strategy: Callable[[Draw], Case], *names: str) -> Callable[[Draw], Case]:
    return lambda draw: {k: value for k, value in strategy(draw).items() if k not in names}


def per_token(case: Case) -> dict[str, Table]:
    """The arrays that the case's mask lies over."""
    shape = case["mask"].shape
    return {name: x for name, x in arrays_of(case).items() if x.shape[: len(shape)] == shape}


def arrays_of(case: Case) -> dict[str, Table]:
    return {name: value for name, value in case.items() if isinstance(value, np.ndarray)}


def floats_of(case: Case) -> dict[str, Table]:
    return {name: array for name, array in arrays_of(case).items() if array.dtype.kind == "f"}
