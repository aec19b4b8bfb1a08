"""Every route through the scan gives the oracle's answer."""

import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from plain_loops import advantages as oracle
from torch.fx.experimental.proxy_tensor import make_fx

import rlnn_core
from rlnn_core import BaseEngine
from rlnn_core.engine.cpu_kernels import host_engine
from rlnn_jax.kernels import scans as jax_scans
from rlnn_torch.kernels import cpu as torch_kernels


def problem(shape, ends):
    rng = np.random.default_rng(0)
    arrays = {name: rng.standard_normal(shape) for name in ("rewards", "values", "next_values")}
    return {**arrays, **{name: rng.random(shape) < ends for name in ("terminated", "truncated")}}


@pytest.mark.parametrize("ends", [0.0, 0.004, 0.3])
@pytest.mark.parametrize(
    ("shape", "axis"),
    [((1,), 0), ((2500,), 0), ((33, 257), 1), ((5, 256), 1), ((9000, 1), 1), ((301, 33), 1)]
    + [((4, 7, 9), axis) for axis in (0, 1, -1)],
)
def test_the_kernel_at_the_edges_of_its_lanes_and_tiles(shape, axis, ends):
    case = problem(shape, ends)
    got = rlnn_core.gae(**case, axis=axis)
    np.testing.assert_allclose(got, oracle.gae(**case, axis=axis), atol=1e-12)


def test_without_numba_the_default_serves(rl, native, host, monkeypatch):
    monkeypatch.setattr(host_engine, "catalogue", lambda: None)
    monkeypatch.setattr(torch_kernels, "_kernel", lambda: None)
    case = problem((2, 37), 0.05)
    got = rl.gae(**{name: native(x) for name, x in case.items()})
    np.testing.assert_allclose([host(x) for x in got], oracle.gae(**case), atol=1e-5)


@pytest.mark.parametrize("shape", [(1,), (8, 128), (2, 3, 5), (130, 256)])
def test_torch_on_both_sides_of_its_path_for_small_tensors(shape):
    case = problem(shape, 0.1)
    tensors = {k: torch.tensor(x if x.dtype == bool else x.astype("f")) for k, x in case.items()}
    tensors["values"].requires_grad_()
    got = rlnn_core.gae(**tensors)
    np.testing.assert_allclose([x.numpy() for x in got], oracle.gae(**case), atol=1e-5)


def test_eager_cpu_arrays_take_the_kernel(rl, native):
    arrays = [native(x) for x in problem((2, 3), 0.1).values()]
    assert rl.ENGINE.fused("gae", arrays, (0.9, 0.9, 1)) is not None


@pytest.mark.parametrize(
    "scan",
    [
        rlnn_core.load_backend("numpy").reverse_scan,
        lambda x, decay: BaseEngine.reverse_scan(rlnn_core.load_backend("numpy"), x, decay),
        lambda x, decay: jax_scans.sequential(jnp.asarray(x), jnp.asarray(decay)),
        lambda x, decay: jax_scans.parallel(jnp.asarray(x), jnp.asarray(decay)),
    ],
    ids=["numba", "doubling", "jax-sequential", "jax-parallel"],
)
def test_nothing_crosses_a_cut(scan):
    x = np.array([[1, 2, 4, np.nan, 1]], "f")
    decay = np.array([[0.5, 0.25, 0, np.nan, 1]], "f")
    np.testing.assert_array_equal(scan(x, decay), [[2.5, 3, 4, np.nan, 1]])


SAFETY = """
import multiprocessing, sys
from concurrent.futures import ThreadPoolExecutor
import numpy as np, psutil
import rlnn_core

def total(seed):
    x = np.random.default_rng(seed).standard_normal((64, 512), "f")
    return float(rlnn_core.gae(x, x, x, terminated=x > 2).advantages.sum())

with ThreadPoolExecutor(4) as pool:  # They race to load the kernel, too.
    threaded = list(pool.map(total, range(16)))
threads = psutil.Process().num_threads()
assert threaded == list(map(total, range(16))) and psutil.Process().num_threads() <= threads
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(total, range(16)) == threaded
assert rlnn_core.__file__.startswith(sys.argv[1])
assert "rlnn_core.engine.cpu_kernels.scans" in sys.modules
"""


@pytest.mark.slow
def test_kernels_serve_threads_and_forks_with_nowhere_to_keep_a_cache(tmp_path):
    source, unwanted = Path(rlnn_core.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, tmp_path / "rlnn_core", ignore=unwanted)
    blocked = tmp_path / "rlnn_core/engine/cpu_kernels/__pycache__"
    blocked.touch()  # A file in a folder's place stops even root.
    variables = {**os.environ, "XDG_CACHE_HOME": str(blocked), "HOME": str(blocked)}
    del variables["NUMBA_CACHE_DIR"]
    command = [sys.executable, "-c", SAFETY, tmp_path]
    subprocess.run(command, cwd=tmp_path, env=variables, check=True, timeout=120)
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
@pytest.mark.parametrize("at", [0, 1023, 2999])
def test_no_kernel_lets_a_bad_value_past_the_checks(at, bad):
    case = {k: x.astype("f") for k, x in problem((3, 1000), 0.0).items()}
    case["log_ratios"], case["mask"] = case["values"] / 2, case["terminated"] + 1
    steps = ("rewards", "values", "next_values")
    for function, positional, named in (
        (rlnn_core.gae, steps, ("terminated", "truncated")),
        (rlnn_core.vtrace, (*steps, "log_ratios"), ("terminated", "truncated")),
        (partial(rlnn_core.n_step_returns, n=3), steps[::2], ("terminated", "truncated")),
        (rlnn_core.masked_gae, (*steps[:2], "mask"), ()),
    ):
        for name in (*positional, *named):
            given = {k: rlnn_core.TensorData(x) for k, x in case.items()}
            given[name].numpy().flat[at] = bad
            with pytest.raises(rlnn_core.ArgumentValueError, match=f"{name} holds {bad}"):
                function(*(given[k] for k in positional), **{k: given[k] for k in named})


def test_gae_under_jit_takes_the_kernel_but_exports_without_it():
    case = {k: x.astype("f") if x.dtype != bool else x for k, x in problem((3, 70), 0.05).items()}
    case["terminated"][1, 40], case["rewards"][1, 41] = True, np.nan
    jitted = jax.jit(lambda case: tuple(rlnn_core.gae(**case)))
    assert "rlnn_gae" in jitted.lower(case).as_text()
    for run in (jitted, jax.jit(jax.vmap(jitted)), jax.export.export(jitted)(case).call):
        np.testing.assert_allclose(run(case), oracle.gae(**case), atol=1e-5)


@pytest.mark.parametrize(
    "fn",
    [
        rlnn_core.group_advantages,
        rlnn_core.whiten,
        lambda x: rlnn_core.gae(x, x, x, terminated=x > 1)[0],
    ],
)
def test_no_kernel_goes_behind_a_torch_transform(fn):
    x, other = torch.randn(2, 3, 9, generator=torch.Generator().manual_seed(0))
    torch.testing.assert_close(torch.func.functionalize(fn)(x), fn(x))
    for early in (False, True):
        torch.testing.assert_close(make_fx(lambda x: fn(x), pre_dispatch=early)(other)(x), fn(x))
    torch.testing.assert_close(torch.func.grad(lambda w: (fn(x) * w).sum())(other), fn(x))


def test_a_constant_group_is_zero_under_any_eps():
    assert not rlnn_core.group_advantages(np.ones((1, 3), "f"), eps=1e-40).any()


FIRST_CALLS = """
import os
import numpy as np, torch
import rlnn_torch

x = np.random.default_rng(0).uniform(0.1, 2, 2100).astype("f")  # Enough for two threads.
for name in ["exp", "log", "sqrt", "tanh"] * 40:
    if not os.fork():
        torch.set_num_threads(2)
        got = getattr(torch, name)(torch.from_numpy(x)).numpy()
        os._exit(int(abs(got / getattr(np, name)(x.astype(float)) - 1).max() > 1e-6))
    assert os.wait()[1] == 0, name
"""


@pytest.mark.slow
def test_a_first_threaded_call_on_torch_is_accurate():
    unlimited = {k: x for k, x in os.environ.items() if not k.endswith("_NUM_THREADS")}
    subprocess.run([sys.executable, "-c", FIRST_CALLS], env=unlimited, check=True, timeout=300)
