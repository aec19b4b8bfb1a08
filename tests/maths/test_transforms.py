"""The frameworks' own transforms, used as their users use them."""

import subprocess
import sys

import jax
import numpy as np
import pytest
import torch

import rlnn_jax
import rlnn_torch
from rlnn_core import TensorData


def whole_ppo_loss(rl, log_probs, values, trajectory, mask):
    advantages, returns = rl.GAE()(trajectory)
    tokens = rl.masked_gae(trajectory.rewards, trajectory.values, mask).advantages
    old = trajectory.next_values * 0.1
    policy = rl.ClippedPolicyLoss()(log_probs, old, rl.whiten(advantages, mask) + tokens, mask)
    value = rl.ClippedValueLoss()(values, trajectory.values, returns, mask)
    entropy = rl.aggregate(rl.Categorical(values).entropy())
    total = policy.value + value.value + rl.reference_kl_penalty(log_probs, old, mask) - entropy
    return rl.Loss(total, policy.metrics)


def arguments(rl, make, shape=(2, 4)):
    rng = np.random.default_rng(0)
    a, b, c, d, e = (make(rng.standard_normal(shape, "f")) for _ in range(5))
    trajectory = rl.Trajectory(c, values=d, next_values=e, terminated=make(rng.random(shape) < 0.3))
    return a * 0.3, b, trajectory, make(rng.random(shape) < 0.8)


@pytest.mark.slow
def test_generated_code_equals_eager(rl, native, host):
    """Inductor, XLA and MLX's C++ kernels, on pytrees in and out."""

    def step(*given):
        return rl.value_and_grad(lambda *given: whole_ppo_loss(rl, *given), *given)

    given = arguments(rl, native)
    (loss, gradient), (eager, eager_gradient) = rl.ENGINE.compile(step)(*given), step(*given)
    assert isinstance(loss, rl.Loss)
    np.testing.assert_allclose(host(loss.value), host(eager.value), rtol=1e-5)
    np.testing.assert_allclose(host(gradient), host(eager_gradient), atol=1e-6)
    assert host(gradient).any()


def test_a_trajectory_can_be_built_inside_compiled_code(rl, native, host, compiled):
    def estimate(x):
        return rl.GAE(0.5, 1.0)(rl.Trajectory(x, values=x * 0, next_values=x * 0, terminated=x < 0))

    assert host(compiled(estimate)(native([[1.0, 1.0]])).returns).tolist() == [[1.5, 1.0]]


def test_settings_may_be_traced_arrays(rl, native, host, compiled):
    x = native([[1.0, 1.0]])
    returns = compiled(lambda gamma: rl.masked_gae(x, x * 0, x, gamma, 1.0).returns)
    assert [host(returns(native(g)))[0, 0] for g in (0.5, 0.25)] == [1.5, 1.25]


def test_torch_compiles_once_and_follows_new_shapes_and_settings():
    torch.compiler.reset()
    graphs = []

    def counting(graph, inputs):
        graphs.append(graph)
        return graph.forward

    loss = torch.compile(rlnn_torch.ppo_policy_loss, fullgraph=True, backend=counting)
    for _ in range(3):
        loss(torch.ones(2, 3), torch.zeros(2, 3), torch.ones(2, 3))
    assert len(graphs) == 1
    for size, eps in [(4, 0.1), (5, 0.3), (6, 0.4)]:
        x = torch.ones(2, size)
        assert float(loss(x, x * 0, x, None, eps)) == pytest.approx(-1 - eps)


def test_torch_never_leaves_the_device_or_reads_a_value():
    """The meta device has no data, so a copy to the host or a sync would raise."""
    given = arguments(rlnn_torch, lambda x: torch.from_numpy(x).to("meta"))
    loss = whole_ppo_loss(rlnn_torch, *given)
    tuner = rlnn_torch.EntropyTuner(device="meta")
    positions = rlnn_torch.response_logp_positions(torch.ones(2, dtype=int, device="meta"), 3)
    outputs = [
        loss.value,
        *loss.metrics.values(),
        positions,
        *tuner.step(tuner.init(), given[0], -1)[0],
    ]
    assert all(output.is_meta for output in outputs)


@pytest.mark.slow
def test_jax_stays_on_a_second_device():
    script = """
import jax, jax.numpy as jnp
jax.config.update("jax_num_cpu_devices", 2)
import rlnn_jax as rl
second = jax.devices()[1]
x = jax.device_put(jnp.ones((2, 3)), second)
outputs = [*rl.gae(x, x, x, terminated=x), *rl.masked_gae(x, x, x), rl.ppo_policy_loss(x, x, x)]
outputs += [rl.response_logp_positions(x[0].astype(int), 2)]
outputs += rl.EntropyTuner(device="cpu:1").init()
agent = rl.PPO("CartPole-v1", rl.PPOConfig(rollout_steps=2), device="cpu:1").learn(16)
assert all(y.devices() == {second} for y in [*outputs, agent.actor.weight0[...]])
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_jax_transforms_take_a_trajectory():
    trajectory = arguments(rlnn_jax, jax.numpy.asarray)[2]
    mapped = jax.jit(jax.vmap(rlnn_jax.GAE()))(trajectory)
    np.testing.assert_allclose(mapped.returns, rlnn_jax.GAE()(trajectory).returns, atol=1e-6)


def test_value_and_grad_of_tensor_data(rl):
    values, zeros = TensorData([1, 3]), TensorData.zeros(2)
    loss, gradient = rl.value_and_grad(rl.ClippedValueLoss(), values, values, zeros)
    assert (loss.value, gradient) == (TensorData(2.5), TensorData([0.5, 1.5]))
    assert loss.metrics["clip_fraction"] == TensorData(0)


def test_torch_gradients_in_inference_mode_and_under_vmap():
    def gradient(advantages):
        x = torch.zeros(2)
        return rlnn_torch.value_and_grad(rlnn_torch.ClippedPolicyLoss(), x, x, advantages)[1]

    with torch.inference_mode():
        assert gradient(torch.ones(2)).tolist() == [-0.5, -0.5]
        with pytest.raises(ValueError, match="x holds nan"):
            rlnn_torch.value_and_grad(rlnn_torch.aggregate, TensorData([np.nan]))
    assert torch.vmap(gradient)(torch.ones(3, 2)).tolist() == [[-0.5, -0.5]] * 3


@pytest.mark.slow
def test_torch_needs_no_new_graph_for_each_length_or_annealed_setting():
    torch.compiler.reset()

    @torch.compile(fullgraph=True, dynamic=True, backend="aot_eager")
    def loss(x, eps):
        advantages = rlnn_torch.masked_gae(x, x * 0, x, whiten=False, lam=1.0).advantages
        return rlnn_torch.ppo_policy_loss(x, x * 0, advantages, None, eps)

    for i, length in enumerate([4, 5, 8, 9, 16, 17, 33, 34, 65, 130, 260, 520]):
        eps = 0.3 - 0.01 * i
        assert float(loss(torch.ones(2, length), eps)) == pytest.approx(
            -(1 + eps) * (length + 1) / 2
        )
