"""Positions and masks for sequences of tokens."""

from collections.abc import Sequence

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.errors import ShapeError


def response_logp_positions(prompt_lens: A, response_len: int) -> A:
    """Where the logits that score each response token are, in rows of prompt then response.

    Logits predict the next token, so response token j is scored at prompt_len − 1 + j.
    `prompt_lens` is [batch], each at least 1 and counting any left padding. The result is
    [batch, response_len].

    >>> import numpy as np
    >>> response_logp_positions(np.array([3, 5]), 2)
    array([[2, 3],
           [4, 5]])
    """
    call = Call(prompt_lens=prompt_lens)
    if len(call.shape) > 1:
        raise ShapeError(f"prompt_lens must be [batch], got shape {tuple(call.shape)}; flatten it")
    lengths = call.integers("prompt_lens", least=1)
    offsets = call.engine.arange(checks.whole_number("response_len", response_len), lengths)
    return call.result(lengths[..., None] + offsets - 1)


def completion_mask(token_ids: A, eos_ids: int | Sequence[int], *, lengths: A | None = None) -> A:
    """True up to and including each row's first stop token, and within its length if given.

    It never looks at the padding id, so that may equal a stop id. `token_ids` is [..., time] and
    `lengths` is [...].

    >>> import numpy as np
    >>> completion_mask(np.array([[7, 2, 2], [7, 8, 9]]), eos_ids=2)
    array([[ True,  True, False],
           [ True,  True,  True]])
    """
    call = Call(token_ids=token_ids, lengths=lengths)
    call.needs_axis("time")
    call.has_shape("lengths", call.shape[:-1])
    xp, ids = call.xp, call.integers("token_ids", least=None)
    stop_ids = [eos_ids] if checks.is_number(eos_ids) else checks.sequence("eos_ids", eos_ids)
    stops = xp.zeros_like(ids, dtype=xp.bool)
    for stop_id in stop_ids:
        stops = xp.logical_or(stops, ids == checks.whole_number("eos_ids", stop_id))
    counted = _count_before(call, stops) == 0
    if lengths is not None:
        limits = call.integers("lengths")[..., None]
        counted = xp.logical_and(counted, call.engine.arange(call.shape[-1], ids) < limits)
    return call.result(counted)


def position_ids(mask: A) -> A:
    """How many counted tokens come before each one, and 0 where masked, for any padding.

    >>> import numpy as np
    >>> position_ids(np.array([[0, 0, 1, 1, 1]]))
    array([[0, 0, 0, 1, 2]])
    """
    call = Call(mask=mask)
    call.needs_axis("time")
    counted = call.flags("mask")
    return call.result(call.xp.where(counted, _count_before(call, counted), 0))


def _count_before(call: Call[object], flags: Array) -> Array:
    ones = call.engine.as_index(flags)
    return call.xp.cumulative_sum(ones, axis=-1) - ones
