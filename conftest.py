"""What the tests and the conformance suite share: compiler caches, and the order of the work.

The caches are named in the environment, so that every worker and subprocess uses them.
"""

import gc
import os
import shutil
import subprocess
import sys
from importlib import import_module, metadata
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).parent
CACHE = Path(os.environ.get("RLNN_TEST_CACHE") or ROOT / ".cache").resolve()


def mlx_cache():
    """MLX runs g++ for each fused kernel, and nine tenths of that is parsing one header.

    g++ first looks beside the kernel's source, and ignores a precompiled header that does not fit.
    """
    folder, name = CACHE / "mlx" / metadata.version("mlx"), "mlx/backend/cpu/compiled_preamble.h"
    headers = Path(metadata.distribution("mlx").locate_file("mlx/include"))
    built = folder / f"{name}.gch"
    built.parent.mkdir(parents=True, exist_ok=True)
    if sys.platform == "linux" and shutil.which("g++") and not built.exists():
        partial = built.with_suffix(f".{os.getpid()}")
        flags = ["-std=c++17", "-O3", "-fPIC", "-w", "-I", headers, "-x", "c++-header"]
        if not subprocess.run(["g++", *flags, headers / name, "-o", partial]).returncode:
            partial.replace(built)
    return folder


def pytest_configure(config):
    variables = {
        "JAX_COMPILATION_CACHE_DIR": CACHE / "xla",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": 0,
        "NUMBA_CACHE_DIR": CACHE / "numba",
        "TORCHINDUCTOR_CACHE_DIR": CACHE / "inductor",
        "TRITON_CACHE_DIR": CACHE / "triton",
        "MYPY_CACHE_DIR": CACHE / "mypy",
        "XDG_DATA_HOME": CACHE / "data",  # For the secret that signs run folders.
        # Each core has a worker already.
        "OMP_NUM_THREADS": 1,
        "OPENBLAS_NUM_THREADS": 1,
    }
    if find_spec("mlx"):
        variables["MLX_CPU_CACHE_DIR"] = mlx_cache()
    for name, value in variables.items():
        os.environ.setdefault(name, str(value))


def pytest_collection(session):
    """XLA reads its flags once, and collecting already runs it."""
    if find_spec("jax") and not session.config.getoption("generate_code", False):
        import_module("rlnn_jax").ENGINE.tune_for_tiny_arrays()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        backend = item.callspec.params.get("rl") if hasattr(item, "callspec") else None
        costly = [name for mark in item.iter_markers("slow_on") for name in mark.args]
        if backend in costly or (item.get_closest_marker("one_backend") and backend != "torch"):
            item.add_marker(pytest.mark.slow)
        # A file's tests share compiled code and trained models, so they stay on one worker.
        if not any(map(item.get_closest_marker, ("slow", "xdist_group"))):
            item.add_marker(pytest.mark.xdist_group(item.path.stem))
    # The longest first, so that the workers finish together.
    items.sort(
        key=lambda x: (x.path.parent.name != "conformance", not x.get_closest_marker("slow"))
    )


@pytest.fixture(scope="module", autouse=True)
def _spare_the_garbage_collector():
    """Each full collection would otherwise walk three frameworks, and all that they compiled."""
    gc.collect()
    gc.freeze()


def pytest_unconfigure():
    gc.unfreeze()
