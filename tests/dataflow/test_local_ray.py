"""A Ray that cannot be kept on this machine is refused. No test here starts a real one."""

import sys
from types import ModuleType, SimpleNamespace

import pytest
from toy_graph import MODELS, scaling

from rlnn_core.dataflow import RayExecutor, WorkerError, local_ray, ray_executor


@pytest.fixture
def ray(monkeypatch):
    """A stand-in with the internals that rlnn uses. It notes how `init` found them."""
    constants = SimpleNamespace(ENABLE_RAY_CLUSTER=True)

    class Node:
        def start_api_server(self):
            return "asked the clouds"

        def start_head_processes(self):
            return self.start_api_server()

    def init(address, **options):
        own = options.pop("_node_ip_address")
        found = own, options["resources"], constants.ENABLE_RAY_CLUSTER
        fake.started.append((*found, Node().start_head_processes()))

    fake, private = ModuleType("ray"), ModuleType("ray._private")
    vars(private).update(
        ray_constants=constants,
        node=SimpleNamespace(Node=Node),
        services=SimpleNamespace(get_node_ip_address=lambda: constants.ENABLE_RAY_CLUSTER),
        accelerators=SimpleNamespace(get_all_accelerator_resource_names=lambda: ["GPU", "TPU"]),
    )
    vars(fake).update(__version__="9.9", _private=private, init=init, started=[])
    vars(fake).update(is_initialized=lambda: False, shutdown=lambda: None)
    monkeypatch.setitem(sys.modules, "ray", fake)
    monkeypatch.setitem(sys.modules, "ray._private", private)
    monkeypatch.setitem(sys.modules, "ray.core.generated.gcs_pb2", None)
    for name in vars(private):
        monkeypatch.setitem(sys.modules, f"ray._private.{name}", None)
    monkeypatch.setattr(ray_executor, "require_extra", lambda *_: None)
    return fake


def test_ray_starts_with_every_way_out_closed(ray):
    local_ray.start_local(1, 0)
    assert ray.started == [("127.0.0.1", {"TPU": 0}, False, None)]


CHANGES = {
    "no module": lambda ray: delattr(ray._private, "node"),
    "no switch": lambda ray: delattr(ray._private.ray_constants, "ENABLE_RAY_CLUSTER"),
    "no server": lambda ray: delattr(ray._private.node.Node, "start_api_server"),
    "no list": lambda ray: vars(ray._private.accelerators).clear(),
    "unread switch": lambda ray: setattr(ray._private.services, "get_node_ip_address", lambda: 0),
    "another server": lambda ray: setattr(
        ray._private.node.Node, "start_head_processes", lambda self: self.start_other_server()
    ),
    "no address": lambda ray: setattr(ray, "init", lambda *_, **__: ray.started.append("anyhow")),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_ray_is_refused_before_it_starts(ray, change):
    CHANGES[change](ray)
    with pytest.raises(WorkerError, match=r"cannot keep Ray 9\.9 from reaching past.*ray_address"):
        RayExecutor([scaling("a", "tokens", "scaled")], MODELS)
    assert not ray.started


def test_waiting_needs_none_of_rays_internals(ray):
    executor = object.__new__(RayExecutor)
    executor._workers = {"net": object()}
    assert executor._restarting() == set()


@pytest.mark.slow
def test_the_installed_ray_can_be_kept_local():
    assert "TPU" in local_ray._internals(pytest.importorskip("ray").init)[2]
