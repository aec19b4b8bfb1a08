"""Between plain tensors and transformers' caches, some of which write in place."""

from collections.abc import Sequence
from functools import cache
from typing import Any, TypeAlias

import torch
from torch.nn.functional import pad
from transformers import DynamicCache
from transformers.cache_utils import DynamicLayer

from rlnn_core.language.sampling.caches import growth

Layers: TypeAlias = list[tuple[torch.Tensor, ...]]
"""Each layer's keys and values, or else its convolution's last inputs and any recurrent state."""


def as_cache(layers: Layers, recurrent: Sequence[bool], filled: int) -> DynamicCache:
    """Sliding layers keep every key too, and their masks do the rest."""
    past = DynamicCache()
    for index in range(max(len(layers), len(recurrent))):
        held = layers[index] if layers else ()
        if recurrent and recurrent[index]:
            past.layers.append(_recurrent_layer()(held, filled))
            continue
        past.layers.append(layer := DynamicLayer())
        if held:  # Not through `update`, which would copy them.
            layer.lazy_initialization(*held)
            layer.keys, layer.values = held
    return past


class _RoomyLayer(DynamicLayer):  # type: ignore[misc, unused-ignore]
    """Its tensors are views of `buffers`, which have room for more tokens."""

    def __init__(self, buffers: tuple[torch.Tensor, ...], filled: int) -> None:
        super().__init__()
        self.buffers, self.is_initialized = buffers, True
        self.dtype, self.device = buffers[0].dtype, buffers[0].device
        self.keys, self.values = (x[:, :, :filled] for x in buffers)

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        end = (filled := self.keys.shape[2]) + keys.shape[2]
        if end > self.buffers[0].shape[2]:
            room = end - filled + growth(end)
            self.buffers = tuple(pad(x, (0, 0, 0, room)) for x in (self.keys, self.values))
        for buffer, new in zip(self.buffers, (keys, values), strict=True):
            buffer[:, :, filled:end] = new
        self.keys, self.values = (x[:, :, :end] for x in self.buffers)
        return self.keys, self.values

    def held(self) -> tuple[torch.Tensor, ...]:
        return self.buffers


def as_roomy_cache(layers: Layers, filled: int) -> DynamicCache:
    """It writes in place."""
    past = DynamicCache()
    past.layers = [_RoomyLayer(held, filled) for held in layers]
    return past


def as_layers(past: DynamicCache) -> Layers:
    return [(x.keys, x.values) if type(x) is DynamicLayer else x.held() for x in past.layers]


@cache
def _recurrent_layer() -> Any:
    """Made on first use, since the first releases of transformers 5 lack its base."""
    from transformers.cache_utils import LinearAttentionLayer

    class RecurrentLayer(LinearAttentionLayer):  # type: ignore[misc, unused-ignore]
        """Replaces its states where its base overwrites them, so that gradients flow through."""

        def __init__(self, held: tuple[torch.Tensor, ...], filled: int) -> None:
            super().__init__()
            self._filled = filled
            self.record_past = True  # Or a single token's step writes into the convolution's state.
            self.has_previous_state[0] = bool(held)
            self.conv_states[0], self.recurrent_states[0] = (*held, None, None)[:2]

        def get_seq_length(self) -> int:
            return self._filled

        def update_conv_state(
            self, inputs: torch.Tensor, state_idx: int = 0, *, conv_kernel_size: int, **_: object
        ) -> torch.Tensor:
            if (before := self.conv_states[0]) is not None:
                inputs = torch.cat([before, inputs], dim=-1)
            self.conv_states[0] = inputs[..., -conv_kernel_size:].clone()
            return inputs

        def update_recurrent_state(
            self, state: torch.Tensor, *_: int, **__: object
        ) -> torch.Tensor:
            self.recurrent_states[0] = state
            return state

        def held(self) -> tuple[torch.Tensor, ...]:
            return tuple(
                x for x in (self.conv_states[0], self.recurrent_states[0]) if x is not None
            )

    return RecurrentLayer
