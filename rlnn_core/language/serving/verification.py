"""Whether a server samples from the weights that it was given, judged by its log-probs.

A server rounds in its own way, and an update may move the weights by less than that. So its answers
must be near the trainer's, and must not be much nearer to what the trainer used to say.
"""

from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.maths.distributions import Categorical

Answers: TypeAlias = Sequence[dict[int, float]]
"""For each probe, the log-probs of the likeliest next tokens."""

_BEFORE_TEMPERATURE = (
    "gives log-probs from before the temperature; start vLLM with "
    "--logprobs-mode processed_logprobs"
)
TEMPERATURE, COUNT = 0.7, 20
_ROUNDING, _ANOTHER_MODEL = 2e-3, 0.5
"""Root mean squares of the gaps in log-probs: of float32 at most, and past any of bfloat16."""


class Verifier:
    def __init__(self, start: HostArray, *, four_bit: bool) -> None:
        """`start` holds the untrained model's logits after each probe."""
        self._start, self._limit = start, _ANOTHER_MODEL * (3 if four_bit else 1)
        self._earlier: dict[int, HostArray] = {}
        """The logits of versions that lie further apart as they get older."""
        self._latest, self._versions = start, 0

    def fault(self, answers: Answers, logits: HostArray) -> str | None:
        if not all(own and min(own) >= 0 and max(own) < logits.shape[1] for own in answers):
            return "serves another model: its tokens are not the trainer's"
        gaps = _gaps(answers, logits / TEMPERATURE)
        if logits is not self._latest:
            self._versions += 1
            self._earlier[self._versions & -self._versions], self._latest = self._latest, logits
        suspects = [
            (_BEFORE_TEMPERATURE, logits),
            ("still serves the model that training began with", self._start / TEMPERATURE),
            *(("still serves earlier weights", x / TEMPERATURE) for x in self._earlier.values()),
        ]
        spreads = [(what, _spread(_gaps(answers, x))) for what, x in suspects]
        nearest, spread = min(spreads, key=lambda x: x[1])
        if _spread(gaps) > max(_ROUNDING, 2 * spread):
            return nearest
        if not (gap := _size(gaps)) <= self._limit:
            return f"serves another model: its log-probs are {gap:.2f} from the trainer's"
        return None


def _gaps(answers: Answers, logits: HostArray) -> list[HostArray]:
    """For each probe, the trainer's log-probs less the server's."""
    return [
        Categorical(np.tile(row, (len(own), 1))).log_prob(np.array(list(own))) - list(own.values())
        for own, row in zip(answers, logits, strict=True)
    ]


def _size(gaps: Sequence[HostArray]) -> float:
    return float(np.sqrt(np.mean(np.square(np.concatenate(gaps)))))


def _spread(gaps: Sequence[HostArray]) -> float:
    """A probe's tokens share one error of normalising, which could match an update by chance."""
    return _size([x - x.mean() for x in gaps])
