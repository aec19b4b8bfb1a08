"""`Runtime.layer_type`: state is a frozen parameter, as in MLX's own BatchNorm."""

from typing import Any

import mlx.core as mx
from mlx.nn.layers.base import Module


class Layer(Module):
    def __call__(self, *inputs: object, **options: object) -> Any:
        return self.forward(*inputs, **options)

    def declare(self, name: str, array: mx.array, *, trains: bool) -> None:
        self[name] = array
        (super().unfreeze if trains else self.freeze)(keys=name, recurse=False)
        self._kept_frozen = frozenset(
            key
            for key, x in self.items()
            if Module.valid_parameter_filter(self, key, x)
            and not Module.trainable_parameter_filter(self, key, x)
        )

    def unfreeze(self, *arguments: Any, **options: Any) -> Module:
        super().unfreeze(*arguments, **options)
        return self.freeze(keys=list(self._kept_frozen), recurse=False)

    def read_array(self, name: str) -> mx.array:
        array: mx.array = self[name]
        return array

    def write_array(self, name: str, array: mx.array) -> None:
        self[name] = array

    def is_training(self) -> bool:
        return bool(self.training)
