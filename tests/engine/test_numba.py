"""The kernels' cache follows their source, and they need none of numba's internals."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import rlnn_core
from rlnn_core.engine.cpu_kernels import catalogue, compiling, host_engine

DRAW = """
import numpy as np
from rlnn_core.engine.cpu_kernels import choices
print(choices.sample(np.zeros((1, 2), "f"), np.zeros(1, "f")) is not None)
"""


@pytest.mark.slow
def test_the_cache_serves_until_a_helper_in_another_file_changes(tmp_path):
    source, unwanted = Path(rlnn_core.__file__).parent, shutil.ignore_patterns("__pycache__")
    shutil.copytree(source, tmp_path / "rlnn_core", ignore=unwanted)
    variables = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}

    def is_served():
        command = [sys.executable, "-c", DRAW]
        return subprocess.check_output(command, cwd=tmp_path, env=variables).strip() == b"True"

    def kept():
        return {x: x.stat().st_mtime_ns for x in tmp_path.rglob("*.nbc")}

    assert is_served()
    first = kept()
    assert first
    assert is_served()
    assert kept() == first
    helpers = tmp_path / "rlnn_core/engine/cpu_kernels/elementwise.py"
    helpers.write_text(helpers.read_text().replace("return x - x != 0", "return True"))
    assert not is_served()


def every_kernel():
    rng = np.random.default_rng(0)
    x, y, z, w = rng.standard_normal((4, 3, 19), "f")
    x.flags.writeable = False
    ends, column, actions = y > 1, y[:, 0], np.array([0, 5, 18])
    calls = {
        "gae": (x, y, z, ends, ends, 0.9, 0.8, -1),
        "masked_gae": (x, y, ~ends, 0.9, 0.8, True, 1, 1e-8),
        "vtrace": (x, y, z, w, ends, ends, 0.9, 0.8, 1.0, 1.0, 1.0, 20.0),
        "n_step_returns": (x, y, ends, ends, 0.9, 3),
        "group_advantages": (x, True, True, 1, 1e-6),
        "Categorical.sample": (x, rng.random(3, "f")),
        "tanh": (x,),
        "whiten": (x, 1, 1e-8),
        "ppo_loss": (x, x < 9, actions, column < 9, *[column] * 5, 0.2, 0.2, 0.5, 0.01, 20.0),
        "gaussian_ppo_loss": (x, y, z, column < 9, *[column] * 5, 0.2, 0.2, 0.5, 0.01, 20.0),
    }
    outputs = [out for name, kernel in catalogue.FUSED.items() for out in kernel(*calls[name])]
    pair = np.empty((2, *x.shape), "f")
    addresses = (each.ctypes.data for each in (x, y, z, ends, ends, *pair))
    assert catalogue.gae_at_addresses()(*addresses, 0.9, 0.72, 19, x.size)
    return [*outputs, pair, catalogue.reverse_scan(x, y)]


def test_without_entry_points_the_dispatchers_give_the_same_values(monkeypatch, request):
    expected, keep, called = every_kernel(), compiling.kept_on_disk, set()

    def hidden(jit, kernel):
        dispatcher = keep(jit, kernel)
        return lambda *arguments: called.add(kernel) or dispatcher(*arguments)

    monkeypatch.setattr(compiling, "kept_on_disk", hidden)
    compiling.compiled.cache_clear()
    request.addfinalizer(compiling.compiled.cache_clear)
    np.testing.assert_equal(every_kernel(), expected)
    assert len(called) == len(catalogue.FUSED) + 2


@pytest.mark.parametrize("registry", [None, SimpleNamespace()], ids=["gone", "changed"])
def test_preloading_is_skipped_without_numbas_registry(monkeypatch, registry):
    monkeypatch.setitem(sys.modules, "numba.core.registry", registry)
    host_engine.preload()
