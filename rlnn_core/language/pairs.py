"""A micro-batch whose rows alternate between a chosen reply and a rejected one."""

from typing import Any

from rlnn_core.arrays import Array
from rlnn_core.engine import BaseEngine
from rlnn_core.maths.reductions import aggregate


class Pairs:
    def __init__(self, engine: BaseEngine, mask: Array, count: Array) -> None:
        """`count` is that of the whole update's pairs."""
        self._xp, self._mask = engine.xp, mask
        is_real = self._xp.any(mask[0::2, :], axis=1)
        self.share: dict[str, Any] = {"mask": is_real, "denominator": count}
        """The options that make a loss this micro-batch's share."""

    def sums(self, table: Array) -> tuple[Array, Array]:
        """Over the counted tokens of each chosen reply, and of each rejected one."""
        total = self._xp.sum(self._xp.where(self._mask, table, 0.0), axis=1)
        return total[0::2], total[1::2]

    def lengths(self) -> tuple[Array, Array]:
        """A row of padding counts as one token."""
        xp = self._xp
        chosen, rejected = self.sums(xp.astype(self._mask, xp.float32))
        return xp.where(chosen > 0, chosen, 1.0), xp.where(rejected > 0, rejected, 1.0)

    def mean(self, values: Array) -> Array:
        return aggregate(values, **self.share)

    def metrics(self, chosen: Array, rejected: Array) -> dict[str, Array]:
        """Of two rewards for each pair. A tie counts as half right."""
        xp = self._xp
        right = (
            xp.astype(chosen > rejected, xp.float32) + xp.astype(chosen >= rejected, xp.float32)
        ) / 2
        shown = {"accuracy": right, "margin": chosen - rejected}
        shown |= {"chosen_reward": chosen, "rejected_reward": rejected}
        return {name: self.mean(x) for name, x in shown.items()}
