"""Starting Ray so that it talks to nothing but this machine.

By default it looks for its address by routing to a public one, probes for TPUs, and asks three
clouds' metadata services who it is even with usage statistics off.
"""

import os
import sys
from unittest.mock import patch

_LOOPBACK = "127.0.0.1"
_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On any system, this makes the address loopback.
}


def start_local(cpus: int, gpus: int) -> None:
    paths = os.pathsep.join(map(os.path.abspath, sys.path))  # Workers import what this process can.
    with patch.dict(os.environ, _ENVIRONMENT, PYTHONPATH=paths):
        import ray
        from ray._private import accelerators, node, ray_constants

        others = set(accelerators.get_all_accelerator_resource_names()) - {"GPU"}
        # The API server makes the metadata requests, and starts even with the dashboard off.
        with (
            patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
            patch.object(node.Node, "start_api_server", lambda *_, **__: None),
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
