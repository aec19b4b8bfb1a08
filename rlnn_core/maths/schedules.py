"""How a setting falls over a run."""

import math
from typing import Literal, TypeAlias

Schedule: TypeAlias = Literal["linear", "cosine", "constant"]


def remaining_share(schedule: Schedule, progress: float) -> float:
    """From 1 at `progress` 0 down to 0 at 1, unless it is constant."""
    if schedule == "cosine":
        return (1 + math.cos(math.pi * progress)) / 2
    return 1 - progress if schedule == "linear" else 1.0
