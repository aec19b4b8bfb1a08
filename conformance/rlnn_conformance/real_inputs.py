"""Inputs as training gives them. Each is made from a seed, which is all that a replay needs."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from rlnn_conformance.check import Check
from rlnn_conformance.strategies import Draw, ReplayedDraw, UniformDraw


class RealDraw(UniformDraw):
    real = True


def real_draws(check: Check, examples: int, seed: int) -> Iterator[Draw]:
    for number in range(math.ceil(examples * check.prop.real)):
        yield RealDraw(np.random.default_rng([seed, number]))


def replayed(history: Sequence[int | str]) -> Draw:
    return ReplayedDraw(history)
