"""`Runtime.layer_type`: state is a buffer."""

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
