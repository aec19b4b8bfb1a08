"""Each fused kernel, under the name of its function. Importing this loads numba."""

from collections.abc import Callable

from rlnn_core.arrays import HostArray
from rlnn_core.engine.cpu_kernels import activations, choices, estimators, groups, ppo_loss, scans

reverse_scan, gae_at_addresses = scans.reverse_scan, scans.gae_at_addresses

FUSED: dict[str, Callable[..., tuple[HostArray, ...] | None]] = {
    "gae": scans.gae,
    "masked_gae": estimators.masked_gae,
    "vtrace": estimators.vtrace,
    "n_step_returns": estimators.n_step_returns,
    "group_advantages": groups.group_advantages,
    "Categorical.sample": choices.sample,
    "tanh": activations.tanh,
    "whiten": estimators.whiten,
    "ppo_loss": ppo_loss.ppo_loss,
    "gaussian_ppo_loss": ppo_loss.gaussian_ppo_loss,
}
