"""Statistics of values whose squares overflow or underflow."""

from contextlib import nullcontext

import jax
import numpy as np
import pytest
import torch

import rlnn_core
import rlnn_torch
from rlnn_core.engine.numpy_engine import ENGINE
from rlnn_core.memory_rl.norms import STATISTIC, Norm

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
slow = pytest.mark.slow

SHAPES = np.array([[1e-20, 2e-20, 3e-20, 1], [-1, 1, 1, 0.5], [1, 1 - 2**-20, 1, 1], [1, 1, 1, 1]])
SIZES = {
    "f": [np.finfo("f").max, 1e30, 1e20, 1e19, 3e6, 1, 1e-7, 1e-22, 1e-30],
    "d": [np.finfo("d").max, 1e200, 1e154, 1e20, 1, 1e-30, 1e-161, 1e-290],
}
PULL = np.array([1.0, -2.0, 0.5, 3.0])


def rows_of(dtype):
    """Each shape at each size, and the same in float64 at a size near 1, with that size."""
    rows = np.concatenate([SHAPES * size for size in SIZES[dtype]]).astype(dtype)
    shifts = np.frexp(np.abs(rows).max(1, keepdims=True))[1] - 1
    return rows, np.ldexp(rows.astype("d"), -shifts), np.ldexp(1.0, shifts)


def standard(rows, ddof=0):
    shifted = rows - rows[..., :1]
    centred = shifted - shifted.mean(-1, keepdims=True)
    std = centred.std(-1, ddof=ddof, keepdims=True)
    return centred / np.where(std == 0, 1, std), std


def assert_close(got, expected, dtype="f"):
    limit = 3e-6 if dtype == "f" else 1e-14
    np.testing.assert_allclose(got, expected, rtol=limit, atol=limit)


@pytest.fixture(params=["f", pytest.param("d", marks=slow)])
def dtype(request):
    with jax.enable_x64(True) if request.param == "d" else nullcontext():
        yield request.param


@pytest.fixture(params=["eager", pytest.param("compiled", marks=slow)])
def staged(request, rl):
    if request.param == "eager":
        return lambda fn: fn
    return lambda fn: rl.ENGINE.compile(fn, generate_code=rl.ENGINE.name == "jax")


@pytest.mark.parametrize("dtype", "fd")
def test_numpy_and_its_kernels(dtype):
    rows, plain, sizes = rows_of(dtype)
    ids, mask = np.repeat(np.arange(len(rows)), 4), np.ones(4, bool)
    expected = standard(plain, ddof=1)[0]
    assert_close(rlnn_core.group_advantages(rows, eps=0.0), expected, dtype)
    assert_close(rlnn_core.group_advantages(rows.ravel(), ids, eps=0.0), expected.ravel(), dtype)
    assert (rlnn_core.group_signal(rows).keep == expected.any(1, keepdims=True)).all()
    # One at a time, since a kernel declines a whole call for one row's sake.
    for row, scaled, size, right in zip(rows, plain, sizes, expected, strict=True):
        host = rlnn_core.TensorData(row, dtype=row.dtype.name)
        assert_close(rlnn_core.whiten(host, ddof=1, eps=0.0).numpy(), right, dtype)
        assert_close(rlnn_core.whiten(row, mask, ddof=1, eps=0.0, eps_on="std"), right, dtype)
        for scale in ("group", "batch"):
            got = rlnn_core.group_advantages(row[None], scale=scale, eps=0.0)
            assert_close(got[0], right, dtype)
        half = rlnn_core.group_advantages(row[None] / 2, scale="none")
        assert_close(half[0] / size * 2, scaled - scaled.mean(), dtype)


@pytest.mark.parametrize("ids", [None, np.zeros(4096, int)])
@pytest.mark.parametrize("scale", ["none", "batch"])
def test_an_outlier_costs_the_rest_of_its_group_no_digits(ids, scale):
    rewards = np.random.default_rng(0).standard_normal(4096, "f")
    rewards[:2] = 1e6, -1e6
    exact = rewards.astype("d")
    exact = (exact - exact.mean()) / (exact.std(ddof=1) if scale == "batch" else 1)
    got = rlnn_core.group_advantages(
        rewards if ids is not None else rewards[None], ids, scale=scale
    )
    assert np.abs(got.ravel() - exact)[2:].max() < 1e-4 * np.abs(exact[2:]).max()


def test_the_kernels_square_of_a_sum_does_not_overflow():
    rewards = np.append(0.0, np.full(99, 1e153))[None]
    np.testing.assert_allclose(rlnn_core.group_advantages(rewards), [[-9.9] + [0.1] * 99])


@pytest.mark.parametrize("size", [1e-30, 1e-9, 1e-3, 1e20])
def test_eps_keeps_its_meaning_at_any_size(size):
    x = (np.array([[1.0, 2.0, 4.0, 9.0]]) * size).astype("f")
    centred, std, ids = x - x.mean(dtype="d"), x.std(dtype="d"), np.zeros(4, int)
    for eps in (1e-30, 1e-8, 1.0):
        pairs = [
            (rlnn_core.whiten(x, eps=eps), np.sqrt(std**2 + eps)),
            (rlnn_core.whiten(x, eps=eps, eps_on="std"), std + eps),
            (rlnn_core.group_advantages(x[0], ids, ddof=0, eps=eps)[None], std + eps),
            (rlnn_core.group_advantages(x, scale="batch", ddof=0, eps=eps), std + eps),
        ]
        for got, divisor in pairs:
            np.testing.assert_allclose(got, centred / divisor, rtol=3e-6, atol=1e-6 * std / divisor)


def test_whitening_and_its_gradient(rl, host, dtype, staged):
    rows, plain, sizes = rows_of(dtype)
    pull, xp = rl.ENGINE.from_numpy(PULL.astype(dtype)), rl.ENGINE.xp

    def both(rows):
        def total(rows):
            whitened = rl.ENGINE.vmap(lambda x: rl.whiten(x, eps=0.0))(rows)
            return xp.sum(whitened * pull), whitened

        (_, whitened), gradient = rl.ENGINE.value_and_grad(total, rows)
        return [whitened, gradient]

    whitened, gradient = map(host, staged(both)(rl.ENGINE.from_numpy(rows)))
    expected, std = standard(plain)
    assert_close(whitened, expected, dtype)
    slopes = PULL - PULL.mean() - expected * (expected * PULL).mean(1, keepdims=True)
    # At the largest size the gradient is subnormal.
    assert np.isfinite(gradient).all()
    assert_close((gradient * np.where(std == 0, 1, std * sizes))[4:], slopes[4:], dtype)


@pytest.mark.parametrize("by", ["rows", pytest.param("ids", marks=slow)])
def test_each_group_has_its_own_size(rl, host, dtype, staged, by):
    rows, plain, _ = rows_of(dtype)
    arrays = [rows] if by == "rows" else [rows.T.ravel(), np.tile(np.arange(len(rows)), 4)]
    run = staged(lambda *arrays: [rl.group_advantages(*arrays, eps=0.0)])
    got = host(run(*map(rl.ENGINE.from_numpy, arrays))[0])
    assert_close(got if by == "rows" else got.reshape(4, -1).T, standard(plain, 1)[0], dtype)


def test_whatever_whitens_survives_an_outlier():
    rl, x = rlnn_torch, torch.tensor([[1.0], [2.0], [3.0], [1e20]])
    trajectory = rl.Trajectory(x, group_ids=torch.zeros(4, dtype=int))
    for got in (
        rl.whiten(x),
        rl.masked_gae(x, x * 0, x > 0).advantages,
        rl.reinforce_pp_advantages(x).advantages,
        rl.multi_reward_advantages(x[None], weights=[1e25], ddof=0),
        rl.GroupAdvantage(ddof=0)(trajectory).advantages,
        rl.GroupAdvantage(scale="none", whiten=True, ddof=0)(trajectory).advantages,
    ):
        assert_close(got.ravel(), np.array([-1, -1, -1, 3]) / np.sqrt(3))


@pytest.mark.parametrize("limits", [{"high": 1e-30}, {"low": 1e25, "high": 1e30}])
def test_the_effective_sample_size_under_extreme_limits(limits):
    x = np.zeros(4, "f")
    assert rlnn_core.sampler_weights(x, x, **limits).effective_sample_size == pytest.approx(4)


@pytest.mark.parametrize("kind", ["classic-rms", "layer", "rms", "adaptive", "positional"])
def test_memory_norms_of_large_values(kind):
    norm = Norm(dim=4, num_slots=2, norm_type=kind, use_gate=False)
    held = {"weight": np.ones(4, "f"), "bias": np.zeros(4, "f")}
    if kind in ("adaptive", "positional"):
        held[STATISTIC] = np.zeros(1, "f")
    x = np.random.default_rng(0).normal(size=(3, 2, 4)) * 1e25
    assert_close(*(norm(ENGINE, held, each, True)[0] for each in (x.astype("f"), x)))
