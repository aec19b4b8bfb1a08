"""What the conformance suite's small cases cannot show."""

import mlx.core as mx
import numpy as np
import pytest
import torch
from torch.autograd.functional import jacobian
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import rlnn_mlx
import rlnn_torch

TOKENS, VOCABULARY = 700, 6000
RNG = np.random.default_rng(0)
HIDDEN, WEIGHT = RNG.normal(size=(TOKENS, 4)), RNG.normal(size=(VOCABULARY, 4))
IDS, MASK = RNG.integers(VOCABULARY, size=TOKENS), RNG.random(TOKENS) < 0.8


def test_many_blocks_of_tokens_give_the_gradient_of_full_logits(rl, native, host):
    def sliced(weight, frozen_head=False):
        arrays = native(HIDDEN), weight, native(IDS), native(MASK)
        return rl.linear_log_probs(*arrays, temperature=2.0, frozen_head=frozen_head).sum()

    def full(weight):
        logits = native(HIDDEN) @ weight.T
        return rl.token_log_probs(logits, native(IDS), native(MASK), temperature=2.0).sum()

    (ours, our_gradient), (theirs, gradient) = (
        rl.value_and_grad(f, native(WEIGHT)) for f in (sliced, full)
    )
    assert float(ours.value) == pytest.approx(float(theirs.value), rel=1e-5)
    np.testing.assert_allclose(host(our_gradient), host(gradient), atol=1e-5)
    assert not host(rl.value_and_grad(sliced, native(WEIGHT), True)[1]).any()


def test_a_bfloat16_gradient_is_accurate_for_confident_tokens(rl, native, host):
    def narrow(array):
        return rl.ENGINE.xp.astype(native(array), rl.ENGINE.xp.bfloat16)

    ids, weight = np.arange(8), narrow(np.eye(8))
    hidden, miss = narrow(9 * np.eye(8)), 1 / (np.exp(9) + 7)
    _, gradient = rl.value_and_grad(
        lambda weight: rl.linear_log_probs(hidden, weight, native(ids)).sum(), weight
    )
    np.testing.assert_allclose(host(gradient), 9 * miss * (8 * np.eye(8) - 1), rtol=2**-7)


def test_torch_holds_one_slice_and_skips_masked_tokens():
    products, largest = [], [0]

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            largest[0] = max(largest[0], result.numel() if torch.is_tensor(result) else 0)
            if op is torch.ops.aten.exp.default:
                products.append(len(result))
            return result

    hidden, weight = (torch.tensor(x, requires_grad=True) for x in (HIDDEN, WEIGHT))
    with Watch():
        scores = rlnn_torch.linear_log_probs(
            hidden, weight, torch.tensor(IDS), torch.tensor(MASK), entropy=True
        )
        sum(scores).sum().backward()
    assert largest[0] <= 2**20 < TOKENS * VOCABULARY / 4
    assert set(products) == {MASK.sum()}


def test_torch_takes_a_second_derivative():
    hidden, weight = (torch.tensor(x[:3], requires_grad=True) for x in (HIDDEN, WEIGHT))

    def scores(*layer):
        return tuple(rlnn_torch.linear_log_probs(*layer, torch.tensor([0, 2, 1]), entropy=True))

    assert torch.autograd.gradgradcheck(scores, (hidden, weight))


def test_torch_works_under_activation_checkpointing():
    hidden, weight = (torch.tensor(x[:3], requires_grad=True) for x in (HIDDEN, WEIGHT))

    def total(*layer):
        return rlnn_torch.linear_log_probs(*layer, torch.tensor([0, 2, 1])).sum()

    recomputed = checkpoint(total, hidden, weight, use_reentrant=False)
    ours, plain = (torch.autograd.grad(x, weight) for x in (recomputed, total(hidden, weight)))
    torch.testing.assert_close(ours, plain)


def test_mlx_takes_a_second_derivative():
    def total(hidden):
        return rlnn_mlx.linear_log_probs(hidden, mx.array([[0.0], [1.0]]), mx.array([1])).sum()

    curvature = mx.grad(lambda hidden: mx.grad(total)(hidden).sum())(mx.ones((1, 1)))
    assert curvature.item() == pytest.approx(-np.e / (1 + np.e) ** 2, rel=1e-5)


def test_torch_takes_a_batch_of_backward_passes():
    layer = tuple(torch.tensor(x) for x in (HIDDEN[:3], WEIGHT[:5], WEIGHT[:5, 0]))

    def scores(hidden, weight, bias):
        return rlnn_torch.linear_log_probs(hidden, weight, torch.tensor([0, 4, 1]), bias=bias)

    batched, plain = (jacobian(scores, layer, vectorize=x) for x in (True, False))
    torch.testing.assert_close(batched, plain)


def test_bfloat16_compiles(rl, native, host, compiled):
    def scores(*arrays):
        return rl.linear_log_probs(*arrays)

    xp = rl.ENGINE.xp
    arrays = *(xp.astype(native(x[:3]), xp.bfloat16) for x in (HIDDEN, WEIGHT)), native([0, 2, 1])
    np.testing.assert_allclose(host(compiled(scores)(*arrays)), host(scores(*arrays)), atol=1e-6)


def test_a_bias_of_minus_infinity_bans_a_token(rl, native, host):
    def both(bias):
        def total(hidden):
            arrays = hidden, native(WEIGHT[: len(bias)]), native([0, 2, 1])
            return sum(rl.linear_log_probs(*arrays, bias=native(bias), entropy=True)).sum()

        loss, gradient = rl.value_and_grad(total, native(HIDDEN[:3]))
        return np.append(host(gradient), host(loss.value))

    np.testing.assert_allclose(both([0.0, 1, 2, -np.inf]), both([0.0, 1, 2]), atol=1e-5)


def test_a_stray_id_shows_as_nan(rl, native, host):
    got = host(rl.linear_log_probs(native(HIDDEN[:3]), native(WEIGHT[:5]), native([-100, 4, 5])))
    assert np.isnan(got).tolist() == [True, False, True]


def both_policy_losses(rl):
    ids, old, gains = map(
        rl.ENGINE.from_numpy, (IDS[:9] % 20, np.full(9, -3, "f"), np.ones(9, "f"))
    )
    return (
        lambda x, weight: rl.linear_policy_loss(x, weight, ids, old, gains).value,
        lambda x, weight: rl.policy_loss(rl.linear_log_probs(x, weight, ids), old, gains).value,
    )


def test_a_known_loss_with_tied_embeddings_has_two_derivatives_and_passes():
    found, weight = [], torch.tensor(WEIGHT[:20] / 4, dtype=torch.float32, requires_grad=True)
    for loss in both_policy_losses(rlnn_torch):
        value = loss(weight[:9].tanh(), weight)
        passes = [torch.autograd.grad(value, weight, retain_graph=True)[0] for _ in range(2)]
        (first,) = torch.autograd.grad(value, weight, create_graph=True)
        found.append([*passes, first, *torch.autograd.grad(first.square().sum(), weight)])
    assert found[0][0].abs().max() > 0.01
    torch.testing.assert_close(*found)


def test_mlx_differentiates_a_known_loss_through_vmap_and_forwards():
    hidden, weight = mx.array(HIDDEN[:18].reshape(2, 9, 4) / 4), mx.array(WEIGHT[:20] / 4)

    def derivatives(loss):
        mapped = mx.grad(lambda x: mx.vmap(loss, (0, None))(x, weight).sum())(hidden)
        return mapped, mx.jvp(lambda x: loss(x, weight), [hidden[0]], [hidden[1]])[1][0]

    for ours, theirs in zip(*map(derivatives, both_policy_losses(rlnn_mlx)), strict=True):
        assert mx.abs(theirs).max() > 1e-3
        np.testing.assert_allclose(ours, theirs, atol=1e-6)
