"""Drawing inputs as training gives them. A seed makes each, so a replay needs nothing else."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from rlnn_conformance.inputs.scenes import (
    EXTREME_VALUES,
    LARGE,
    SETTINGS,
    SMALL,
    VALUES,
    decades,
    rare,
)
from rlnn_conformance.inputs.strategies import Case, Draw, Shape, T
from rlnn_conformance.oracle.tables import Table

SIZES = (*SMALL, *LARGE)
WIDEST_LOG_RATIO = 18.0
"""Past any that training survives, and inside the ±20 that libraries hold them to."""

_KINDS = {**VALUES, **EXTREME_VALUES}


def single(x: Any) -> Table:
    """With a float32's full mantissa and no more, so that the oracle sees what the subject does."""
    return np.asarray(np.asarray(x, "float32"), float)


class RealDraw(Draw):
    """Choices and settings come from one stream and the arrays' contents from another.

    So a draw of the same `seed` and another `variant` makes the same call with other values, and
    one with a `drift` makes it with each setting moved by that share, as a schedule would.
    """

    real = True

    def __init__(
        self, seed: int, size: int, kind: str, wide_ids: int = 0, variant: int = 0, drift: float = 0
    ) -> None:
        super().__init__()
        self.history = ["real", seed, size, kind, wide_ids]
        self.size, self.kind, self.wide_ids = SIZES[size], kind, bool(wide_ids)
        self.shapes = self._own_shapes = (self.size.steps,)
        self._identity, self._drift = (seed, size, kind, wide_ids), drift
        self._plan, self.rng = (
            np.random.default_rng(seed),
            np.random.default_rng([seed, variant, 1]),
        )
        self._level = self._plan.random()
        self.unbroken = self._plan.random() < (0.85 if self.size.steps[-1] > 1000 else 0.25)
        """Whether episodes run on, and credit reaches far back, as only long rows can show."""

    def with_other_values(self, drift: float = 0) -> "RealDraw":
        other = RealDraw(*self._identity, variant=1, drift=drift)
        other.cases = self.cases
        return other

    @property
    def pinned(self) -> bool:
        """Whether a check has asked for a shape of its own."""
        return self.shapes is not self._own_shapes

    def below(self, count: int) -> int:
        return self._below(count)

    def _below(self, count: int) -> int:
        return int(self._plan.integers(count))

    def _bytes(self, count: int) -> bytes:
        return self.rng.bytes(count)

    def shape(self, most: int | None = None) -> Shape:
        rows, steps = self.shapes[0]
        if most is None or self.pinned or rows * steps <= most:
            return rows, steps
        # The longer side keeps most of its length.
        if rows > steps:
            return min(rows, most // 2), max(2, min(steps, most // rows))
        return max(1, min(rows, most // steps)), min(steps, most)

    def with_vocabulary(self) -> tuple[Shape, int]:
        if self.pinned:
            return self.shape(), min(self.size.vocabulary, 300)
        return self.size.tokens, self.size.vocabulary

    def with_width(self, usual: int, *, paired: bool = False) -> tuple[Shape, int]:
        if self.size.steps[0] < 1000:
            return self.shape(most=120), min(self.size.vocabulary, 51)
        return self.shape(most=2100), min(self.size.vocabulary, 8 if paired else 51)

    def integers(self, shape: Shape, count: int) -> Table:
        return np.asarray(self.rng.integers(count, size=shape))

    def reals(self, shape: Shape) -> Table:
        if self._plan.random() < 0.75:
            return single(_KINDS[self.kind](self.rng, shape, self._level))
        return single(self.choice(*VALUES.values())(self.rng, shape, self._plan.random()))

    def moderate(self, shape: Shape) -> Table:
        return single(self.rng.uniform(-2, 2, shape))

    def noise(self, shape: Shape) -> Table:
        return single(self.rng.standard_normal(shape) * np.where(rare(self.rng, shape), 2.5, 1))

    def weights(self, shape: Shape) -> Table:
        spread = self.choice(0.1, 1.0, 3.0)
        kept = self.rng.random(shape) > self.choice(0.0, 0.0, 0.5)
        return single(np.exp(spread * self.rng.standard_normal(shape)) * kept)

    def uniforms(self, shape: Shape) -> Table:
        drawn = self.rng.random(shape, "float32")
        return single(np.where(self.rng.random(shape) < 0.2, 1 - (1 - drawn) / 64 - 2**-24, drawn))

    def log_probs(self, shape: Shape) -> Table:
        rng, usual = self.rng, self.rng.exponential(1.5, shape)
        kind = self.choice("usual", "confident", "unlikely", "outliers", "summed", "densities")
        if kind == "confident":
            slight = 10 ** rng.uniform(-8, -1, shape)
            # Below 1e-7, a float32 softmax gives exactly 0.
            usual = np.where(rng.random(shape) < 0.8, slight * (slight > 1e-7), usual)
        elif kind == "unlikely":
            usual = rng.uniform(0, 60, shape)
        elif kind == "outliers":
            usual = np.where(rare(rng, shape), rng.uniform(15, 130, shape), usual)
        elif kind == "summed":  # Over a sequence's tokens, or an action's dimensions.
            usual = usual * decades(rng, 1, 2.7)
        elif kind == "densities":
            usual = 4 * rng.standard_normal(shape)
        return single(-usual)

    def log_ratios(self, shape: Shape) -> Table:
        rng, level = self.rng, self._plan.random()
        spreads = (0.0, 10 ** (-6 + 3 * level), 10 ** (-3 + 2 * level), 0.2, 0.4, 1 + 4 * level)
        gaps = self.choice(*spreads) * (rng.standard_normal(shape) + self.choice(0, 0, 0.5, -0.5))
        if self.below(4) == 0:
            gaps = np.where(rare(rng, shape), rng.uniform(-20, 20, shape), gaps)
        return single(np.clip(gaps, -WIDEST_LOG_RATIO, WIDEST_LOG_RATIO))

    def near(self, x: Table) -> Table:
        gaps = self.log_ratios(x.shape)
        return single(np.where((x <= 0) & (x + gaps > 0), x - gaps, x + gaps))

    def earlier(self, values: Table) -> Table:
        size = np.abs(values).mean() if values.size and self.below(2) else 1.0
        return single(values + self.log_ratios(values.shape) * size)

    def probabilities(self, shape: Shape) -> Table:
        masses = np.exp(self.choice(0.5, 2.0, 8.0) * self.rng.standard_normal(shape))
        masses[..., 1:] *= self.rng.random(masses[..., 1:].shape) > self.choice(0.0, 0.0, 0.7)
        return single(masses / masses.sum(axis=-1, keepdims=True))

    def logits(self, shape: Shape) -> Table:
        rng, spread = self.rng, self.choice(0.01, 1.0, 2.0, 3.0, 5.0, 12.0, 40.0)
        logits = spread * rng.standard_normal(shape)
        if self.below(2):  # Confident of one token, in some rows.
            lead = rng.uniform(0, 35, shape[:-1]) * (rng.random(shape[:-1]) < 0.7)
            logits += lead[..., None] * (np.arange(shape[-1]) == self._places(shape)[..., None])
        offset = self.choice(0.0, 0.0, 10.0, 100.0, 1000.0)
        return single(logits + offset * rng.standard_normal((*shape[:-1], 1)))

    def _places(self, shape: Shape) -> Table:
        """One for each row: anywhere, at either end, or beside a power of two."""
        rng, rows, count = self.rng, shape[:-1], shape[-1]
        edges = 2 ** rng.integers(count.bit_length(), size=rows) - rng.integers(2, size=rows)
        kinds: Any = (rng.integers(count, size=rows), np.minimum(edges, count - 1), count - 1, 0)
        return np.asarray(np.choose(rng.choice(4, rows, p=[0.55, 0.2, 0.17, 0.08]), kinds))

    def chosen(self, logits: Table) -> Table:
        likeliest = self.rng.random(logits.shape[:-1]) < 0.35
        return np.where(likeliest, logits.argmax(axis=-1), self._places(logits.shape))

    def scattered(self, shape: Shape) -> Table:
        return np.asarray(self.rng.random(shape) < self.choice(0.002, 0.05, 0.3, 0.9))

    def flags(self, shape: Shape) -> Table:
        rng, kind = self.rng, self.choice("random", "random", "time limit", "last step", "none")
        steps = np.broadcast_to(np.arange(1, shape[-1] + 1), shape)
        if kind == "last step":
            return np.asarray((steps == shape[-1]) & (rng.random(shape) < 0.6))
        if self.unbroken or kind == "none":
            return np.asarray(rng.random(shape) < (kind != "none") * 0.3 / max(shape[-1], 1))
        if kind == "time limit":  # Often a power of two, where a chunk ends too.
            return np.asarray(steps % 2 ** int(rng.integers(shape[-1].bit_length() or 1)) == 0)
        return np.asarray(rng.random(shape) < decades(rng, -math.log10(shape[-1] + 2), -0.3))

    def mask(self, shape: Shape) -> Table:
        rng, length = self.rng, shape[-1]
        kind = self.choice("full", "right", "right", "left", "both", "turns", "gaps", "short")
        place, rows = np.arange(length), (*shape[:-1], 1)
        fewest = 0.9 if self.unbroken else 0.0
        shares = rng.uniform(fewest, 1.1, rows) ** (6 if kind == "short" else 1)
        lengths = np.clip(np.ceil(shares * length), min(2, length), length)
        before = {"left": 1.0, "both": rng.random(rows)}.get(kind, 0.0)
        starts = np.floor(before * (length - lengths))
        mask = (place >= starts) & (place < starts + lengths) | (kind == "full")
        if kind == "turns":  # A tool's results, between the model's own spans.
            mask &= (np.cumsum(rng.random(shape) < 6 / max(length, 12), -1) % 2 == 0) | (place < 2)
        elif kind == "gaps":
            mask &= (rng.random(shape) < rng.uniform(0.2, 0.98)) | (place < 2)
        if mask.ndim > 1 and len(mask) > 1 and self.below(6) == 0:
            mask[rare(rng, shape[:1])] = False
        return np.asarray(mask)

    def setting(self, name: str, *usual: T) -> T:
        picked: Any = self.choice(*usual)
        if self.unbroken and name in ("gamma", "lam"):
            picked = self.choice(1.0, 1 - decades(self._plan, -5, -3))
        elif name in SETTINGS and isinstance(picked, (int, float)) and self.below(6):
            picked = SETTINGS[name](self._plan)
        elif name == "weights" and isinstance(picked, tuple) and sum(picked) != 1:
            picked = tuple(self.choice(1, 1, -1) * decades(self._plan, -3, 2) for _ in picked)
        if self._drift and isinstance(picked, float) and math.isfinite(picked):
            picked -= self._drift * (picked - (picked > 1))  # It stays on its side of 1.
        return picked  # type: ignore[no-any-return]

    def options(self, **choices: Sequence[Any]) -> Case:
        def given(name: str) -> bool:
            if name in ("gamma", "lam") and self.unbroken:
                return True
            ranged = name in SETTINGS and not isinstance(choices[name][0], str)
            return self.below(3 if ranged else len(choices[name]) + 1) > 0

        return {name: self.setting(name, *choices[name]) for name in choices if given(name)}
