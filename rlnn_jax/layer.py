"""`Runtime.layer_type`: state is a `BatchStat`."""

from typing import Any

import jax
from flax import nnx


class Layer(nnx.Module):
    def __init__(self) -> None:
        self.use_running_average = False  # The name that nnx's train() and eval() set.

    def __call__(self, *inputs: object, **options: object) -> Any:
        return self.forward(*inputs, **options)  # type: ignore[attr-defined]

    def set_view(self, use_running_average: bool | None = None) -> None:
        """For `nnx.view`."""
        if use_running_average is not None:
            self.use_running_average = use_running_average

    def declare(self, name: str, array: jax.Array, *, trains: bool) -> None:
        setattr(self, name, nnx.Param(array) if trains else nnx.BatchStat(array))

    def read_array(self, name: str) -> jax.Array:
        variable: nnx.Variable[jax.Array] = getattr(self, name)
        return variable.get_value()

    def write_array(self, name: str, array: jax.Array) -> None:
        getattr(self, name).set_value(array)

    def is_training(self) -> bool:
        return not self.use_running_average
