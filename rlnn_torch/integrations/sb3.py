"""Stable-Baselines3's rollout buffers, with an rlnn advantage estimator."""

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ArgumentValueError, require_extra
from rlnn_core.protocols import AdvantageEstimator
from rlnn_core.records import Trajectory
from rlnn_torch import GAE
from rlnn_torch.integrations._hosts import require_estimator

require_extra("sb3", "stable_baselines3")

from gymnasium import spaces  # noqa: E402
from stable_baselines3.common import buffers  # noqa: E402

__all__ = ["DictRolloutBuffer", "RolloutBuffer"]

_FIELDS = ("values", "next_values", "terminated", "truncated")


class RolloutBuffer(buffers.RolloutBuffer):  # type: ignore[misc]
    """Stable-Baselines3's buffer, with rlnn's advantages. Pass it as `rollout_buffer_class`.

    Args:
        *args, **kwargs: Stable-Baselines3's own, which its model supplies.
        estimator: An `AdvantageEstimator`, given through `rollout_buffer_kwargs`. By default it is
            GAE at the model's own γ and λ.
    """

    def __init__(
        self, *args: object, estimator: AdvantageEstimator | None = None, **kwargs: object
    ):
        as_dict = any(isinstance(x, spaces.Dict) for x in (*args, *kwargs.values()))
        if as_dict and not isinstance(self, buffers.DictRolloutBuffer):
            raise ArgumentValueError("dict observations need rlnn's DictRolloutBuffer")
        super().__init__(*args, **kwargs)
        self.estimator = estimator
        if estimator is not None:
            require_estimator(estimator, "Stable-Baselines3", _FIELDS)
            if "terminated" not in getattr(estimator, "requires", ()):
                raise ArgumentValueError(
                    f"{type(estimator).__name__} reads no terminated, so would run across episodes"
                )
        self._current()

    def __repr__(self) -> str:
        if "estimator" not in vars(self):  # Its constructor has raised.
            return object.__repr__(self)
        size = f"buffer_size={self.buffer_size}, n_envs={self.n_envs}"
        return f"{type(self).__name__}({size}, estimator={self.estimator!r})"

    def _current(self) -> AdvantageEstimator:
        """A callback may change the buffer's γ and λ between rollouts."""
        if self.estimator is None:
            return GAE(self.gamma, self.gae_lambda)
        if (gamma := getattr(self.estimator, "gamma", self.gamma)) != self.gamma:
            raise ArgumentValueError(
                f"{type(self.estimator).__name__} has gamma={gamma}, but the model bootstraps "
                f"time limits with gamma={self.gamma}; make them equal"
            )
        return self.estimator

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: HostArray) -> None:
        # SB3 has already added a time limit's bootstrap to its reward, so every end terminates.
        ended = np.vstack([self.episode_starts[1:], dones]) != 0
        successors = np.vstack(
            [self.values[1:], last_values.detach().float().cpu().numpy().ravel()]
        )
        columns = (self.rewards, self.values, successors, ended, np.zeros_like(ended))
        rewards, *rest = (torch.from_numpy(x).T for x in columns)
        estimate = self._current()(Trajectory(rewards, **dict(zip(_FIELDS, rest, strict=True))))  # type: ignore[arg-type]
        self.advantages, self.returns = (np.ascontiguousarray(x.numpy().T) for x in estimate)


class DictRolloutBuffer(RolloutBuffer, buffers.DictRolloutBuffer):  # type: ignore[misc]
    """`RolloutBuffer` for dict observations. It takes the same arguments, with `estimator`."""
