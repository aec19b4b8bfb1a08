"""The oracle's answer on both sides of each size at which rlnn changes its way of working."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import rlnn_torch
from rlnn_conformance.running.backend import find, subject_of
from rlnn_conformance.running.compare import expect_outputs
from rlnn_conformance.specs import SPECS
from rlnn_core.engine.cpu_kernels import choices, estimators, groups
from rlnn_core.engine.cpu_kernels.lanes import LANES
from rlnn_core.engine.cpu_kernels.scans import TILE
from rlnn_core.engine.cpu_kernels.threads import side_by_side
from rlnn_core.engine.registry import preferring
from rlnn_jax import xp as jax_xp
from rlnn_mlx import xp as mlx_xp
from rlnn_torch.kernels import cpu


def around(*sizes):
    return [size + step for size in sizes for step in (-1, 0, 1)]


def reals(shape, *names):
    rng = np.random.default_rng(0)
    return {name: rng.standard_normal(shape, "f").astype(float) for name in names}


def flags(shape, share, seed=1):
    return np.random.default_rng(seed).random(shape) < share


@pytest.fixture
def served_by_a_kernel(monkeypatch):
    """Holds a call to the oracle, and tells which route it took."""
    backend, served = find("numpy"), []
    fused = backend.engine.fused

    def noting(*arguments):
        served.append(fused(*arguments))
        return served[-1]

    monkeypatch.setattr(backend.engine, "fused", noting)

    def check(name, **case):
        subject = subject_of(backend, SPECS[name])
        served.clear()
        with preferring(backend.engine):
            expect_outputs(subject, case, subject.run(case))
        return any(outputs is not None for outputs in served)

    return check


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize("length", around(LANES, TILE // 2, TILE, 2 * TILE))
def test_scans_at_the_edges_of_lanes_and_tiles(served_by_a_kernel, rows, length):
    shape = rows, length
    ends = {"terminated": flags(shape, 0.002), "truncated": flags(shape, 0.002, seed=2)}
    steps = {**reals(shape, "rewards", "values", "next_values", "log_ratios"), "gamma": 0.999}
    assert served_by_a_kernel("vtrace", **steps, **ends)
    del steps["values"], steps["log_ratios"]
    assert served_by_a_kernel("n_step_returns", **steps, **ends, n=5)
    tokens = {**reals(shape, "token_rewards", "values"), "mask": flags(shape, 0.8)}
    for whiten in (False, True):
        assert served_by_a_kernel("masked_gae", **tokens, lam=0.999, whiten=whiten)


@pytest.mark.parametrize("n", around(estimators._LONGEST_WINDOW))
def test_the_longest_window(served_by_a_kernel, n):
    shape = 2, TILE + 7
    case = {**reals(shape, "rewards", "next_values"), "terminated": flags(shape, 0.01), "n": n}
    assert served_by_a_kernel("n_step_returns", **case) == (n <= estimators._LONGEST_WINDOW)


@pytest.mark.parametrize("size", [2, 17])
@pytest.mark.parametrize("count", around(groups._ROWS, 2 * groups._ROWS))
def test_a_tile_of_groups(served_by_a_kernel, count, size):
    assert served_by_a_kernel("group_advantages", **reals((count, size), "rewards"))


@pytest.mark.parametrize("count", around(choices._MOST_LOGITS))
def test_the_most_logits_to_sample_from(served_by_a_kernel, count):
    case = {**reals((1, count), "logits"), "actions": np.array([0]), "uniform": np.array([0.75])}
    assert served_by_a_kernel("Categorical", **case) == (count <= choices._MOST_LOGITS)


@pytest.mark.parametrize("length", around(mlx_xp._SUM_BLOCK, mlx_xp._SUM_BLOCK**2))
def test_blocks_of_a_sum_on_mlx(length):
    subject, shape = subject_of(find("mlx"), SPECS["aggregate"]), (2, length)
    for reduce in ("token_mean", "row_mean"):
        case = {**reals(shape, "x"), "mask": flags(shape, 0.9), "reduce": reduce}
        expect_outputs(subject, case, subject.run(case))


@pytest.mark.parametrize("step", [-jax_xp._FOLD, 0, 1, jax_xp._FOLD])
def test_folded_counts_on_jax(step):
    count = find("jax").engine.compile(jax_xp.count_nonzero)
    for share in (0.5, 1.0):
        mask = flags((1, jax_xp._FEWEST_FOLDED + step), share)
        assert count(mask) == mask.sum()


@pytest.mark.parametrize("shape", [(7, 2**17 + 1), (2**15 + 1, 33), (1, 2**20)])
def test_gae_on_several_threads_is_that_of_one(shape, monkeypatch):
    rng = np.random.default_rng(0)
    reals = [torch.from_numpy(rng.standard_normal(shape, "f")) for _ in range(3)]
    ends = {k: torch.from_numpy(rng.random(shape) < 0.01) for k in ("terminated", "truncated")}

    def on(threads):
        monkeypatch.setattr(cpu, "get_num_threads", lambda: threads)
        return rlnn_torch.gae(*reals, **ends)

    parts = []
    monkeypatch.setattr(cpu, "side_by_side", lambda *x: parts.append(x[1]) or side_by_side(*x))
    torch.testing.assert_close(on(3), on(1))
    assert list(map(len, parts)) == ([3] if shape[0] > 1 else [])
    reals[0][-1, -1], ends["terminated"][-1, -2] = float("nan"), True
    spoilt = on(3).advantages.isnan()
    assert spoilt.nonzero().tolist() == [[shape[0] - 1, shape[1] - 1]]


def test_the_tanh_kernel_has_torchs_edges_and_derivatives(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    x = torch.linspace(-12, 12, 8000).reshape(100, 80).T.requires_grad_()
    found = []
    for tanh in (rlnn_torch.ENGINE.tanh, torch.tanh):
        (first,) = torch.autograd.grad((y := tanh(x)).square().sum(), x, create_graph=True)
        found.append([y, first, *torch.autograd.grad(first.sum(), x)])
    assert "Known" in found[0][0].grad_fn.name()
    torch.testing.assert_close(*found, rtol=0, atol=2e-6)
    edges = torch.tensor([np.nan, np.inf, -np.inf, 0, 1e-40, -3e38]).repeat(1000)
    torch.testing.assert_close(
        rlnn_torch.ENGINE.tanh(edges), edges.tanh(), rtol=0, atol=0, equal_nan=True
    )


def test_parts_run_here_once_the_pool_has_shut_down(monkeypatch):
    with ThreadPoolExecutor() as pool:
        monkeypatch.setattr("rlnn_core.engine.cpu_kernels.threads._pool", lambda _: pool)
    assert side_by_side(pow, [(2, 1), (2, 2), (2, 3)]) == [2, 4, 8]
