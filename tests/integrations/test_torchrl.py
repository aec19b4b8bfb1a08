import pytest
import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, GymEnv, StepCounter, TransformedEnv
from torchrl.modules import OneHotCategorical, ProbabilisticActor
from torchrl.objectives import A2CLoss, ClipPPOLoss, ReinforceLoss
from torchrl.objectives.value import GAE

import rlnn_jax
import rlnn_torch as rl
from rlnn_torch.integrations.torchrl import ValueEstimator

LIKE_TORCHRL = rl.GAE(0.9, 0.8)


def stock(**options):
    return GAE(gamma=0.9, lmbda=0.8, **options)


def ours(**options):
    return ValueEstimator(LIKE_TORCHRL, **options)


def networks():
    torch.manual_seed(0)
    logits = TensorDictModule(torch.nn.Linear(4, 2), ["observation"], ["logits"])
    actor = ProbabilisticActor(
        logits,
        ["logits"],
        distribution_class=OneHotCategorical,
        default_interaction_type=ExplorationType.RANDOM,
        return_log_prob=True,
    )
    return actor, TensorDictModule(torch.nn.Linear(4, 1), ["observation"], ["state_value"])


def rollout(shape=(3, 20), agents=()):
    """With terminations and time limits. The last batch dimension is named as time."""
    torch.manual_seed(1)
    each = (*shape, *agents)
    terminated = torch.rand(*each, 1) < 0.1
    after = {
        "observation": torch.randn(*each, 4),
        "reward": torch.randn(*each, 1),
        "terminated": terminated,
        "done": terminated | (torch.rand(*each, 1) < 0.1),
    }
    own = {"observation": torch.randn(*each, 4), "next": after}
    own |= {"mask": torch.rand(shape) < 0.8, "task": torch.randint(3, shape)}
    return TensorDict(own, shape, names=[*[None] * (len(shape) - 1), "time"])


def expect_same(got, expected):
    assert set(got.keys(True, True)) == set(expected.keys(True, True))
    for key, value in expected.items(True, True):
        torch.testing.assert_close(got[key], value, atol=1e-5, rtol=0)


@pytest.mark.parametrize("valid", [False, True])
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ({}, {}),
        ({"shape": (20,)}, {"average_gae": True}),
        ({"shape": (2, 3, 20)}, {"average_gae": True, "group_key": "task"}),
        ({"shape": (20, 3)}, {"time_dim": 0}),
        ({"agents": (2,)}, {}),
        ({}, {"shifted": True, "average_gae": True}),
        ({}, {"value_chunk_size": 2, "deactivate_vmap": True}),
    ],
)
def test_it_writes_what_torchrls_gae_writes(layout, options, valid):
    modules = [make(value_network=networks()[1], **options) for make in (ours, stock)]
    for module in modules:
        module.set_keys(advantage="gain", **({"valid": "mask"} if valid else {}))
    expect_same(*(module(rollout(**layout)) for module in modules))


def test_it_reads_stored_values_without_a_critic_or_when_told_to_skip_it():
    data = stock(value_network=networks()[1])(rollout())
    expect_same(ours(value_network=None)(data.exclude("advantage", "value_target")), data)
    data["state_value"] = data["next", "state_value"] = torch.ones(3, 20, 1)
    got, expected = (
        make(value_network=networks()[1], skip_existing=True)(data.clone())
        for make in (ours, stock)
    )
    assert (got["state_value"] == 1).all()
    expect_same(got, expected)


@pytest.mark.parametrize("kind", [ClipPPOLoss, A2CLoss, ReinforceLoss])
def test_a_loss_that_owns_it_has_torchrls_values_and_gradients(kind):
    def outcome(make):
        actor, critic = networks()
        with torch.no_grad():
            data = actor(rollout())
        loss = kind(actor, critic)
        loss.make_value_estimator(make(value_network=critic))
        terms = [x for name, x in sorted(loss(data).items()) if name.startswith("loss_")]
        return terms, torch.autograd.grad(sum(terms), [*actor.parameters(), *critic.parameters()])

    torch.testing.assert_close(outcome(ours), outcome(stock), atol=1e-5, rtol=0)


@pytest.mark.slow
def test_it_learns_cartpole_with_another_estimator():
    env, (actor, critic) = TransformedEnv(GymEnv("CartPole-v1"), StepCounter(200)), networks()
    env.set_seed(0)
    loss, ends = ClipPPOLoss(actor, critic), []
    estimate = ValueEstimator(rl.NStep(16), value_network=critic, average_gae=True)
    optimizer = torch.optim.Adam(loss.parameters(), 0.05)
    for _ in range(6):
        with torch.no_grad():
            data = estimate(env.rollout(400, actor, break_when_any_done=False))
        ends.append(data["next", "done"].sum())
        for _ in range(8):
            terms = loss(data)
            optimizer.zero_grad()
            (terms["loss_objective"] + terms["loss_critic"]).backward()
            optimizer.step()
    assert ends[-1] < ends[0] / 2


@pytest.mark.parametrize(
    ("estimator", "options", "message"),
    [
        (rl.VTrace(), {}, "needs log_ratios, which TorchRL cannot give"),
        (rl.ReinforcePlusPlus(), {}, "across episodes"),
        (rlnn_jax.GAE(), {}, "from rlnn_torch"),
        (rl.GAE(), {"gamma": 0.9}, "set it on the estimator"),
        (rl.GAE(), {"lmbda": 0.0}, "set it on the estimator"),
        (rl.GAE(), {"differentiable": True}, "no gradient"),
        (rl.GAE(), {"auto_reset_env": True}, "true next observation"),
    ],
)
def test_what_it_cannot_honour_is_refused_when_it_is_built(estimator, options, message):
    with pytest.raises(rl.RlnnError, match=message):
        ValueEstimator(estimator, value_network=None, **options)


def test_what_it_cannot_honour_is_refused_when_it_is_used():
    module = ours(value_network=networks()[1])
    with pytest.raises(rl.ArgumentValueError, match="assign a new estimator"):
        module.gamma = 0.5
    with pytest.raises(rl.ArgumentValueError, match="its own discount"):
        module(rollout().set("steps_to_next_obs", torch.ones(3, 20)))
    with pytest.raises(rl.ShapeError, match="one shape"):
        module(rollout(agents=(2,)).set(("next", "reward"), torch.ones(3, 20, 1)))
    with pytest.raises(rl.ArgumentValueError, match="keep TorchRL's own"):
        module.value_estimate(rollout())
