"""Formulas that no option of rlnn's gives, each made from the oracle of one that it has."""

from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from rlnn_conformance.oracle import distributions, policy_losses, reductions
from rlnn_conformance.oracle.balls import Ball, log, maximum, sqrt, square, tanh
from rlnn_conformance.oracle.sums import total
from rlnn_conformance.oracle.tables import Table, counted
from rlnn_conformance.spec import Spec

Oracle: TypeAlias = Callable[..., Any]
Variant: TypeAlias = Callable[[Oracle, Spec], Oracle]

_CLIPS = ("clip_eps", "clip_eps_high", "dual_clip")


def outputs_of(result: Any) -> tuple[Any, ...]:
    return result if isinstance(result, tuple) else (result,)


def any_surrogate(options: Mapping[str, Any], oracle: Oracle, spec: Spec) -> Oracle:
    """PPO's loss, with the `ratio` or `surrogate` that only `policy_loss` takes."""

    def loss(**case: Any) -> Any:
        clips = {name: case.pop(name) for name in _CLIPS if name in case}
        return policy_losses.policy_loss(**{"surrogate": ("RatioClip", clips), **options, **case})

    return loss


def over_a_length(length: float | None, oracle: Oracle, spec: Spec) -> Oracle:
    """Divided by `length`, or else by the padded length of a row."""

    def loss(**case: Any) -> Any:
        summed, *metrics = outputs_of(oracle(**case))
        steps = case.get("mask", case[spec.variables[0]]).shape[-1]
        return summed / (length or steps), *metrics

    return loss


def whitened(options: Mapping[str, Any], oracle: Oracle, spec: Spec) -> Oracle:
    def estimate(**case: Any) -> Any:
        advantages, returns = oracle(**case)
        return reductions.whiten(advantages, case.get("mask"), **options), returns

    return estimate


def across_gaps(oracle: Oracle, spec: Spec) -> Oracle:
    def estimate(mask: Table | None = None, **case: Any) -> Any:
        arrays = {k: reductions.masked(x, mask) for k, x in case.items() if isinstance(x, Ball)}
        every_step = np.ones(arrays["token_rewards"].shape, bool)
        raw = {"whiten": False} if spec.name == "masked_gae" else {}
        outputs = outputs_of(oracle(**case | arrays | raw, mask=every_step))
        first, *rest = (reductions.masked(x, mask) for x in outputs)
        if raw and case.get("whiten", True):
            first = reductions.whiten(first, mask, case.get("ddof", 0))
        return first, *rest

    return estimate


def eps_as_floor(oracle: Oracle, spec: Spec) -> Oracle:
    def whiten(
        x: Ball,
        mask: Table | None = None,
        ddof: int = 0,
        eps: float = 1e-8,
        eps_on: str = "variance",
    ) -> Any:
        values = x.value[counted(x.shape, mask)]
        if values.size < 2 or values.min() == values.max():
            return oracle(x=x, mask=mask, ddof=ddof, eps=eps, eps_on=eps_on)
        deviations = reductions.masked(x - reductions.aggregate(x, mask), mask)
        std = sqrt(total(square(deviations)) / (values.size - ddof))
        return reductions.masked(
            deviations / maximum(std, eps if eps_on == "std" else eps**0.5), mask
        )

    return whiten


def eps_in_log(eps: float, oracle: Oracle, spec: Spec) -> Oracle:
    def cross_entropy(logits: Ball, target_probs: Ball, weights: Any = None, **rest: Any) -> Ball:
        losses = -total(target_probs * log(distributions.softmax(logits).probs + eps), -1)
        return reductions.aggregate(losses if weights is None else losses * weights, **rest)

    def squashed(mean: Ball, log_std: Ball, noise: Ball, pre_tanh: Ball, **limits: Any) -> Any:
        half = (mean.beside(limits.get("high", 1.0)) - limits.get("low", -1.0)) / 2

        def log_density(u: Ball) -> Ball:
            slopes = half * (1 - square(tanh(u)))
            return distributions.gaussian(mean, log_std, u, noise)[0] - total(log(slopes + eps), -1)

        _, actions, _, mode = oracle(
            mean=mean, log_std=log_std, noise=noise, pre_tanh=pre_tanh, **limits
        )
        drawn = distributions.gaussian(mean, log_std, pre_tanh, noise)[2]
        return log_density(pre_tanh), actions, log_density(drawn), mode

    return squashed if spec.name == "TanhGaussian" else cross_entropy
