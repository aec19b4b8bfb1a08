"""Stable-Baselines3's rollout buffers, with an rlnn advantage estimator."""

import warnings
from typing import Any

import numpy as np
import torch

from rlnn_core.arrays import HostArray
from rlnn_core.blocks.hosting import STEP_FIELDS, no_effect, require_step_estimator
from rlnn_core.errors import ArgumentValueError, require_extra
from rlnn_core.protocols import AdvantageEstimator
from rlnn_core.records import Trajectory
from rlnn_torch import GAE
from rlnn_torch.engine import ENGINE

require_extra("sb3", "stable_baselines3")

from gymnasium import spaces  # noqa: E402
from stable_baselines3.common import buffers  # noqa: E402

__all__ = ["DictRolloutBuffer", "RolloutBuffer"]

_USUAL_LAMBDAS = (0.95, 1.0)
"""PPO's default and A2C's. A buffer is not told which of them it serves."""


class RolloutBuffer(buffers.RolloutBuffer):  # type: ignore[misc]
    """Stable-Baselines3's buffer, with rlnn's advantages. Pass it as `rollout_buffer_class`.

    Args:
        *args, **kwargs: Stable-Baselines3's own, which its model supplies.
        estimator: An `AdvantageEstimator`, given through `rollout_buffer_kwargs`. By default it is
            GAE at the model's own γ and λ.
    """

    _FOR_DICTS = "DictRolloutBuffer"

    def __init__(
        self, *args: object, estimator: AdvantageEstimator | None = None, **kwargs: object
    ):
        as_dict = any(isinstance(x, spaces.Dict) for x in (*args, *kwargs.values()))
        if as_dict and not isinstance(self, buffers.DictRolloutBuffer):
            raise ArgumentValueError(f"dict observations need rlnn's {self._FOR_DICTS}")
        super().__init__(*args, **kwargs)
        self.estimator = estimator
        if estimator is not None:
            require_step_estimator(ENGINE, estimator, "Stable-Baselines3")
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
        if self.gae_lambda != getattr(self.estimator, "lam", None):
            self._check_unused_lambda()
        return self.estimator

    def _check_unused_lambda(self) -> None:
        if self.gae_lambda not in _USUAL_LAMBDAS:
            message = no_effect("Stable-Baselines3", "gae_lambda", "estimator", self.gae_lambda)
            warnings.warn(message, stacklevel=2)

    def compute_returns_and_advantage(self, last_values: torch.Tensor, dones: HostArray) -> None:
        # SB3 has already added a time limit's bootstrap to its reward, so every end terminates.
        ended = np.vstack([self.episode_starts[1:], dones]) != 0
        successors = np.vstack(
            [self.values[1:], last_values.detach().float().cpu().numpy().ravel()]
        )
        columns = (self.rewards, self.values, successors, ended, np.zeros_like(ended))
        rewards, *rest = (torch.from_numpy(x).T for x in columns)
        fields: dict[str, Any] = dict(zip(STEP_FIELDS, rest, strict=True))
        estimate = self._current()(Trajectory(rewards, **fields))
        self.advantages, self.returns = (np.ascontiguousarray(x.numpy().T) for x in estimate)


class DictRolloutBuffer(RolloutBuffer, buffers.DictRolloutBuffer):  # type: ignore[misc]
    """`RolloutBuffer` for dict observations. It takes the same arguments, with `estimator`."""
