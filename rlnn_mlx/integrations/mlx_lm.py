"""rlnn's preference losses for mlx-lm's trainer, as its `loss` and `iterate_batches`."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import mlx.core as mx
import numpy as np

from rlnn_core.batching import padded
from rlnn_core.errors import ArgumentTypeError, ArgumentValueError, DataError
from rlnn_core.maths.preferences import dpo_loss, ipo_loss, orpo_loss, simpo_loss
from rlnn_core.maths.token_scores import token_log_probs

__all__ = ["PreferenceLoss", "iterate_pairs"]

_Pair: TypeAlias = Mapping[str, Sequence[int]]
_SIDES = ("chosen", "rejected")
_SET_HERE = ("mask", "reduce", "denominator", "chosen_lengths", "rejected_lengths")
_WIDTH_STEP = 32
"""The trainer compiles its step again for each new width."""


class PreferenceLoss:
    """A `loss` for `mlx_lm.tuner.trainer.train`, whose batches must come from `iterate_pairs`.

    It is the mean over a batch's pairs. IPO takes each completion's mean log-ratio, as in TRL.

    Args:
        loss: `dpo_loss`, `ipo_loss`, `simpo_loss` or `orpo_loss`.
        reference: For the first two, a second copy of the model, which is not trained.
        **settings: That function's own, such as `beta`.
    """

    def __init__(
        self, loss: Callable[..., Any], *, reference: Any = None, **settings: object
    ) -> None:
        if loss not in (dpo_loss, ipo_loss, simpo_loss, orpo_loss):
            raise ArgumentTypeError(
                f"loss must be dpo_loss, ipo_loss, simpo_loss or orpo_loss, got {loss!r}"
            )
        compares = loss in (dpo_loss, ipo_loss)
        if compares != (reference is not None):
            needs = "needs a" if compares else "takes no"
            raise ArgumentValueError(f"{loss.__name__} {needs} reference model")
        if fixed := [name for name in settings if name in _SET_HERE]:
            raise ArgumentValueError(f"PreferenceLoss sets {fixed[0]} itself; drop it")
        loss(*[-np.ones(1)] * (4 if compares else 2), **settings)  # Refuses a bad setting now.
        if reference is not None:
            reference.eval()
            mx.eval(reference.parameters())
        self._loss, self._reference, self._settings = loss, reference, settings

    def __repr__(self) -> str:
        settings = "".join(f", {name}={x!r}" for name, x in self._settings.items())
        return f"PreferenceLoss({self._loss.__name__}{settings})"

    def __call__(self, model: Any, ids: mx.array, mask: mx.array) -> tuple[mx.array, mx.array]:
        """The loss, and its weight: tokens in training, where the trainer reports their rate."""
        if ids.ndim != 3:
            raise ArgumentValueError("PreferenceLoss needs iterate_batches=iterate_pairs")
        if model is self._reference:
            raise ArgumentValueError("reference is the model being trained; load a second copy")
        counted = mask[..., 1:]
        sums, lengths = _sums(model, ids, counted), counted.sum(axis=-1)
        if self._reference is None:
            value = self._loss(*(sums / lengths), **self._settings)
        else:
            before = mx.stop_gradient(_sums(self._reference, ids, counted))
            sizes = {"chosen_lengths": lengths[0], "rejected_lengths": lengths[1]}
            options = sizes if self._loss is ipo_loss else {}
            value = self._loss(*sums, *before, **options, **self._settings)
        # Validation weighs each batch's loss by this number, and pairs must weigh the same.
        return value, lengths.sum() if model.training else mx.array(ids.shape[1])


def iterate_pairs(
    dataset: Sequence[_Pair],
    batch_size: int,
    max_seq_length: int,
    *,
    loop: bool = False,
    comm_group: Any = None,
) -> Iterator[tuple[mx.array, mx.array]]:
    """The trainer's `iterate_batches`, for rows of token ids: `prompt`, `chosen` and `rejected`.

    It gives the ids and the completions' mask, each [2, pairs, tokens]. As in mlx-lm, a batch holds
    rows of similar lengths, and a short batch is dropped. NumPy's global generator sets the order.
    """
    rank, size = (0, 1) if comm_group is None else (comm_group.rank(), comm_group.size())
    if not 0 < batch_size <= len(dataset) or batch_size % size:
        raise ArgumentValueError(
            f"batch_size is {batch_size}, and must be a multiple of the {size} processes and at "
            f"most the {len(dataset)} pairs"
        )
    lengths = [_length(dataset[row], row, max_seq_length) for row in range(len(dataset))]
    if cut := sum(length > max_seq_length for length in lengths):
        warnings.warn(f"{cut} pairs are cut to max_seq_length={max_seq_length}", stacklevel=2)
    order = np.argsort(lengths, kind="stable")[: len(lengths) // batch_size * batch_size]
    while True:
        for rows in np.random.permutation(order.reshape(-1, batch_size)).tolist():  # noqa: NPY002
            width = 1 + -(-max(lengths[row] for row in rows) // _WIDTH_STEP) * _WIDTH_STEP
            yield _batch([dataset[row] for row in rows[rank::size]], min(width, max_seq_length))
        if not loop:
            return


def _length(pair: _Pair, row: int, most: int) -> int:
    for name in ("prompt", *_SIDES):
        ids = pair.get(name) if isinstance(pair, Mapping) else None
        if ids is None or len(ids) == 0 or not isinstance(ids[0], int | np.integer):
            raise DataError(f"row {row} needs {name!r}, as a list of at least one token id")
    if len(pair["prompt"]) >= most:
        raise DataError(
            f"row {row}'s prompt fills max_seq_length={most}; raise it, or drop the row"
        )
    return len(pair["prompt"]) + max(len(pair[side]) for side in _SIDES)


def _batch(pairs: Sequence[_Pair], width: int) -> tuple[mx.array, mx.array]:
    rows = [(pair["prompt"], pair[side]) for side in _SIDES for pair in pairs]
    ids = [[*prompt, *answer][:width] for prompt, answer in rows]
    mask = [([False] * len(prompt) + [True] * len(answer))[:width] for prompt, answer in rows]
    flat, shape = (len(rows), width), (2, len(pairs), width)
    return (
        mx.array(padded(ids, flat, np.int32).reshape(shape)),
        mx.array(padded(mask, flat, bool).reshape(shape)),
    )


def _sums(model: Any, ids: mx.array, counted: mx.array) -> mx.array:
    """Each completion's log-prob, [2, pairs]."""
    ids, mask = ids.flatten(0, 1), counted.flatten(0, 1)
    log_probs = token_log_probs(model(ids[:, :-1]).astype(mx.float32), ids[:, 1:], mask)
    return log_probs.sum(axis=-1).reshape(counted.shape[:2])
