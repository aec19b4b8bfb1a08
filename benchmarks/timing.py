"""Timing several functions against each other on a noisy machine."""

import time
from collections.abc import Callable, Mapping

import numpy as np

_SECONDS_PER_TURN = 0.03


def interleaved(
    contenders: Mapping[str, Callable[[], object]], rounds: int = 15
) -> dict[str, np.ndarray]:
    """Each contender's best seconds per call in each round. They take turns, after a warm-up."""
    for contender in contenders.values():
        contender()
    times = {name: np.empty(rounds) for name in contenders}
    for round_ in range(rounds):
        for name, contender in contenders.items():
            times[name][round_] = _best_of_turn(contender)
    return times


def _best_of_turn(contender: Callable[[], object]) -> float:
    best, deadline = float("inf"), time.perf_counter() + _SECONDS_PER_TURN
    while True:
        start = time.perf_counter()
        contender()
        end = time.perf_counter()
        best = min(best, end - start)
        if end > deadline:
            return best


def ratio(peer: np.ndarray, ours: np.ndarray) -> str:
    """How many times as fast as `peer`: the median of the rounds, and their quartiles."""
    low, middle, high = np.quantile(peer / ours, [0.25, 0.5, 0.75])
    return f"{middle:.2f}x ({low:.2f}-{high:.2f})"
