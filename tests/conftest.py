from functools import cache
from importlib import import_module

import numpy as np
import pytest

BACKENDS = ["torch", "jax", "mlx"]


@pytest.fixture(params=BACKENDS)
def rl(request):
    return import_module(f"rlnn_{request.param}")


@pytest.fixture
def native(rl):
    """Makes the backend's arrays from lists or NumPy arrays, with floats as float32."""

    def make(data):
        array = np.asarray(data)
        return rl.ENGINE.from_numpy(array.astype("f") if array.dtype.kind == "f" else array)

    return make


@pytest.fixture
def host(rl):
    return rl.ENGINE.to_numpy


@pytest.fixture
def compiled(rl):
    """The framework's own compiler, on whole pytrees."""
    if rl.ENGINE.name == "torch":
        import torch

        torch.compiler.reset()
        return lambda fn: torch.compile(fn, fullgraph=True, backend="aot_eager")
    return rl.ENGINE.compile


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random model of one family, written once."""
    from tiny_models import write_model

    return cache(lambda family="llama": write_model(tmp_path_factory.mktemp(family), family))
