"""Rows of tokens as padded arrays, and the rows that are one rank's."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rlnn_core import batching
from rlnn_core.arrays import HostArray
from rlnn_core.ranks import Ranks

Rows = Sequence[Sequence[int]]


class Padded(NamedTuple):
    ids: HostArray
    mask: HostArray


def with_mask(rows: Rows, width: int | None = None) -> Padded:
    """By default to the next of 1, 2, 3, 4, 6, 8, 12 …, as each new shape is compiled."""
    lengths = np.array([len(row) for row in rows])
    width = batching.width_bucket(int(lengths.max()), 1) if width is None else width
    ids = batching.padded(rows, (len(rows), width), np.int32)
    return Padded(ids, np.arange(width) < lengths[:, None])


class Answers(NamedTuple):
    """Each prompt with its answer after it, and that answer alone."""

    whole: Padded
    prompt_lens: HostArray
    own: Padded

    @classmethod
    def of(cls, prompts: Rows, answers: Rows, width: int | None = None) -> "Answers":
        # An answer's last token predicts nothing, so it is left out.
        whole = with_mask([(*x, *y[:-1]) for x, y in zip(prompts, answers, strict=True)])
        return cls(whole, np.array([len(x) for x in prompts], np.int32), with_mask(answers, width))


def own_rows(ranks: Ranks, batch_size: int) -> slice:
    return ranks.share([1] * batch_size)
