"""Top-k and top-p, as a floor under each row of logits."""

import math
from typing import NamedTuple

from rlnn_core.arguments import checks
from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace

SHARE = checks.Range(0.0, 1.0, "in (0, 1]", open_low=True)


class Support(NamedTuple):
    """The `top_k` likeliest tokens, and of those the fewest whose share reaches `top_p`."""

    top_k: int | None
    top_p: float

    @classmethod
    def read(cls, top_k: int | None, top_p: float) -> "Support | None":
        """None if every token is kept."""
        top_k = None if top_k is None else checks.whole_number("top_k", top_k, least=1)
        top_p = checks.number("top_p", top_p, SHARE)
        return None if top_k is None and top_p == 1 else cls(top_k, top_p)

    def floor(self, xp: Namespace, logits: Array, chosen: Array = None) -> Array:
        """Ties are all kept, and so is everything down to the logit `chosen`.

        It lies midway to the best logit left out, so that rounding moves no token across it.
        """
        best = -xp.sort(-logits, axis=-1)[..., : min(self.top_k or math.inf, logits.shape[-1])]
        if self.top_p < 1:
            masses = xp.exp(best - best[..., :1])
            before = xp.cumulative_sum(masses, axis=-1) - masses
            needless = before >= self.top_p * xp.sum(masses, axis=-1, keepdims=True)
            best = xp.where(needless, math.inf, best)
        least = xp.min(best, axis=-1)
        least = least if chosen is None else xp.minimum(least, chosen)
        below = xp.max(xp.where(logits < least[..., None], logits, -math.inf), axis=-1)
        middle = 0.5 * (least + below)
        return xp.where(middle > below, middle, xp.where(below == -math.inf, below, least))
