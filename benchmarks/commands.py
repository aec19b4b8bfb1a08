"""Running the `rlnn` command as each backend is meant to be run."""

import os
import subprocess
import sys
from ctypes.util import find_library

BACKENDS = ["torch", "jax", "mlx"]
DEVICE = os.environ.get("DEVICE", "cpu")


def environment(backend, threads=None):
    """OpenBLAS is preloaded for MLX alone: beside Torch's own threads it does harm."""
    variables = dict(os.environ)
    if backend == "mlx" and sys.platform == "linux" and (library := find_library("openblas")):
        variables["LD_PRELOAD"] = library
    if threads is not None:
        variables["OMP_NUM_THREADS"] = str(threads)
    return variables


def rlnn(backend, *arguments, threads=None):
    flags = [] if backend is None else ["--backend", backend]
    command = [sys.executable, "-m", "rlnn_core.cli", *map(str, arguments), *flags]
    done = subprocess.run(
        command, env=environment(backend, threads), capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(f"{' '.join(command)} failed:\n{done.stderr[-2000:]}")
