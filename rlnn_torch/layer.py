"""`Runtime.layer_type`: state is a buffer."""

from collections.abc import Mapping
from typing import Any

import torch


class Layer(torch.nn.Module):
    def declare(self, name: str, array: torch.Tensor, *, trains: bool) -> None:
        if hasattr(self, name):
            delattr(self, name)
        if trains:
            self.register_parameter(name, torch.nn.Parameter(array))
        else:
            self.register_buffer(name, array)

    def read_array(self, name: str) -> torch.Tensor:
        array: torch.Tensor = getattr(self, name)
        return array

    def write_array(self, name: str, array: torch.Tensor) -> None:
        setattr(self, name, array)

    def is_training(self) -> bool:
        return self.training

    def __getstate__(self) -> dict[str, object]:
        """A copy cannot take a buffer's gradient history along."""
        buffers = self.named_buffers(recurse=False, remove_duplicate=False)
        own = {name: x.detach() for name, x in buffers}
        state: dict[str, Any] = super().__getstate__()  # type: ignore[no-untyped-call]
        # Only a Torch that keeps its buffers in this private table can have them replaced.
        return {**state, "_buffers": state["_buffers"] | own} if "_buffers" in state else state

    def _load_from_state_dict(  # type: ignore[override]
        self, stored: Mapping[str, object], prefix: str, *rest: Any, **options: Any
    ) -> None:
        """Into fresh buffers: a memory's batch may differ, and its tensor be another's too.

        Torch offers this method for overriding. One that stops calling it loads in its own way.
        """
        for name, held in self.named_buffers(recurse=False):
            shape = getattr(stored.get(prefix + name), "shape", held.shape)
            fits = name == "memory" and shape[:1] + shape[2:] == held.shape[:1] + held.shape[2:]
            setattr(
                self,
                name,
                held.new_empty(shape) if fits and shape != held.shape else held.detach().clone(),
            )
        super()._load_from_state_dict(stored, prefix, *rest, **options)
