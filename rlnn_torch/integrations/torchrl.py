"""An rlnn advantage estimator as a TorchRL value estimator."""

from contextlib import nullcontext
from typing import Any, NoReturn

import torch

from rlnn_core.blocks.hosting import STEP_FIELDS, require_step_estimator
from rlnn_core.errors import ArgumentValueError, ShapeError, require_extra
from rlnn_core.protocols import AdvantageEstimator
from rlnn_core.records import Trajectory
from rlnn_torch.engine import ENGINE

require_extra("torchrl", "torchrl")

from tensordict.nn import dispatch  # noqa: E402
from torchrl.objectives.utils import hold_out_net  # noqa: E402
from torchrl.objectives.value import advantages as stock  # noqa: E402

__all__ = ["ValueEstimator"]

_REFUSED = {
    "gamma": "set it on the estimator, as in GAE(gamma, lam)",
    "lmbda": "set it on the estimator, as in GAE(gamma, lam)",
    "vectorized": "rlnn chooses its own kernel",
    "differentiable": "rlnn's advantages carry no gradient",
    "auto_reset_env": "rlnn bootstraps a time limit from the true next observation",
}


class ValueEstimator(stock.GAE):  # type: ignore[misc]
    """In place of TorchRL's `GAE`: call it on a rollout, or give it to `make_value_estimator`.

    It writes `advantage` and `value_target`, which TorchRL's PPO, A2C and REINFORCE losses read.

    Args:
        estimator: An `AdvantageEstimator` that needs no more than values and episode ends.
        value_network: The critic, or None if the rollout already holds its values.
        average_gae: Give the advantages a mean of 0 and a standard deviation of 1, as TorchRL does.
        time_dim: Which batch dimension is time. By default the one named so, or else the last.
        **options: TorchRL's other options, such as `shifted` and `group_key`.
    """

    def __init__(
        self,
        estimator: AdvantageEstimator,
        *,
        value_network: torch.nn.Module | None,
        average_gae: bool = False,
        time_dim: int | None = None,
        **options: object,
    ) -> None:
        require_step_estimator(ENGINE, estimator, "TorchRL")
        for name, reason in _REFUSED.items():
            given = options.pop(name, None)
            if given is not None and given is not False:
                raise ArgumentValueError(f"ValueEstimator cannot honour {name}: {reason}")
        # GAE's own constructor would add a γ and a λ, which could be changed to no effect.
        stock.ValueEstimatorBase.__init__(self, value_network=value_network, **options)
        self.estimator, self.average_gae, self.time_dim = estimator, average_gae, time_dim

    def __setattr__(self, name: str, value: object) -> None:
        if name in ("gamma", "lmbda"):
            raise ArgumentValueError(f"{name} has no effect here; assign a new estimator instead")
        super().__setattr__(name, value)

    def extra_repr(self) -> str:
        return repr(self.estimator)

    @stock._self_set_skip_existing  # type: ignore[untyped-decorator]
    @stock._self_set_grad_enabled  # type: ignore[untyped-decorator]
    @dispatch  # type: ignore[untyped-decorator]
    def forward(
        self,
        tensordict: Any,
        *,
        params: Any = None,
        target_params: Any = None,
        time_dim: int | None = None,
    ) -> Any:
        """Write the advantages and value targets into `tensordict`, and return it."""
        keys = self.tensor_keys
        if tensordict.batch_dims < 1:
            raise ShapeError("the TensorDict needs a batch dimension for time, and has none")
        if tensordict.get(keys.steps_to_next_obs, None) is not None:
            raise ArgumentValueError(
                f"{keys.steps_to_next_obs} gives each step its own discount, which rlnn's "
                "estimators cannot take; drop MultiStep, and use NStep in its place"
            )
        values, next_values, kept = self._values(tensordict, params, target_params)
        axis = self._get_time_dim(time_dim, tensordict)
        after = self._prepare_shifted_tensordict(tensordict, kept, axis)["next"]
        rewards, done = after[keys.reward], after[keys.done]
        terminated = after.get(keys.terminated, done)
        shapes = [tuple(x.shape) for x in (values, next_values, rewards, done, terminated)]
        if len(set(shapes)) > 1:
            raise ShapeError(
                "the value, next value, reward, done and terminated must have one shape, "
                f"got {shapes}; expand those that agents share"
            )
        valid = self._valid_mask(tensordict, kept, values)
        values, next_values, rewards = self._zero_invalid_values(
            values, next_values, rewards, valid
        )
        done = self._apply_valid_boundaries(done, valid, axis)
        advantages, targets = self._along(axis, rewards, values, next_values, terminated, done)
        if self.average_gae:
            advantages = self._normalize_advantage(advantages, valid, self._group_ids(tensordict))
        tensordict.set(keys.advantage, advantages).set(keys.value_target, targets)
        self._mask_shifted_output(tensordict, kept)
        self._mask_invalid_output(tensordict, valid)
        return tensordict

    def value_estimate(self, *args: object, **kwargs: object) -> NoReturn:
        """Refused. The losses that call this draw unrelated steps, which are not a trajectory."""
        raise ArgumentValueError(
            "ValueEstimator serves the losses that read an advantage, such as PPO's and A2C's; "
            "for this loss, keep TorchRL's own estimator"
        )

    def _values(self, data: Any, params: Any, target_params: Any) -> Any:
        """Each step's value, its successor's, and with `shifted` the steps that have both."""
        key, critic = self.tensor_keys.value, self.value_network
        if critic is None:
            return data[key], data["next"][key], data.get("shifted_valid", None)
        if params is not None:
            params = params.detach()
            target_params = params.clone(False) if target_params is None else target_params
        with hold_out_net(critic) if target_params is None else nullcontext():
            return self._call_value_nets(
                *(data, params, target_params, self.shifted, key),
                detach_next=True,
                vmap_randomness=self.vmap_randomness,
            )

    def _along(self, axis: int, *columns: torch.Tensor) -> list[torch.Tensor]:
        """The estimate, with every dimension but time taken as a batch dimension."""
        shape = columns[0].movedim(axis, -1).shape
        rewards, *rest = (x.movedim(axis, -1).reshape(-1, shape[-1]) for x in columns)
        fields: dict[str, Any] = dict(zip(STEP_FIELDS, rest, strict=True))
        fields["truncated"] = fields["truncated"] & ~fields["terminated"]
        estimate = self.estimator(Trajectory(rewards, **fields))
        return [x.reshape(shape).movedim(-1, axis).contiguous() for x in estimate]
