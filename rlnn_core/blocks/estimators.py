"""Implementations of `AdvantageEstimator` that run along time. Each honours a `mask`."""

from abc import ABC, abstractmethod
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

from rlnn_core.arguments import checks
from rlnn_core.arguments.binding import Bound
from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.maths.advantages import gae, masked_gae
from rlnn_core.maths.returns import n_step_returns
from rlnn_core.maths.token_returns import reinforce_pp_advantages, remax_advantages
from rlnn_core.maths.vtrace import vtrace
from rlnn_core.records import Estimate, Trajectory, require_fields

_WITH_CRITIC = ("values", "next_values", "terminated")


class Estimator(Bound, ABC):
    requires: ClassVar[tuple[str, ...]] = ()

    def __call__(self, trajectory: Trajectory[A]) -> Estimate[A]:
        require_fields(trajectory, self.requires, type(self).__name__)
        return self._run(self._estimate, trajectory=trajectory)

    @abstractmethod
    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]: ...


def _flags(trajectory: Trajectory[Array]) -> dict[str, Array]:
    return {name: getattr(trajectory, name) for name in ("terminated", "truncated", "mask")}


@dataclass(frozen=True)
class GAE(Estimator):
    """Generalised advantage estimation, as in `gae`. Its returns are the λ-returns.

    - `gamma`: the discount.
    - `lam`: λ, from 0 (trust the critic after one step) to 1 (trust only the rewards).
    """

    gamma: float = 0.99
    lam: float = 0.95
    requires: ClassVar[tuple[str, ...]] = _WITH_CRITIC

    def __post_init__(self) -> None:
        checks.settings(self, gamma=checks.UNIT, lam=checks.UNIT)

    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]:
        rewards, values, next_values = trajectory[:3]
        return gae(
            rewards, values, next_values, **_flags(trajectory), gamma=self.gamma, lam=self.lam
        )


@dataclass(frozen=True)
class NStep(Estimator):
    """The returns of `n_step_returns`, and as advantages those returns less the critic's values.

    - `n`: how many rewards to add up before the critic's value takes over.
    - `gamma`: the discount.
    """

    n: int
    _: KW_ONLY
    gamma: float = 0.99
    requires: ClassVar[tuple[str, ...]] = _WITH_CRITIC

    def __post_init__(self) -> None:
        checks.whole_number("n", self.n, least=1)
        checks.settings(self, gamma=checks.UNIT)

    def __hash__(self) -> int:
        # Torch 2.11's compiler hashes an instance before it has an `n`.
        return hash((getattr(self, "n", None), self.gamma))

    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]:
        rewards, values, next_values = trajectory[:3]
        call = Call(rewards=rewards, values=values, mask=trajectory.mask)
        call.same_shape()
        returns = n_step_returns(
            rewards, next_values, **_flags(trajectory), n=self.n, gamma=self.gamma
        )
        return Estimate(returns - call.constant("values", call.mask()), returns)


@dataclass(frozen=True, kw_only=True)
class VTrace(Estimator):
    """Advantages and returns for data from another policy, as in `vtrace`.

    - `gamma`: the discount.
    - `lam`: λ, from 0 (trust the critic after one step) to 1 (trust only the rewards).
    - `rho_max`: the cap on the importance ratio that weighs each step's error in the returns.
    - `c_max`: the cap on the ratio that carries later errors back.
    - `pg_rho_max`: the cap on the ratio that weighs the advantages.
    """

    gamma: float = 0.99
    lam: float = 1.0
    rho_max: float = 1.0
    c_max: float = 1.0
    pg_rho_max: float = 1.0
    requires: ClassVar[tuple[str, ...]] = (*_WITH_CRITIC, "log_ratios")

    def __post_init__(self) -> None:
        checks.settings(self, gamma=checks.UNIT, lam=checks.UNIT)
        checks.settings(self, rho_max=checks.LIMIT, c_max=checks.LIMIT, pg_rho_max=checks.LIMIT)

    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]:
        rewards, values, next_values = trajectory[:3]
        options = {**_flags(trajectory), **self._settings()}
        return vtrace(rewards, values, next_values, trajectory.log_ratios, **options)


@dataclass(frozen=True, kw_only=True)
class TokenGAE(Estimator):
    """GAE over the counted tokens of each row, as in `masked_gae`. Each row is one episode.

    - `gamma`: the discount.
    - `lam`: λ, from 0 (trust the critic after one step) to 1 (trust only the rewards).
    - `whiten`: give the batch's advantages a mean of 0 and a variance of 1.
    - `ddof`: the variance for whitening is divided by n − `ddof`, which is 0 or 1.
    """

    gamma: float = 1.0
    lam: float = 0.95
    whiten: bool = True
    ddof: int = 0
    requires: ClassVar[tuple[str, ...]] = ("values", "mask")

    def __post_init__(self) -> None:
        checks.settings(self, gamma=checks.UNIT, lam=checks.UNIT)
        checks.switch("whiten", self.whiten)
        checks.whole_number("ddof", self.ddof, most=1)

    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]:
        return masked_gae(
            trajectory.rewards, trajectory.values, trajectory.mask, **self._settings()
        )


@dataclass(frozen=True, kw_only=True)
class ReinforcePlusPlus(Estimator):
    """Whitened rewards-to-go, as in `reinforce_pp_advantages`. Each row is one episode.

    - `gamma`: the discount.
    - `ddof`: the variance for whitening is divided by n − `ddof`, which is 0 or 1.
    """

    gamma: float = 1.0
    ddof: int = 0

    def __post_init__(self) -> None:
        checks.settings(self, gamma=checks.UNIT)
        checks.whole_number("ddof", self.ddof, most=1)

    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]:
        return reinforce_pp_advantages(trajectory.rewards, trajectory.mask, **self._settings())


@dataclass(frozen=True)
class ReMax(Estimator):
    """Rewards-to-go less the greedy answer's reward, as in `remax_advantages`.

    Each row is one episode, and the trajectory's `baselines` holds its greedy reward.
    """

    requires: ClassVar[tuple[str, ...]] = ("baselines",)

    def _estimate(self, trajectory: Trajectory[Array]) -> Estimate[Array]:
        return remax_advantages(trajectory.rewards, trajectory.baselines, trajectory.mask)
