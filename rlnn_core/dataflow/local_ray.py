"""Starting Ray so that it talks to nothing but this machine.

By default it looks for its address by routing to a public one, probes for TPUs, and asks three
clouds' metadata services who it is even with usage statistics off. Only Ray's
internals can stop all of that, so a Ray whose internals have changed is refused.
"""

import inspect
import os
import sys
from collections.abc import Callable
from types import ModuleType
from unittest.mock import patch

from rlnn_core.errors import WorkerError

_TESTED = "2.61.*"
_LOOPBACK = "127.0.0.1"
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the address loopback.
}


def start_local(cpus: int, gpus: int) -> None:
    paths = os.pathsep.join(map(os.path.abspath, sys.path))  # Workers import what this process can.
    with patch.dict(os.environ, _ENVIRONMENT, PYTHONPATH=paths):
        import ray

        try:
            node_type, constants, others = _internals(ray.init)
        except (ImportError, AttributeError, TypeError) as error:
            raise WorkerError(
                f"rlnn cannot keep Ray {ray.__version__} from reaching past this machine, so it "
                f"has not started it ({error}); install ray=={_TESTED}, or start Ray yourself and "
                "give its address as ray_address, or as RayExecutor's address"
            ) from error
        # The API server makes the metadata requests, and starts even with the dashboard off.
        with (
            patch.object(constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(node_type, "start_api_server", lambda *_, **__: None),
        ):
            ray.init(
                "local",
                _node_ip_address=_LOOPBACK,
                num_cpus=cpus,
                num_gpus=gpus,
                resources=dict.fromkeys(others, 0),
                include_dashboard=False,
                logging_level="ERROR",
            )


def _internals(init: Callable[..., object]) -> tuple[type, ModuleType, set[str]]:
    """Ray's class of nodes, its constants, and the accelerators that it would probe for.

    A name that is still there, but that Ray no longer reads, would be patched to no effect.
    """
    from ray._private import accelerators, node, ray_constants, services

    for owner, name, reader in (
        (ray_constants, "ENABLE_RAY_CLUSTER", services.get_node_ip_address),
        (node.Node, "start_api_server", node.Node.start_head_processes),
    ):
        if not hasattr(owner, name) or name not in inspect.unwrap(reader).__code__.co_names:
            raise AttributeError(f"it no longer uses {name}")
    init = inspect.unwrap(init)
    if "_node_ip_address" not in (*inspect.signature(init).parameters, *init.__code__.co_consts):
        raise TypeError("ray.init no longer takes _node_ip_address")
    others = set(accelerators.get_all_accelerator_resource_names()) - {"GPU"}
    return node.Node, ray_constants, others
