"""Where training's completions come from: the model, a 4-bit copy of it, or a user's sampler."""

import logging
from collections.abc import Sequence

import numpy as np

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ModelError
from rlnn_core.language.model.forward import Replica
from rlnn_core.language.model.packing import Tokens
from rlnn_core.language.protocols import Completions, Sampler, Sampling
from rlnn_core.runtime.contract import Module

_REFRESH_STEPS = 10
_log = logging.getLogger("rlnn")


class Rollouts:
    """Completions come with log-probabilities only if they may differ from the model's own."""

    def __init__(self, replica: Replica, sampler: Sampler | None, quantize: bool) -> None:
        self._replica, self._sampler = replica, sampler
        self._quantize = quantize and hasattr(replica.model, "quantized")
        if quantize and not self._quantize:
            name = replica.runtime.engine.name
            _log.warning("quantize_for_rollouts does not apply to this model on %s", name)
        self._source, self._refreshed = replica, (-1, -1)

    def __call__(
        self,
        prompts: Sequence[Tokens],
        sampling: Sampling,
        uniform: HostArray,
        step: int,
        loads: int,
    ) -> Completions:
        if self._sampler is not None:
            given = self._sampler(self._replica.model, prompts, sampling, uniform)
            return _checked(given, len(prompts), self._replica.model.head()[0].shape[0])
        if self._quantize and (loads, step // _REFRESH_STEPS) != self._refreshed:
            copy, own = lighter(self._replica.model), self._replica
            self._source = own if copy is own.model else Replica(own.runtime, copy, own.config)
            self._refreshed = loads, step // _REFRESH_STEPS
        completions = self._source.generate(prompts, sampling, uniform)
        return Completions(completions.token_ids) if self._source is self._replica else completions


def lighter(model: Module) -> Module:
    """`model` in 4 bits if that can be done, and otherwise as it is."""
    try:
        return model.quantized() if hasattr(model, "quantized") else model
    except (ValueError, RuntimeError) as error:
        _log.warning("this model cannot be quantised, and is used as it is: %s", error)
        return model


def _checked(given: object, count: int, vocabulary: int) -> Completions:
    if not isinstance(given, Completions) or len(given.token_ids) != count:
        raise ModelError(f"sampler must return Completions with {count} rows, got {given!r:.80}")
    token_ids = [[int(token) for token in row] for row in given.token_ids]
    for index, row in enumerate(token_ids):
        if not row or min(row) < 0 or max(row) >= vocabulary:
            raise ModelError(
                f"sampler's row {index} must be token ids below {vocabulary}, got {row!r:.80}"
            )
    if given.log_probs is not None:
        fits = list(map(len, given.log_probs)) == list(map(len, token_ids))
        if not (fits and all(np.isfinite(row).all() for row in given.log_probs)):
            raise ModelError("sampler's log_probs must be one finite number for each token")
    return Completions(token_ids, given.log_probs)
