"""The sizes that real inputs take, and the kinds of values and settings that fill them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from rlnn_conformance.inputs.strategies import Shape
from rlnn_conformance.oracle.tables import Table

Rng: TypeAlias = np.random.Generator


class Size(NamedTuple):
    steps: Shape
    """Rows and time, for arrays of one number a step."""
    tokens: Shape
    vocabulary: int
    """With `tokens`, for arrays of logits."""


# The first is the grid's own shape, for which JAX has compiled everything already.
SMALL = (
    Size((3, 3), (3, 3), 3),
    Size((8, 33), (4, 9), 300),
    Size((16, 16), (6, 6), 6),
    Size((5, 130), (2, 17), 1100),
)

# In the order of what each adds, since a small budget takes only the first few. Between them they
# pass 2⁸, 2¹¹, 2¹⁵ and 2¹⁶ in rows, steps and counts, and land on, before and after powers of two.
LARGE = (
    Size((2, 33_001), (1, 3), 151_937),
    Size((67, 1025), (2, 131), 4097),
    Size((4099, 17), (9, 515), 33),
    Size((16, 4096), (1, 9), 50_257),
    Size((257, 127), (3, 70), 1023),
    Size((3, 8191), (2, 2), 262_145),
    Size((1024, 64), (32, 129), 128),
    Size((5, 2049), (2, 8), 32_769),
    Size((130, 513), (1, 1030), 257),
    Size((33_000, 2), (2, 3), 128_256),
    Size((1, 16_390), (1, 4), 65_536),
    Size((64, 300), (5, 7), 8191),
    Size((33, 1536), (70, 9), 700),
    Size((600, 257), (4, 5), 32_000),
)


def decades(rng: Rng, low: float, high: float) -> float:
    """Spread evenly over the powers of ten from `low` to `high`."""
    return float(10 ** rng.uniform(low, high))


def rare(rng: Rng, shape: Shape) -> Table:
    """A few positions, and at least one."""
    spots = np.asarray(rng.random(shape) < decades(rng, -4, -1.3))
    if spots.size:
        spots.flat[rng.integers(spots.size)] = True
    return spots


def _by_row(rng: Rng, shape: Shape) -> Table:
    return np.asarray(rng.standard_normal((*shape[:1], *(1 for _ in shape[1:]))))


# Each takes a level in [0, 1), which the arrays of one call share, as rewards and values would.
Values: TypeAlias = Callable[[Rng, Shape, float], Any]
VALUES: dict[str, Values] = {
    "ordinary": lambda rng, shape, level: rng.standard_normal(shape) * 10 ** (2 * level - 1),
    "large": lambda rng, shape, level: rng.standard_normal(shape) * 10 ** (1 + 6 * level),
    "offset": lambda rng, shape, level: (
        rng.standard_normal(shape) * 0.5 + (-1) ** int(100 * level) * 10 ** (1 + 3 * level)
    ),
    "small": lambda rng, shape, level: rng.standard_normal(shape) * 10 ** (-2 - 7 * level),
    "outliers": lambda rng, shape, level: (
        rng.standard_normal(shape) * np.where(rare(rng, shape), 10 ** (1.5 + 5 * level), 1)
    ),
    "sparse": lambda rng, shape, level: (
        rng.standard_normal(shape) * 10 ** (2 * level) * (rng.random(shape) < 0.02 + level / 4)
    ),
    "one sign": lambda rng, shape, level: (
        rng.random(shape) * (-1) ** int(100 * level) * 10 ** (3 * level - 1)
    ),
    "unlike rows": lambda rng, shape, level: (
        (rng.standard_normal(shape) + 3 * _by_row(rng, shape)) * 10 ** (1.5 * _by_row(rng, shape))
    ),
    "ties": lambda rng, shape, level: rng.integers(-3, 4, shape) * 2.0 ** int(12 * level - 4),
}

EXTREME_VALUES: dict[str, Values] = {
    "huge": lambda rng, shape, level: rng.standard_normal(shape) * 10 ** (12 + 18 * level),
    "huge outliers": lambda rng, shape, level: (
        rng.standard_normal(shape) * np.where(rare(rng, shape), 10 ** (18 + 12 * level), 1)
    ),
    "minute": lambda rng, shape, level: rng.standard_normal(shape) * 10 ** (-12 - 18 * level),
}


def _discount(rng: Rng) -> float:
    kinds = [1 - decades(rng, -5, -1), rng.random(), 1.0, 0.0]
    return float(rng.choice(kinds, p=[0.55, 0.3, 0.1, 0.05]))


def _between(low: float, high: float) -> Callable[[Rng], float]:
    return lambda rng: decades(rng, np.log10(low), np.log10(high))


def _whole(low: int, high: int) -> Callable[[Rng], int]:
    return lambda rng: int(_between(low, high + 1)(rng))


SETTINGS: dict[str, Callable[[Rng], float]] = {
    **dict.fromkeys(("gamma", "lam"), _discount),
    **dict.fromkeys(("clip_eps", "clip_eps_high"), _between(1e-4, 10)),
    **dict.fromkeys(("rho_max", "c_max", "pg_rho_max"), _between(0.1, 100)),
    **dict.fromkeys(("cap", "kl_cap", "delta"), _between(0.01, 100)),
    **dict.fromkeys(("kl_coef", "coef", "alpha"), _between(1e-5, 10)),
    **dict.fromkeys(("low", "min_ratio"), lambda rng: rng.uniform(0.01, 0.99)),
    **dict.fromkeys(("high", "max_ratio", "dual_clip"), lambda rng: 1 + decades(rng, -2, 1.5)),
    **dict.fromkeys(("tau_pos", "tau_neg", "scale"), _between(0.1, 10)),
    **dict.fromkeys(("sigma", "noise_clip", "initial_alpha"), _between(0.01, 3)),
    **dict.fromkeys(("desirable_weight", "undesirable_weight"), _between(0.1, 10)),
    **dict.fromkeys(("beta", "odds_weight"), _between(0.01, 10)),
    "label_smoothing": lambda rng: rng.uniform(0.001, 0.49),
    "mixture": lambda rng: rng.uniform(0.01, 0.99),
    "limit": _whole(1, 10**5),
    "eps": _between(1e-12, 1),
    "denominator": _between(0.5, 1e8),
    "temperature": _between(0.02, 20),
    "top_p": lambda rng: 1 - decades(rng, -3, -0.01),
    "top_k": _whole(1, 5000),
    "quantile": lambda rng: rng.random(),
    "n": _whole(1, 2000),
    "lr": _between(1e-5, 0.5),
    "weight_decay": _between(1e-4, 0.5),
    "horizon": _whole(2000, 10**6),
    "samples": _whole(1, 5000),
}
"""Each setting's range, by its name."""
