"""The usual targets for an `EntropyTuner`."""

import math
from collections.abc import Sequence

from rlnn_core.arguments import checks

_OPEN_UNIT = checks.Range(0.0, 1.0, "strictly between 0 and 1", open_low=True, open_high=True)


def continuous_target_entropy(action_shape: int | Sequence[int]) -> float:
    """Minus the number of the action's dimensions (Haarnoja et al. 2018).

    >>> continuous_target_entropy((2, 3))
    -6.0
    """
    single = checks.is_number(action_shape)
    sizes = [action_shape] if single else checks.sequence("action_shape", action_shape)
    return -float(math.prod(checks.whole_number("action_shape", size, least=1) for size in sizes))


def discrete_target_entropy(actions: int, *, fraction: float = 0.98) -> float:
    """A `fraction` of log(actions), the most that a choice can have (Christodoulou 2019).

    >>> round(discrete_target_entropy(4, fraction=0.5), 4)
    0.6931
    """
    most = math.log(checks.whole_number("actions", actions, least=2))
    return checks.number("fraction", fraction, _OPEN_UNIT) * most
