"""The processes of jax.distributed."""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from rlnn_core.arrays import HostArray
from rlnn_core.errors import ConfigError, WorkerError
from rlnn_core.ranks import ArrayRanks, launcher, rank_timeout

_ADDRESS = "JAX_COORDINATOR_ADDRESS"


class JaxRanks(ArrayRanks):
    def __init__(self) -> None:
        self.rank, self.size = jax.process_index(), jax.process_count()

    def _stacked(self, own: HostArray) -> HostArray:
        return np.asarray(multihost_utils.process_allgather(own))


def join_processes() -> None:
    """Those that the environment names. It must come before JAX's first array."""
    if (launched := launcher()) is None or launched[0] != "jax" or jax.distributed.is_initialized():
        return
    if not (address := os.environ.get(_ADDRESS)):
        raise ConfigError(f"with JAX_NUM_PROCESSES, set {_ADDRESS} to process 0's HOST:PORT")
    if jax.config.values.get("jax_cpu_collectives_implementation") is None:
        jax.config.update("jax_cpu_collectives_implementation", "gloo")
    try:
        jax.distributed.initialize(
            address,
            int(os.environ["JAX_NUM_PROCESSES"]),
            launched[1],
            cluster_detection_method="deactivate",  # It would ask the clouds' metadata services.
            coordinator_bind_address=address,
            shutdown_timeout_seconds=rank_timeout(),
        )
    except (RuntimeError, ValueError) as error:
        raise WorkerError(f"cannot join JAX's other processes at {address}: {error}") from error
