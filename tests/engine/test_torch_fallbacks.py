"""With any private name of Torch's hidden, rlnn takes a plain path to the same values."""

import runpy
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import rlnn_torch as rl
from rlnn_torch.kernels import adam, availability
from rlnn_torch.runtime import Network

PROBES = (
    "_is_tracing",
    "_are_functorch_transforms_active",
    "_len_torch_dispatch_stack",
    "_dispatch_tls_is_dispatch_key_included",
)


class Without:
    """A module less one name. Torch itself still needs that name, so only rlnn is shown this."""

    def __init__(self, module, hidden, **replaced):
        vars(self).update(replaced, module=module, hidden=hidden)

    def __getattr__(self, name):
        if name == self.hidden:
            raise AttributeError(name)
        return getattr(self.module, name)


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def trained():
    runtime = rl.ENGINE.runtime("cpu")
    modules = [runtime.module(None, {"w": random(3, n).numpy()}) for n in (4, 5)]
    settings = rl.Adam(weight_decay=0.1, max_grad_norm=0.5, eps=1e-3)
    optimizer = runtime.optimizer(modules, settings, rate_factors=[1.0, 0.5])

    def loss(first, second):
        return rl.Loss((first.w**2).sum() + second.w.sin().sum(), {})

    norms = [optimizer.minimize(loss, torch.tensor(0.1))[1] for _ in range(5)]
    return norms, [runtime.weights(x) for x in modules], optimizer.moments()


@pytest.mark.parametrize(
    "name", ["_fused_adamw_", "_foreach_norm", "_foreach_mul_", "_foreach_add_"]
)
@pytest.mark.parametrize("fault", ["gone", "takes other arguments"])
def test_adam_without_a_kernel(monkeypatch, name, fault):
    expected = trained()
    replaced = {} if fault == "gone" else {name: lambda: None}
    monkeypatch.setattr(adam, "torch", Without(torch, name, **replaced))
    torch.testing.assert_close(trained(), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", PROBES)
def test_kernels_stand_aside_without_a_probe(monkeypatch, name):
    rewards, values, following = random(3, 2, 9)

    def advantages():
        return rl.gae(rewards, values, following, terminated=rewards > 1).advantages

    expected = advantages()
    assert not availability.is_transformed()
    monkeypatch.setattr(availability, "torch", Without(torch, "", _C=Without(torch._C, name)))
    assert rl.ENGINE.host_views([rewards]) is None
    torch.testing.assert_close(advantages(), expected)


def test_the_import_survives_without_torchs_bindings(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", Without(torch, "_C"))
    assert runpy.run_path(availability.__file__)["is_transformed"]()


def test_scores_without_the_level_of_forward_mode(monkeypatch):
    def scored():
        hidden, weight = random(2, 3, 4).requires_grad_(), random(7, 4).requires_grad_()
        log_probs = rl.linear_log_probs(hidden, weight, torch.arange(6).reshape(2, 3))
        return log_probs, torch.autograd.grad(log_probs.sum(), (hidden, weight))

    expected = scored()
    monkeypatch.setattr(availability, "forward_ad", SimpleNamespace())
    assert not rl.ENGINE.is_constant(torch.ones(1))
    torch.testing.assert_close(scored(), expected)


def test_a_network_without_the_table_of_parameters():
    network = rl.ENGINE.runtime("cpu").module(
        lambda _, weights, x: weights["w"] * x, {"w": np.arange(3.0)}
    )
    torch.testing.assert_close(Network.forward(Without(network, "_parameters"), 2), network(2))
