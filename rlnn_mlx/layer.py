"""`Runtime.layer_type`: state is a frozen parameter, as in MLX's own BatchNorm."""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module


class Layer(Module):
    def __call__(self, *inputs: Any, **options: Any) -> Any:
        return self.forward(*inputs, **options)

    def declare(self, name: str, array: mx.array, *, trains: bool) -> None:
        self[name] = array
        (self.unfreeze if trains else self.freeze)(keys=name, recurse=False)

    def read_array(self, name: str) -> Any:
        return self[name]

    def write_array(self, name: str, array: mx.array) -> None:
        self[name] = array

    def is_training(self) -> bool:
        return bool(self.training)
