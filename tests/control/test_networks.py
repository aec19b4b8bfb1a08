"""What the conformance suite leaves: the factories, bad input, and other people's classes."""

import numpy as np
import pytest
import torch

import rlnn_core
import rlnn_torch
from rlnn_conformance import check_network
from rlnn_core import TensorData

OBSERVATIONS = np.random.default_rng(0).normal(size=(5, 3)).astype("f")


def networks(rl):
    return {
        "ActorCritic": rl.ActorCritic(rl.mlp(3, 2), rl.mlp(3, 1)),
        "QFunction": rl.QFunction(rl.mlp(3, 2)),
        "ContinuousQFunction": rl.ContinuousQFunction(rl.mlp(5, 1), rl.mlp(5, 1, seed=1)),
        "StochasticPolicy": rl.StochasticPolicy(rl.mlp(3, 4)),
        "DeterministicPolicy": rl.DeterministicPolicy(rl.mlp(3, 2), max_action=5),
    }


def test_each_class_meets_its_own_protocol_alone(rl):
    made = networks(rl)
    for name, network in made.items():
        assert [role for role in made if isinstance(network, getattr(rlnn_core, role))] == [name]


def test_the_factories_give_native_modules_that_agree(rl, native, host):
    import mlx.nn
    from flax import nnx

    base = {"torch": torch.nn.Module, "jax": nnx.Module, "mlx": mlx.nn.Module}[rl.ENGINE.name]
    images = np.random.default_rng(0).random((5, 2, 40, 37), "f")
    for build, inputs in (
        (lambda rl: rl.mlp(3, 2, hidden=[7], output_activation="tanh", seed=3), [OBSERVATIONS]),
        (lambda rl: rl.cnn((2, 40, 37), 2, extra_dim=3, seed=3), [images, OBSERVATIONS]),
    ):
        module, expected = build(rl), build(rlnn_torch)(*map(torch.tensor, inputs)).detach()
        assert isinstance(module, base)
        np.testing.assert_allclose(host(module(*map(native, inputs))), expected, atol=1e-5)


@pytest.mark.slow_on("jax")
def test_a_users_gradient_passes_through_policy_and_critic(rl, native, host):
    made = networks(rl)
    policy, critic = made["StochasticPolicy"], made["ContinuousQFunction"]
    fixed, noise = native(OBSERVATIONS), native(np.ones((5, 2)))

    def value(x):
        return critic.q_value(fixed, policy.sample_actions(x, noise=noise).actions).sum()

    _, gradient = rl.value_and_grad(value, fixed)
    nudge = 1e-2 * np.ones((5, 3))
    rise = host(value(native(OBSERVATIONS + nudge)) - value(native(OBSERVATIONS - nudge)))
    assert host(gradient).sum() == pytest.approx(rise / 2e-2, rel=1e-2)


def test_draws_follow_the_seed_and_actions_their_bound(rl):
    x = TensorData(OBSERVATIONS)
    first, again = networks(rl)["StochasticPolicy"], networks(rl)["StochasticPolicy"]
    assert first.sample_actions(x) == again.sample_actions(x) != again.sample_actions(x)
    actions = np.abs(networks(rl)["DeterministicPolicy"].act(TensorData(OBSERVATIONS * 99)).numpy())
    assert 1 < actions.max() <= 5


@pytest.mark.slow_on("jax")
def test_an_actor_steps_through_anyones_critic(rl):
    class Bowl:
        def q_value(self, observations, actions):
            return -((actions - 2) ** 2).sum(-1)

        twin_q_values = None

    policy, x = networks(rl)["DeterministicPolicy"], TensorData(OBSERVATIONS)
    losses = [policy.actor_step(x, Bowl())["actor_loss"].numpy() for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]


X, ROW = TensorData(OBSERVATIONS), TensorData.zeros((5,))
MISUSE = {
    "actions holds 2": lambda q: q.td_step(X, TensorData([0, 0, 0, 0, 2]), ROW),
    "targets holds nan": lambda q: q.td_step(X, ROW, TensorData([np.nan] * 5)),
    r"targets has shape \(5, 1\)": lambda q: q.td_step(X, ROW, TensorData.zeros((5, 1))),
    "takes 3 features": lambda q: q.q_values(TensorData.zeros((5, 4))),
    r"must be \[batch, ...\]": lambda q: q.q_values(TensorData.zeros((3,))),
    "observations belongs to numpy": lambda q: q.q_values(OBSERVATIONS),
    "array or TensorData": lambda q: q.q_values([[0.0, 0.0, 0.0]]),
    "tau must be in": lambda q: q.soft_update_target(2),
    "learning_rate": lambda q: q.set_learning_rate(-1),
    "cannot read": lambda q: q.load("nowhere.safetensors"),
}


@pytest.mark.parametrize("words", MISUSE)
def test_bad_input_is_named_and_the_network_still_trains(rl, words):
    q = rl.QFunction(rl.mlp(3, 2))
    before = q.q_values(X)
    with pytest.raises(rl.RlnnError, match=words):
        MISUSE[words](q)
    assert q.q_values(X) == before
    q.td_step(X, ROW, ROW)
    assert q.q_values(X) != before


@pytest.mark.parametrize("rl", ["jax", "mlx"], indirect=True)
def test_what_a_compiler_would_freeze_is_refused(rl, native):
    made, x = networks(rl), native(OBSERVATIONS)
    with pytest.raises(rl.TracingError, match="pass noise="):
        rl.ENGINE.compile(made["StochasticPolicy"].sample_actions)(x)
    with pytest.raises(rl.TracingError, match="compiles itself"):
        rl.ENGINE.compile(lambda x: made["QFunction"].td_step(x, x[:, 0], x[:, 0]))(x)


def test_a_users_class_can_be_checked():
    class Stuck(rlnn_torch.QFunction):
        def hard_update_target(self):
            pass

    assert check_network(rlnn_torch.QFunction, "QFunction", engine="torch").ok
    (failure,) = check_network(Stuck, "QFunction", engine="torch").failures
    assert failure.check == "QFunction.targets_move_only_when_asked"


@pytest.mark.parametrize("shape", [(6, 10, 1), (2, 39, 64)])
@pytest.mark.slow_on("jax")
def test_the_cnn_sees_every_pixel(rl, native, host, shape):
    module, images = rl.cnn(shape, 2), native(np.random.default_rng(0).random((16, *shape)))
    _, gradient = rl.value_and_grad(lambda x: module(x).sum(), images)
    assert host(gradient).any(axis=0).all()


def test_a_hard_update_copies_what_does_not_train_too():
    q = rlnn_torch.QFunction(torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 2)))
    q.q[0].running_mean += 1
    assert q.q_values(X) != q.target_q_values(X)
    q.hard_update_target()
    assert q.q_values(X) == q.target_q_values(X)


def test_mlx_modules_as_people_write_them():
    import mlx.core as mx
    from mlx import nn

    import rlnn_mlx

    module = nn.Sequential(nn.Linear(3, 3).freeze(), nn.relu, nn.Linear(3, 3))
    module.order = mx.array([1, 0])
    q = rlnn_mlx.QFunction(module)
    module.layers[0].bias += 1
    q.td_step(X, ROW, ROW)
    assert q.q_values(X) != q.target_q_values(X)
    q.hard_update_target()
    assert q.q_values(X) == q.target_q_values(X)
    module.unfreeze().layers[2].weight = module.layers[0].weight
    with pytest.raises(ValueError, match="would train apart"):
        rlnn_mlx.QFunction(module)


@pytest.mark.parametrize("view", [lambda x: x[:3, :4], lambda x: x[:4, :3].T])
def test_a_torch_weight_trains_alike_in_any_layout(view):
    import torch

    import rlnn_torch as rl

    whole = torch.randn(8, 8, generator=torch.Generator().manual_seed(0))
    before, observations, layers = whole.clone(), whole[:6, :4].clone(), []
    for weight in (view(whole).contiguous(), view(whole)):
        layers.append(layer := torch.nn.Linear(4, 3, bias=False))
        layer.weight = torch.nn.Parameter(weight)
        network = rl.QFunction(layer, learning_rate=0.1)
        for _ in range(3):
            network.td_step(observations, torch.arange(6) % 3, torch.ones(6))
    torch.testing.assert_close(layers[1].weight, layers[0].weight)
    assert (whole != before).sum() == (view(whole) != view(before)).sum() == 12
