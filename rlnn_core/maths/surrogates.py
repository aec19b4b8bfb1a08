"""What a policy loss does with the probability ratio ρ and the advantage A, token by token.

On a bound, each keeps its gradient.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal, NamedTuple, TypeAlias

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import Array
from rlnn_core.errors import ArgumentValueError
from rlnn_core.maths import kinks
from rlnn_core.maths.reductions import never_zero, row_lengths

Level: TypeAlias = Literal["token", "row", "row_token"]

_ABOVE_ONE = checks.Range(1.0, math.inf, "above 1", open_low=True)


class Tokens(NamedTuple):
    """A batch as a surrogate sees it: every array is 0 where masked."""

    call: Call[object]
    log_probs: Array
    log_ratio: Array
    advantages: Array
    counted: Array
    level: Level

    def ratio(self, log_ratio: Array) -> Array:
        """exp(log_ratio), for each token alone or as its row's geometric mean."""
        xp, hold = self.call.xp, self.call.engine.stop_gradient
        if self.level != "token":
            lengths = never_zero(xp, row_lengths(xp, log_ratio, self.counted))
            mean = (xp.sum(log_ratio, axis=-1) / lengths)[..., None]
            own_gradient = self.level == "row_token"
            log_ratio = hold(mean) + (log_ratio - hold(log_ratio)) if own_gradient else mean
        return xp.exp(kinks.bound_log_ratio(xp, log_ratio))


class Surrogate(ABC):
    uses_ratio: ClassVar[bool] = True

    @abstractmethod
    def per_token(self, tokens: Tokens) -> tuple[Array, Array]:
        """Each token's loss, which is 0 where A is, and whether it was clipped (or None)."""


@dataclass(frozen=True)
class Reinforce(Surrogate):
    """−A · log π, for an advantage A, with no ratio and no clip (Williams 1992)."""

    uses_ratio: ClassVar[bool] = False

    def per_token(self, tokens: Tokens) -> tuple[Array, Array]:
        return -tokens.advantages * tokens.log_probs, None


@dataclass(frozen=True)
class _TwoSided(Surrogate):
    clip_eps: float = 0.2
    _: KW_ONLY
    clip_eps_high: float | None = None

    def __post_init__(self) -> None:
        checks.setting("clip_eps", self.clip_eps, checks.LIMIT)
        if self.clip_eps_high is not None:
            checks.setting("clip_eps_high", self.clip_eps_high, checks.LIMIT)

    def _bounds(self, tokens: Tokens) -> tuple[Array, Array]:
        """As arrays: given a float, `where` makes torch.compile recompile for each new value."""
        call, zero = tokens.call, tokens.call.engine.zero(tokens.log_ratio)
        low = zero + call.setting("clip_eps", self.clip_eps, checks.LIMIT)
        if self.clip_eps_high is None:
            return low, low
        return low, zero + call.setting("clip_eps_high", self.clip_eps_high, checks.LIMIT)


@dataclass(frozen=True, kw_only=True)
class RatioClip(_TwoSided):
    """PPO's −min(ρ · A, clip(ρ, 1 − clip_eps, 1 + clip_eps_high) · A) (Schulman et al. 2017).

    ρ is the probability ratio, and A the advantage.

    - `clip_eps`: how far the probability ratio may move from 1.
    - `clip_eps_high`: how far it may rise, if not by `clip_eps`.
    - `dual_clip`: if given, a negative advantage A costs at most −dual_clip · A (Ye et al. 2020).
    """

    dual_clip: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.dual_clip is not None:
            checks.setting("dual_clip", self.dual_clip, _ABOVE_ONE)

    def per_token(self, tokens: Tokens) -> tuple[Array, Array]:
        call, cost = tokens.call, -tokens.advantages
        xp, (low, high) = call.xp, self._bounds(tokens)
        ratio = tokens.ratio(tokens.log_ratio)
        free = ratio * cost
        held = kinks.clip(xp, call.engine.stop_gradient(ratio), 1.0 - low, 1.0 + high) * cost
        clipped = free < held
        loss = xp.where(clipped, held, free)
        if self.dual_clip is not None:
            ceiling = call.setting("dual_clip", self.dual_clip, _ABOVE_ONE)
            loss = xp.where(xp.logical_and(cost > 0, ratio > ceiling), ceiling * cost, loss)
        return loss, clipped


@dataclass(frozen=True)
class LogRatioClip(_TwoSided):
    """−A · ρ, with each token's log-ratio clipped on the side that its advantage A favours.

    With `ratio="row"` this is GMPO (Zhao et al. 2025).

    - `clip_eps`: how far a log-ratio may move from 0.
    - `clip_eps_high`: how far it may rise, if not by `clip_eps`.
    """

    def per_token(self, tokens: Tokens) -> tuple[Array, Array]:
        xp, (low, high) = tokens.call.xp, self._bounds(tokens)
        above = xp.logical_and(tokens.advantages > 0, tokens.log_ratio > high)
        below = xp.logical_and(tokens.advantages < 0, tokens.log_ratio < -low)
        held = xp.where(above, high, xp.where(below, -low, tokens.log_ratio))
        return -tokens.advantages * tokens.ratio(held), xp.logical_or(above, below)


@dataclass(frozen=True, kw_only=True)
class CISPO(Surrogate):
    """−clip(ρ, min_ratio, max_ratio) · A · log π, with the weight held constant (MiniMax 2025).

    `min_ratio` and `max_ratio` bound the probability ratio ρ, which weighs the advantage A. A
    clipped token keeps its gradient.
    """

    min_ratio: float = 0.0
    max_ratio: float = 5.0

    def __post_init__(self) -> None:
        low = checks.number("min_ratio", self.min_ratio, checks.NON_NEGATIVE)
        if low > checks.number("max_ratio", self.max_ratio, checks.LIMIT):
            raise ArgumentValueError(f"min_ratio {low} is above max_ratio {self.max_ratio}")

    def per_token(self, tokens: Tokens) -> tuple[Array, Array]:
        xp, low, high = tokens.call.xp, float(self.min_ratio), float(self.max_ratio)
        ratio = tokens.ratio(tokens.call.engine.stop_gradient(tokens.log_ratio))
        loss = -kinks.clip(xp, ratio, low, high) * tokens.advantages * tokens.log_probs
        return loss, xp.broadcast_to(xp.logical_or(ratio < low, ratio > high), loss.shape)


@dataclass(frozen=True, kw_only=True)
class SAPO(Surrogate):
    """−A · (4 / τ) · sigmoid(τ · (ρ − 1)), a smooth gate in place of a clip (Gao et al. 2025).

    τ is `tau_pos` where the advantage A is positive, and otherwise `tau_neg`. The larger it is, the
    sooner the gradient fades as the probability ratio ρ leaves 1.
    """

    tau_pos: float = 1.0
    tau_neg: float = 1.05

    def __post_init__(self) -> None:
        checks.number("tau_pos", self.tau_pos, checks.POSITIVE)
        checks.number("tau_neg", self.tau_neg, checks.POSITIVE)

    def per_token(self, tokens: Tokens) -> tuple[Array, Array]:
        xp, advantages = tokens.call.xp, tokens.advantages
        negative = xp.ones_like(advantages) * float(self.tau_neg)
        tau = xp.where(advantages > 0, float(self.tau_pos), negative)
        # Past 80 the gate is flat in float32, and a huge ρ would magnify its rounded slope.
        gap = kinks.clip(xp, tau * (tokens.ratio(tokens.log_ratio) - 1.0), -80.0, 80.0)
        return -advantages * 4.0 / (tau * (1.0 + xp.exp(-gap))), None
