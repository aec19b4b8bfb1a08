"""Activation checkpointing for mlx-lm's layers, which write to a cache."""

from typing import Any

import mlx.core as mx

from rlnn_mlx.language.cache import AttentionCache, Held, RecurrentCache


class Recomputed:
    """A mixin. Only a function's arguments get gradients, so the weights and the cache are some."""

    def __call__(self: Any, x: mx.array, *inputs: Any, **options: Any) -> Any:
        plain = super().__call__  # type: ignore[misc]
        given = (*inputs, *options.values())
        cache = next((c for c in given if isinstance(c, AttentionCache | RecurrentCache)), None)
        if cache is None or x.shape[1] == 1:  # Sampling has no backward pass.
            return plain(x, *inputs, **options)

        def run(weights: dict[str, Any], x: mx.array, held: Held) -> tuple[mx.array, Held]:
            self.update(weights)
            own = cache.holding(held)
            output = plain(
                x,
                *(own if each is cache else each for each in inputs),
                **{name: own if each is cache else each for name, each in options.items()},
            )
            return output, own.held

        weights = self.trainable_parameters()
        output, cache.held = mx.checkpoint(run)(weights, x, cache.held)
        self.update(weights)
        return output
