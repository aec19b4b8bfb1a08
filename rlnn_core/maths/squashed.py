"""A Gaussian squashed into a box."""

from __future__ import annotations

import math
from typing import Generic, NamedTuple

from rlnn_core.arguments.call import Call
from rlnn_core.arrays import A, Array
from rlnn_core.engine.namespace import Namespace
from rlnn_core.maths.bounds import read_bounds
from rlnn_core.maths.distributions import gaussian_parameters, normal_log_density


class SquashedSample(NamedTuple, Generic[A]):
    """What `TanhGaussian.sample` returns.

    - `actions`: the sample, within the bounds.
    - `log_probs`: its log-density, summed over dimensions.
    - `pre_tanh`: the sample before tanh. Store this to score the action again: near a bound, the
      action has lost it to rounding.
    """

    actions: A
    log_probs: A
    pre_tanh: A


class TanhGaussian(NamedTuple, Generic[A]):
    """tanh of a `Gaussian`, stretched to [low, high] (Haarnoja et al. 2018).

    `mean` and `log_std` are the Gaussian's. The bounds `low` and `high` are numbers or
    [dimensions]. The log-density includes the stretch, and comes from the sample before tanh, so it
    stays right where tanh saturates.

    >>> import numpy as np
    >>> TanhGaussian(np.zeros((1, 1)), np.zeros(1), low=0.0, high=4.0).mode()
    array([[2.]])
    """

    mean: A
    log_std: A
    low: A | float = -1.0
    high: A | float = 1.0

    def sample(self, noise: A) -> SquashedSample[A]:
        """For standard normal `noise`. The gradient flows to both parameters."""
        call = Call(mean=self.mean, log_std=self.log_std, noise=noise)
        xp, (mean, log_std) = call.xp, gaussian_parameters(call)
        call.same_shape("noise")
        bounds, unit = read_bounds(call, self.low, self.high), call.constant("noise")
        pre_tanh = mean + xp.exp(log_std) * unit
        # From the noise itself: with a tiny σ, pre_tanh − mean would be mostly rounding.
        densities = normal_log_density(xp, unit, log_std)
        return SquashedSample(
            call.result(_squashed(xp, pre_tanh, *bounds)),
            call.result(_log_prob(xp, densities, pre_tanh, *bounds)),
            call.result(pre_tanh),
        )

    def log_prob_of_pre_tanh(self, pre_tanh: A) -> A:
        """The log-density of the action that `pre_tanh` gives, summed over dimensions."""
        call = Call(mean=self.mean, log_std=self.log_std, pre_tanh=pre_tanh)
        xp, (mean, log_std) = call.xp, gaussian_parameters(call)
        call.same_shape("pre_tanh")
        given = call.variable("pre_tanh")
        densities = normal_log_density(xp, (given - mean) * xp.exp(-log_std), log_std)
        return call.result(_log_prob(xp, densities, given, *read_bounds(call, self.low, self.high)))

    def mode(self) -> A:
        """The squashed mean: the greedy action."""
        call = Call(mean=self.mean, log_std=self.log_std)
        mean, _ = gaussian_parameters(call)
        return call.result(_squashed(call.xp, mean, *read_bounds(call, self.low, self.high)))


def _squashed(xp: Namespace, pre_tanh: Array, low: float | Array, high: float | Array) -> Array:
    return 0.5 * (high + low) + 0.5 * (high - low) * xp.tanh(pre_tanh)


def _log_prob(
    xp: Namespace, densities: Array, pre_tanh: Array, low: float | Array, high: float | Array
) -> Array:
    log_slope = 2.0 * (math.log(2.0) - xp.logaddexp(pre_tanh, -pre_tanh))
    log_stretch = xp.log(xp.ones_like(pre_tanh) * (0.5 * (high - low)))
    return xp.sum(densities - log_slope - log_stretch, axis=-1)
