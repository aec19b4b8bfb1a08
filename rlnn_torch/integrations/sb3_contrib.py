"""sb3-contrib's `MaskablePPO` and `RecurrentPPO`, with an rlnn advantage estimator."""

from rlnn_core.blocks.hosting import refuse_replaced
from rlnn_core.errors import require_extra
from rlnn_core.protocols import AdvantageEstimator

require_extra("sb3-contrib", "stable_baselines3", "sb3_contrib")

import sb3_contrib  # noqa: E402
from sb3_contrib.common.maskable import buffers as maskable  # noqa: E402
from sb3_contrib.common.recurrent import buffers as recurrent  # noqa: E402

from rlnn_torch.integrations.sb3 import RolloutBuffer  # noqa: E402

__all__ = ["MaskableDictRolloutBuffer", "MaskableRolloutBuffer", "RecurrentPPO"]


class _Buffer(RolloutBuffer):
    def _check_unused_lambda(self) -> None:
        refuse_replaced("sb3-contrib", "estimator", self, {"gae_lambda": 0.95})


class MaskableRolloutBuffer(_Buffer, maskable.MaskableRolloutBuffer):  # type: ignore[misc]
    """`MaskablePPO`'s buffer, with rlnn's advantages. Pass it as `rollout_buffer_class`.

    Give it an `estimator` through `rollout_buffer_kwargs`. By default that is GAE at the model's
    own γ and λ.
    """

    _FOR_DICTS = "MaskableDictRolloutBuffer"


class MaskableDictRolloutBuffer(_Buffer, maskable.MaskableDictRolloutBuffer):  # type: ignore[misc]
    """`MaskableRolloutBuffer` for dict observations. It takes the same `estimator`."""


class _RecurrentBuffer(_Buffer, recurrent.RecurrentRolloutBuffer):  # type: ignore[misc]
    pass


class _RecurrentDictBuffer(_Buffer, recurrent.RecurrentDictRolloutBuffer):  # type: ignore[misc]
    pass


class RecurrentPPO(sb3_contrib.RecurrentPPO):  # type: ignore[misc]
    """sb3-contrib's model, which takes no buffer class, with rlnn's advantages.

    Args:
        *args, **kwargs: sb3-contrib's own.
        estimator: An `AdvantageEstimator`. By default it is GAE at the model's own γ and λ.
    """

    def __init__(
        self, *args: object, estimator: AdvantageEstimator | None = None, **kwargs: object
    ) -> None:
        self.estimator = estimator
        super().__init__(*args, **kwargs)

    def _setup_model(self) -> None:
        super()._setup_model()
        stock = vars(self)["rollout_buffer"]
        as_dict = isinstance(stock, recurrent.RecurrentDictRolloutBuffer)
        self.rollout_buffer = (_RecurrentDictBuffer if as_dict else _RecurrentBuffer)(
            *(self.n_steps, self.observation_space, self.action_space, stock.hidden_state_shape),
            device=self.device,
            gamma=self.gamma,
            gae_lambda=self.gae_lambda,
            n_envs=self.n_envs,
            estimator=self.estimator,
        )
