"""Discrete distributions beyond one free choice: with some ruled out, or with several parts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, NamedTuple

import numpy as np

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arguments.value_checks import refuse
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ShapeError
from rlnn_core.maths.distributions import Categorical


class MaskedCategorical(NamedTuple, Generic[A]):
    """A choice among the last axis of `logits`, [..., choices], where `action_mask` is true.

    The mask has the same shape. A choice that it rules out has a probability of exactly 0, and its
    logit is never read and gets no gradient (Huang and Ontañón 2020). Where it rules all out,
    `sample` and `mode` give −1 and the others NaN.

    >>> import numpy as np
    >>> MaskedCategorical(np.array([[9.0, 1.0, 2.0]]), np.array([[0, 1, 1]])).mode()
    array([2])
    """

    logits: A
    action_mask: A

    def log_prob(self, actions: A) -> A:
        """log π(action) for integer `actions`, [...]. One that is ruled out gives −inf."""
        return _among_legal(*self).log_prob(actions)

    def entropy(self) -> A:
        """−Σ π · log π over the legal choices, [...]."""
        return _among_legal(*self).entropy()

    def sample(self, uniform: A) -> A:
        """The first choice whose cumulative probability exceeds `uniform`, [...], from [0, 1)."""
        return _among_legal(*self).sample(uniform)

    def mode(self) -> A:
        """The likeliest legal choice, the first among equals, [...]."""
        return _among_legal(*self).mode()


class MultiCategorical(NamedTuple, Generic[A]):
    """Independent choices, one for each part of `logits`, [..., parts, choices].

    An `action_mask` of the same shape rules choices out, as in `MaskedCategorical`. Actions and
    noise are [..., parts]. For parts of unequal sizes, see `from_flat`.

    >>> import numpy as np
    >>> MultiCategorical.from_flat(np.array([[0.0, 1.0, 5.0, 3.0, 4.0]]), (2, 3)).mode()
    array([[1, 0]])
    """

    logits: A
    action_mask: A | None = None

    @classmethod
    def from_flat(
        cls, logits: A, sizes: Sequence[int], action_mask: A | None = None
    ) -> MultiCategorical[A]:
        """From `logits` and any `action_mask` with their parts side by side, [..., sum(sizes)]."""
        sizes = [checks.whole_number("sizes", x, least=1) for x in checks.sequence("sizes", sizes)]
        call = Call(logits=logits, action_mask=action_mask)
        call.without_last_axis("the choices")
        if call.shape[-1] != sum(sizes):
            raise ShapeError(f"logits has {call.shape[-1]} choices, but sizes sum to {sum(sizes)}")
        call.same_shape()
        legal = None if action_mask is None else call.flags("action_mask")
        table = _by_part(call.xp, call.variable("logits", legal, allow="finite or -inf"), sizes)
        if legal is None:
            return cls(call.result(table))
        flags = _by_part(call.xp, call.xp.astype(legal, table.dtype), sizes) > 0
        return cls(call.result(table), call.result(flags))

    def log_prob(self, actions: A) -> A:
        """Σ log π(action) over the parts, [...]."""
        return _total(self._parts().log_prob(actions))

    def entropy(self) -> A:
        """The sum of the parts' entropies, [...]."""
        return _total(self._parts().entropy())

    def sample(self, uniform: A) -> A:
        """A choice for each part, each from its own `uniform` number in [0, 1)."""
        return self._parts().sample(uniform)

    def mode(self) -> A:
        """Each part's likeliest choice."""
        return self._parts().mode()

    def _parts(self) -> Categorical[A]:
        if len(shape := tuple(Call(logits=self.logits).shape)) < 2:
            raise ShapeError(f"logits has shape {shape}, but needs [..., parts, choices]")
        if self.action_mask is None:
            return Categorical(self.logits)
        return _among_legal(self.logits, self.action_mask)


class Bernoulli(NamedTuple, Generic[A]):
    """Independent switches over the last axis of `logits`, each on with probability σ(logit).

    Actions are the integers 0 and 1. They and the noise have the shape of `logits`.

    >>> import numpy as np
    >>> Bernoulli(np.array([[-1.0, 3.0]])).mode()
    array([[0, 1]])
    """

    logits: A

    def log_prob(self, actions: A) -> A:
        """Σ log π(action) over the switches, [...]."""
        Call(logits=self.logits, actions=actions).same_shape()
        return self.as_choices().log_prob(actions)

    def entropy(self) -> A:
        """The sum of the switches' entropies, [...]."""
        return self.as_choices().entropy()

    def sample(self, uniform: A) -> A:
        """1 where `uniform`, from [0, 1), is at least the probability of 0."""
        Call(logits=self.logits, uniform=uniform).same_shape()
        return self.as_choices().sample(uniform)

    def mode(self) -> A:
        """1 where the logit is above 0."""
        return self.as_choices().mode()

    def as_choices(self, action_mask: A | None = None) -> MultiCategorical[A]:
        """Each switch as a choice of off or on, under any `action_mask`, [..., switches, 2]."""
        call = Call(logits=self.logits)
        call.without_last_axis("the switches")
        on = call.variable("logits", allow="finite or -inf")
        pairs = call.xp.stack([call.xp.zeros_like(on), on], axis=-1)
        return MultiCategorical(call.result(pairs), action_mask)


def _among_legal(logits: A, action_mask: A) -> Categorical[A]:
    call = Call(logits=logits, action_mask=action_mask)
    call.without_last_axis("the choices")
    call.same_shape()
    legal = call.flags("action_mask")
    if call.checking:
        some = np.asarray(call.engine.to_numpy(legal).any(axis=-1))
        refuse("action_mask", some, ~some, "true for at least one choice")
    kept = call.variable("logits", legal, allow="finite or -inf")
    return Categorical(call.result(call.xp.where(legal, kept, -math.inf)))


def _by_part(xp: Namespace, flat: Array, sizes: Sequence[int]) -> Array:
    """[..., parts, most choices], with −inf beyond each part's size."""
    most = max(sizes)
    if min(sizes) == most:
        return xp.reshape(flat, (*flat.shape[:-1], len(sizes), most))
    filler = xp.zeros_like(flat[..., :most]) - math.inf
    pieces = [
        piece
        for size, end in zip(sizes, accumulate(sizes), strict=True)
        for piece in (flat[..., end - size : end], filler[..., : most - size])
    ]
    return xp.reshape(xp.concat(pieces, axis=-1), (*flat.shape[:-1], len(sizes), most))


def _total(parts: A) -> A:
    call = Call(parts=parts)
    return call.result(call.xp.sum(call.variable("parts", allow="finite or -inf"), axis=-1))
