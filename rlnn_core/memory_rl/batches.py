"""Rows of tokens as padded arrays, and the rows that are one rank's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks

Rows = Sequence[Sequence[int]]


class Padded(NamedTuple):
    ids: HostArray
    mask: HostArray


def padded(rows: Rows, width: int | None = None) -> Padded:
    """By default to the next of 1, 2, 3, 4, 6, 8, 12 …, as each new shape is compiled."""
    lengths = np.array([len(row) for row in rows])
    if width is None:
        power = 1 << (max(int(lengths.max()), 1) - 1).bit_length()
        width = power * 3 // 4 if power > 2 and lengths.max() <= power * 3 // 4 else power
    mask = np.arange(width) < lengths[:, None]
    ids = np.zeros(mask.shape, np.int32)
    ids[mask] = [token for row in rows for token in row]
    return Padded(ids, mask)


class Answers(NamedTuple):
    """Each prompt with its answer after it, and that answer alone."""

    whole: Padded
    prompt_lens: HostArray
    own: Padded

    @classmethod
    def of(cls, prompts: Rows, answers: Rows, width: int | None = None) -> "Answers":
        # An answer's last token predicts nothing, so it is left out.
        whole = padded([(*x, *y[:-1]) for x, y in zip(prompts, answers, strict=True)])
        return cls(whole, np.array([len(x) for x in prompts], np.int32), padded(answers, width))


def own_rows(ranks: Ranks, batch_size: int) -> slice:
    return ranks.share([1] * batch_size)
