"""Activation checkpointing for layers that write to a cache.

transformers' own turns the cache off, and with it the one pass over a group's prompt.
"""

import copy
import ctypes
import sys
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers import DynamicCache

_TRIM = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def recompute(block: torch.nn.Module) -> None:
    """Within the block's hooks, so that FSDP2's do not run again."""
    block.forward = partial(_forward, block)


def _forward(block: torch.nn.Module, *inputs: Any, **options: Any) -> Any:
    forward = partial(type(block).forward, block)
    if not torch.is_grad_enabled():
        return forward(*inputs, **options)
    caches = [x for x in (*inputs, *options.values()) if isinstance(x, DynamicCache)]
    before = _snapshot(caches[0]) if caches else None

    def without(x: object) -> object:
        return DynamicCache if isinstance(x, DynamicCache) else x

    def run(*inputs: object, **options: object) -> Any:
        if _TRIM and next(block.parameters()).is_cpu:
            _TRIM(0)  # Or glibc keeps what the last block freed, between the graph's small nodes.
        # The first run fills the real cache. A replay finds it as it was, and leaves it so.
        past = caches.pop() if caches else None if before is None else _snapshot(before)
        return forward(
            *(past if x is DynamicCache else x for x in inputs),
            **{k: past if x is DynamicCache else x for k, x in options.items()},
        )

    named = {name: without(x) for name, x in options.items()}
    return checkpoint(partial(run, **named), *map(without, inputs), use_reentrant=False)


def _snapshot(past: DynamicCache) -> DynamicCache:
    """It shares the tensors, which no layer changes in place."""
    twin = copy.copy(past)
    twin.layers = list(map(copy.copy, past.layers))
    for layer in twin.layers:
        held = vars(layer)
        held |= {name: x.copy() for name, x in held.items() if isinstance(x, dict | list)}
    return twin
