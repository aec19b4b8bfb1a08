"""Categorical and Gaussian distributions."""

import math
from functools import cached_property

import numpy as np

from rlnn_conformance.oracle.balls import Ball, Number, Truth, exp, log, square, tanh, where
from rlnn_conformance.oracle.sums import pick, total
from rlnn_conformance.oracle.tables import Table


class Softmax:
    def __init__(self, log_probs: Ball, support: Truth | None) -> None:
        self.log_probs, self._support = log_probs, support
        """Finite, and meaningless, outside the support."""

    @cached_property
    def probs(self) -> Ball:
        return _masses(self.log_probs, self._support)

    def entropy(self) -> Ball:
        return -total(self.probs * self.log_probs, -1)

    def sample(self, uniform: Ball) -> Ball:
        """The first choice whose running share passes `uniform`, give or take close neighbours."""
        shares = np.cumsum(self.probs.value, axis=-1)
        doubt = total(self.probs, -1).radius + uniform.radius
        possible = self.probs.value + self.probs.radius > 0
        last = shares.shape[-1] - 1 - np.argmax(possible[..., ::-1], axis=-1)
        least, drawn, most = (
            np.minimum(np.sum(shares <= point[..., None], axis=-1), last)
            for point in (uniform.value - doubt, uniform.value, uniform.value + doubt)
        )
        return Ball(drawn, np.maximum(drawn - least, most - drawn), uniform.rounding)


def _masses(log_masses: Ball, support: Truth | None) -> Ball:
    return exp(log_masses) if support is None else where(support, exp(log_masses), 0.0)


def softmax(logits: Ball, temperature: float = 1.0, support: Truth | None = None) -> Softmax:
    top = logits.value.max(axis=-1, keepdims=True)
    if not (possible := logits.value != -math.inf).all():
        logits = where(possible, logits, top)
        support = (support or Truth(possible, np.zeros((), bool))) & possible
    shifted = logits - Ball(top, 0.0, logits.rounding)
    shifted = shifted if temperature == 1 else shifted / temperature
    return Softmax(shifted - log(total(_masses(shifted, support), -1, keepdims=True)), support)


def categorical(logits: Ball, actions: Table, uniform: Ball) -> tuple[Ball, Ball, Ball, Table]:
    """The log-probability of `actions`, the entropy, a sample and the mode."""
    policy, mode = softmax(logits), np.argmax(logits.value, axis=-1)
    return pick(policy.log_probs, actions), policy.entropy(), policy.sample(uniform), mode


def _normal_log_density(x: Ball, mean: Ball, log_std: Ball) -> Ball:
    return -square((x - mean) / exp(log_std)) / 2 - log_std - math.log(2 * math.pi) / 2


def gaussian(mean: Ball, log_std: Ball, actions: Ball, noise: Ball) -> tuple[Ball, ...]:
    """The log-density of `actions`, the entropy, a sample and the mode."""
    entropies = log_std.broadcast_to(mean.shape) + math.log(2 * math.pi * math.e) / 2
    log_prob = total(_normal_log_density(actions, mean, log_std), -1)
    return log_prob, total(entropies, -1), mean + exp(log_std) * noise, mean


def _log_sech_squared(u: Ball) -> Ball:
    """Even in u, so either side's formula is right, and each is taken where it cannot overflow."""
    far = where(u.value < 0, -u, u)
    return 2 * (math.log(2) - far - log(1 + exp(-2 * far)))


def tanh_gaussian(
    mean: Ball, log_std: Ball, noise: Ball, pre_tanh: Ball, low: Number = -1.0, high: Number = 1.0
) -> tuple[Ball, ...]:
    """The log-density at `pre_tanh`, a sample's action and log-density, and the mode."""
    half = (mean.beside(high) - low) / 2

    def log_density(u: Ball) -> Ball:
        return total(_normal_log_density(u, mean, log_std) - _log_sech_squared(u) - log(half), -1)

    def action(u: Ball) -> Ball:
        return half * (tanh(u) + 1) + low

    drawn = mean + exp(log_std) * noise
    return log_density(pre_tanh), action(drawn), log_density(drawn), action(mean)
