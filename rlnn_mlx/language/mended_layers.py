"""Layers, and mixins for mlx-lm's own, that compute what transformers computes."""

from functools import cache
from typing import Any

import mlx.core as mx
from mlx.nn.layers.activations import gelu_approx
from mlx.nn.layers.base import Module

from rlnn_core.language.model.rotary import Rotation
from rlnn_mlx.language.cache import AttentionCache


def mix_in(layer: Module, mixin: type) -> None:
    """Changes what a layer computes. Wrapping it would change the names of its weights."""
    layer.__class__ = _mixed(mixin, type(layer))


@cache
def _mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


class FrozenPadding:
    padding: int

    def __call__(self, token_ids: mx.array) -> mx.array:
        x = super().__call__(token_ids)  # type: ignore[misc]
        return mx.where(mx.equal(token_ids, self.padding)[..., None], mx.stop_gradient(x), x)


class Rotary(Module):
    def __init__(self, turn: Rotation, traditional: bool) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._periods = 1 / mx.array(turn.frequencies, mx.float32)
        self._magnitude, self._traditional = turn.magnitude, traditional

    def __call__(self, x: mx.array, offset: mx.array | int = 0) -> mx.array:
        turned = 2 * len(self._periods)
        if self._magnitude != 1:
            x = x * mx.where(mx.arange(x.shape[-1]) < turned, self._magnitude, 1).astype(x.dtype)
        return mx.fast.rope(
            x,
            turned,
            traditional=self._traditional,
            base=None,
            scale=1.0,
            offset=offset,
            freqs=self._periods,
        )


class OwnMask:
    """mlx-lm gives every layer of most families one mask, with no window."""

    def __call__(self: Any, x: mx.array, mask: Any = None, cache: Any = None) -> Any:
        if isinstance(cache, AttentionCache):
            mask = cache.make_mask(x.shape[1], self.gemma2, self.window)
            if self.gemma2 and mask.ndim == 4 and self.self_attn.repeats > 1:
                mask = mask[:, None]  # Its scores have an axis for each key's group of queries.
        return super().__call__(x, mask, cache)  # type: ignore[misc]


class Differentiable:
    """Outside training, mlx-lm's recurrence is a Metal kernel with no gradient."""

    training = True


class TanhGated:
    """mlx-lm takes the exact GELU where these families were trained with its approximation."""

    def __call__(self: Any, x: mx.array) -> Any:
        return self.down_proj(gelu_approx(self.gate_proj(x)) * self.up_proj(x))


class TanhPlain:
    def __call__(self: Any, x: mx.array) -> Any:
        return self.c_proj(gelu_approx(self.c_fc(x)))


class ExactEmbeddingScale:
    """mlx-lm rounds Gemma 3's √features to bfloat16 in every dtype."""

    def __call__(self: Any, inputs: mx.array, cache: Any = None, given: Any = None) -> Any:
        embedded = self.embed_tokens(inputs) if given is None else given
        exact = self.args.hidden_size**0.5
        if embedded.dtype == mx.float32:
            embedded = embedded * (exact / mx.array(exact, mx.bfloat16).astype(mx.float32))
        return super().__call__(inputs, cache, embedded)  # type: ignore[misc]
