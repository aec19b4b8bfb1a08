"""rlnn on HIPS autograd, whose arrays are NumPy's, boxed while a gradient is being taken."""

import warnings
from importlib.metadata import version
from typing import Any

import autograd
import autograd.numpy as anp
import numpy as np
from autograd.extend import Box, defvjp, primitive
from autograd.tracer import getval

from rlnn_core import BaseEngine, backend_api


@primitive
def _astype(x: Any, dtype: Any) -> Any:
    return np.asarray(x).astype(dtype)


defvjp(_astype, lambda result, x, dtype: lambda g: _astype(g, x.dtype))


class Namespace:
    """The array API standard, from `autograd.numpy` and the few functions that it cannot trace."""

    _DIFFERENTIABLE = (
        *("abs", "exp", "expm1", "log", "logaddexp", "max", "maximum", "min", "minimum"),
        *("mean", "moveaxis", "reshape", "sqrt", "square", "stack", "sum", "tanh"),
    )

    def __getattr__(self, name: str) -> Any:
        """Everything else gives flags, indices or constants, and so needs only the values."""
        if name in self._DIFFERENTIABLE:
            return getattr(anp, name)
        member = getattr(np, name)
        if isinstance(member, type) or not callable(member):
            return member
        return lambda *args, **options: member(*map(getval, args), **options)

    def astype(self, x: Any, dtype: Any, copy: bool = True) -> Any:
        return _astype(x if np.dtype(dtype).kind == "f" else getval(x), dtype)

    def broadcast_to(self, x: Any, shape: tuple[int, ...]) -> Any:
        return x * np.ones(shape, x.dtype) if isinstance(x, Box) else np.broadcast_to(x, shape)

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        """autograd's own does not sum the gradient of a branch that was broadcast."""
        shape = np.broadcast_shapes(*(np.shape(getval(each)) for each in (condition, x, y)))
        x, y = (
            self.broadcast_to(each, shape) if isinstance(each, Box) else each for each in (x, y)
        )
        return anp.where(condition, x, y)

    def concat(self, arrays: Any, axis: int = 0) -> Any:
        return anp.concatenate(arrays, axis=axis)

    def matrix_transpose(self, x: Any) -> Any:
        return anp.swapaxes(x, -1, -2)

    def take(self, x: Any, indices: Any, axis: int = 0) -> Any:
        return x[(slice(None),) * (axis % x.ndim) + (indices,)]

    def take_along_axis(self, x: Any, indices: Any, axis: int) -> Any:
        grid = list(np.indices(indices.shape, sparse=True))
        grid[axis] = indices
        return x[tuple(grid)]


class AutogradEngine(BaseEngine):
    name = "autograd"
    xp = Namespace()

    def owns(self, value: object) -> bool:
        return isinstance(value, (Box, np.ndarray, np.generic))

    def from_numpy(self, array: Any) -> Any:
        return np.array(array)

    def to_numpy(self, array: Any) -> Any:
        return np.asarray(getval(array))

    def stop_gradient(self, array: Any) -> Any:
        return getval(array)

    def value_and_grad(self, fn: Any, x: Any) -> Any:
        outputs = []

        def scalar(x: Any) -> Any:
            value, rest = fn(x)
            outputs.append((getval(value), _unboxed(rest)))
            return value

        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Output seems independent")  # As a constant's is.
            gradient = autograd.grad(scalar)(x)
        return outputs[0], gradient

    def version(self) -> str:
        return version("autograd")


def _unboxed(tree: Any) -> Any:
    if isinstance(tree, dict):
        return {key: _unboxed(branch) for key, branch in tree.items()}
    return [_unboxed(branch) for branch in tree] if isinstance(tree, list) else getval(tree)


# This module now has ENGINE, and every other name that rlnn_torch has.
backend_api(AutogradEngine(), module=__name__)
