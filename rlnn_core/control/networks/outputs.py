"""The shapes that go into and come out of a module, which may be anyone's."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TypeAlias

from rlnn_core.arrays import Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.errors import ArgumentTypeError, ShapeError
from rlnn_core.maths.discrete import Bernoulli, MaskedCategorical, MultiCategorical
from rlnn_core.maths.distributions import Categorical, Gaussian

Choice: TypeAlias = Categorical[Array] | MaskedCategorical[Array] | MultiCategorical[Array]


@dataclass(frozen=True)
class Parts:
    """An action of several choices. `binary` ones have one logit each."""

    sizes: tuple[int, ...]
    binary: bool

    def distribution(self, xp: Namespace, logits: Array, mask: Array) -> MultiCategorical[Array]:
        needed = len(self.sizes) if self.binary else sum(self.sizes)
        if logits.shape[1] != needed:
            raise ShapeError(f"actor must return {needed} logits, got {logits.shape[1]}")
        if not self.binary:
            return MultiCategorical.from_flat(logits, self.sizes, mask)
        pairs = None if mask is None else xp.reshape(mask, (-1, needed, 2))
        return Bernoulli(logits).as_choices(pairs)


def one_per_row(name: str, output: Array, observations: Array) -> Array:
    """[batch], from that or [batch, 1]."""
    batch, shape = observations.shape[0], _shape(name, output)
    if shape not in ((batch,), (batch, 1)):
        raise ShapeError(f"{name} must return ({batch},) or ({batch}, 1), got shape {shape}")
    return output if len(shape) == 1 else output[:, 0]


def rows(name: str, output: Array, observations: Array) -> Array:
    batch, shape = observations.shape[0], _shape(name, output)
    if len(shape) != 2 or shape[0] != batch:
        raise ShapeError(f"{name} must return ({batch}, actions), got shape {shape}")
    return output


def categorical(output: Array, observations: Array) -> Categorical[Array]:
    """From logits, or a `Categorical`."""
    logits = output.logits if isinstance(output, Categorical) else output
    return Categorical(rows("actor", logits, observations))


def gaussian(output: Array, observations: Array) -> Gaussian[Array]:
    """From (mean, log_std), a `Gaussian`, or one array with the two side by side."""
    if isinstance(output, (tuple, list)) and len(output) == 2:
        mean, log_std = rows("actor", output[0], observations), output[1]
        one_row = _shape("actor", log_std) == (1, mean.shape[1])
        return Gaussian(mean, log_std[0] if one_row else log_std)
    size, odd = divmod(rows("actor", output, observations).shape[1], 2)
    if odd:
        raise ShapeError(
            "actor must return (mean, log_std), or the two side by side as [batch, 2 · actions], "
            f"got shape {tuple(output.shape)}"
        )
    return Gaussian(output[:, :size], output[:, size:])


def require_actions(actions: Array, observations: Array) -> None:
    if actions.ndim != 2 or actions.shape[0] != observations.shape[0]:
        raise ShapeError(
            f"actions must be ({observations.shape[0]}, actions), got shape {tuple(actions.shape)}"
        )


def _shape(name: str, output: Array) -> tuple[int, ...]:
    if not hasattr(output, "shape"):
        raise ArgumentTypeError(f"{name} must return an array, got {type(output).__name__}")
    return tuple(output.shape)
