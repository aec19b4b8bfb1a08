"""Action distributions. Each is a NamedTuple of its parameters, and takes its noise as an input.

Noise from the caller keeps sampling pure, and the same on every backend.
"""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from rlnn_core.arguments import checks
from rlnn_core.arguments.call import Call
from rlnn_core.arguments.shortcut import shortcut
from rlnn_core.arguments.value_checks import refuse
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.maths.reductions import widen, zero_masked
from rlnn_core.maths.support import Support

_HALF_LOG_2PI = 0.5 * math.log(2 * math.pi)


class Categorical(NamedTuple, Generic[A]):
    """A choice among the last axis of `logits`, [..., choices]. A logit of −inf rules one out.

    Where the logits define no distribution, as with a NaN, `sample` and `mode` give −1.

    >>> import numpy as np
    >>> policy = Categorical(np.log([[0.25, 0.75]]))
    >>> policy.sample(np.array([0.3])), np.exp(policy.log_prob(np.array([1])))
    (array([1]), array([0.75]))
    """

    logits: A

    def log_prob(self, actions: A, *, mask: A | None = None) -> A:
        """log π(action) for integer `actions`, [...], and 0 where masked. A stray one gives NaN."""
        call = Call(logits=self.logits, actions=actions, mask=mask)
        return call.result(chosen_log_probs(call, "actions"))

    def entropy(self, *, mask: A | None = None) -> A:
        """−Σ π · log π, [...], and 0 where masked."""
        call = Call(logits=self.logits, mask=mask)
        log_probs, counted = read_logits(call)
        return call.result(
            zero_masked(call.xp, -expectation(call.xp, log_probs, log_probs), counted)
        )

    def sample(self, uniform: A) -> A:
        """The first choice whose cumulative probability exceeds `uniform`, [...], from [0, 1)."""
        if fused := shortcut("Categorical.sample", (self.logits, uniform)):
            return fused[0]  # type: ignore[no-any-return]
        call = Call(logits=self.logits, uniform=uniform)
        return call.result(inverse_cdf(call, call.engine.stop_gradient(normalized(call))))

    def mode(self) -> A:
        """The likeliest choice, the first among equals, [...]."""
        call = Call(logits=self.logits)
        call.without_last_axis("the choices")
        logits = call.engine.stop_gradient(call.variable("logits", allow="finite or -inf"))
        xp = call.xp
        defined = xp.abs(xp.max(logits, axis=-1)) < math.inf
        return call.result(xp.where(defined, xp.argmax(logits, axis=-1), -1))


class Gaussian(NamedTuple, Generic[A]):
    """Independent normals over the last axis of `mean`, [..., dimensions].

    `log_std` has the same shape, or is [dimensions] for a spread that ignores the state.

    >>> import numpy as np
    >>> Gaussian(np.array([[1.0, 2.0]]), np.zeros(2)).sample(np.array([[0.5, -1.0]]))
    array([[1.5, 1. ]])
    """

    mean: A
    log_std: A

    def log_prob(self, actions: A) -> A:
        """The log-density of `actions`, summed over dimensions. They get a gradient too."""
        call = Call(mean=self.mean, log_std=self.log_std, actions=actions)
        mean, log_std = gaussian_parameters(call)
        call.same_shape("actions")
        standardized = (call.variable("actions") - mean) * call.xp.exp(-log_std)
        densities = normal_log_density(call.xp, standardized, log_std)
        return call.result(call.xp.sum(densities, axis=-1))

    def entropy(self) -> A:
        """Σ (log σ + ½ · log 2πe), [...]."""
        call = Call(mean=self.mean, log_std=self.log_std)
        _, log_std = gaussian_parameters(call)
        return call.result(call.xp.sum(log_std + (0.5 + _HALF_LOG_2PI), axis=-1))

    def sample(self, noise: A) -> A:
        """μ + σ · noise, for standard normal `noise`. The gradient flows to both parameters."""
        call = Call(mean=self.mean, log_std=self.log_std, noise=noise)
        mean, log_std = gaussian_parameters(call)
        call.same_shape("noise")
        return call.result(mean + call.xp.exp(log_std) * call.constant("noise"))

    def mode(self) -> A:
        """The mean."""
        call = Call(mean=self.mean, log_std=self.log_std)
        return call.result(gaussian_parameters(call)[0])


def read_logits(call: Call[object], temperature: object = 1.0) -> tuple[Array, Array]:
    """The log-softmax of the call's `logits`, and its `mask`, which lacks their last axis."""
    call.has_shape("mask", call.without_last_axis("the choices"))
    counted = call.mask()
    return normalized(call, widen(counted), temperature), counted


def chosen_log_probs(
    call: Call[object], name: str, temperature: object = 1.0, support: Support | None = None
) -> Array:
    log_probs, counted = read_logits(call, temperature)
    call.has_shape(name, call.shape[:-1])
    ids = call.integers(name, counted, below=call.shape[-1])
    if support is not None:
        log_probs = within_support(call, log_probs, support, ids)
    return zero_masked(call.xp, pick(call, log_probs, ids), counted)


def within_support(
    call: Call[object], log_probs: Array, support: Support, ids: Array = None
) -> Array:
    """`log_probs`, normalised again over the tokens that `support` keeps."""
    xp, fixed = call.xp, call.engine.stop_gradient(log_probs)
    floor = support.floor(xp, fixed, None if ids is None else pick(call, fixed, ids))
    return call.engine.log_softmax(xp.where(fixed < floor[..., None], -math.inf, log_probs))


def inverse_cdf(call: Call[object], log_probs: Array) -> Array:
    """The first choice whose cumulative probability exceeds the call's `uniform`."""
    xp = call.xp
    call.has_shape("uniform", call.shape[:-1])
    cumulative = xp.cumulative_sum(xp.exp(log_probs), axis=-1)
    # Over a vocabulary the total rounds well away from 1, and the last token must not gain by it.
    total = cumulative[..., -1:]
    passed = xp.logical_and(
        cumulative <= call.constant("uniform")[..., None] * total, cumulative < total
    )
    choices = call.engine.as_index(xp.count_nonzero(passed, axis=-1))
    return xp.where(xp.isnan(total[..., 0]), -1, choices)


def normalized(call: Call[object], counted: Array = None, temperature: object = 1.0) -> Array:
    call.without_last_axis("the choices")
    logits = call.variable("logits", counted, allow="finite or -inf")
    return tempered(call, "logits", logits, temperature)


def tempered(call: Call[object], name: str, logits: Array, temperature: object) -> Array:
    """The log-softmax of `logits` / `temperature`, which an error calls `name`."""
    if call.checking:
        best = call.engine.to_numpy(call.engine.stop_gradient(logits)).max(axis=-1)
        refuse(name, best, best == -math.inf, "above -inf for at least one choice")
    temperature = call.setting("temperature", temperature, checks.POSITIVE)
    plain = checks.is_exactly(temperature, 1.0)
    return call.engine.log_softmax(logits if plain else logits / temperature)


def pick(call: Call[object], table: Array, ids: Array) -> Array:
    """table[..., id]. An id out of range gives NaN: frameworks wrap, clamp or misread it."""
    xp = call.xp
    inside = xp.logical_and(ids >= 0, ids < table.shape[-1])
    safe = call.engine.stop_gradient(xp.where(inside, ids, 0))
    return xp.where(inside, xp.take_along_axis(table, safe[..., None], axis=-1)[..., 0], math.nan)


def expectation(xp: Namespace, log_probs: Array, x: Array) -> Array:
    """Σ π · x. Where π is 0, x may be infinite or large enough to overflow the gradient."""
    probs = xp.exp(log_probs)
    return xp.sum(probs * xp.where(probs == 0, 0.0, x), axis=-1)


def gaussian_parameters(call: Call[object]) -> tuple[Array, Array]:
    call.needs_axis("the action's dimensions")
    if call.shape_of("log_std") != tuple(call.shape[-1:]):
        call.same_shape("log_std")
    return call.variable("mean"), call.xp.broadcast_to(call.variable("log_std"), call.shape)


def normal_log_density(xp: Namespace, standardized: Array, log_std: Array) -> Array:
    """At the point (x − μ) / σ."""
    return -0.5 * xp.square(standardized) - log_std - _HALF_LOG_2PI
