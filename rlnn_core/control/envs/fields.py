"""What the learners must know of observations before Gymnasium is imported."""

from typing import Any

MASK = "action_mask"


class PerCopy(list[Any]):
    """Each copy's own observation, not yet stacked."""
