"""Returns along time, and the estimators that need no recursion of values."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlnn_conformance.inputs.strategies import Case, Draw, without
from rlnn_conformance.oracle import returns as oracle
from rlnn_conformance.spec import Spec, traits
from rlnn_conformance.specs.adapters import on_trajectory
from rlnn_conformance.specs.advantages import DISCOUNTS, ESTIMATE, FAMILY, along_axis, episode_flags

_OVER_STEPS = traits("mask", "episodes", "scan", "empty")
_OVER_TOKENS = traits("mask", "scan", "empty")
_MOST_LOG_GROWTH = 20.0


def _steps(draw: Draw, *names: str) -> Case:
    shape = draw.shape()
    arrays = {k: draw.log_ratios(shape) if k == "log_ratios" else draw.reals(shape) for k in names}
    return {**arrays, **episode_flags(draw, shape)}


def _n_step(draw: Draw, *more: str) -> Case:
    return {**_steps(draw, "rewards", *more, "next_values"), "n": draw.setting("n", 1, 2, 3, 4, 7)}


def _vtrace(draw: Draw) -> Case:
    case = {
        **_steps(draw, "rewards", "values", "next_values", "log_ratios"),
        **draw.options(lam=DISCOUNTS, rho_max=(1.5,), c_max=(0.75,), pg_rho_max=(2.0,)),
    }
    # Traces above 1 compound, and over a long episode the right answer would leave float32.
    traces = np.cumsum(np.minimum(case["log_ratios"], np.log(case.get("c_max", 1.0))), axis=-1)
    if (traces - np.minimum.accumulate(np.minimum(traces, 0), axis=-1) > _MOST_LOG_GROWTH).any():
        case["log_ratios"] = -np.abs(case["log_ratios"])
    return case


def _tokens(draw: Draw, **options: Any) -> Case:
    shape = draw.shape()
    return {
        "token_rewards": draw.reals(shape),
        **draw.maybe(mask=draw.mask(shape)),
        **draw.options(**options),
    }


def _remax(draw: Draw) -> Case:
    case = _tokens(draw)
    return {**case, "baselines": draw.reals(case["token_rewards"].shape[:-1])}


def _shaped(draw: Draw) -> Case:
    case = _tokens(draw, estimator=("k1", "k2", "k3"))
    log_probs = draw.log_probs(case["token_rewards"].shape)
    arrays = {"log_probs": log_probs, "ref_log_probs": draw.near(log_probs)}
    return {**arrays, "kl_coef": draw.setting("kl_coef", 0.25), **case}


def _overlong(draw: Draw) -> Case:
    limit = draw.setting("limit", 4, 8, 13)
    return {
        "lengths": draw.integers(draw.shape(), limit + limit // 2 + 2),
        "limit": limit,
        "buffer": 1 + draw.below(limit),
        **draw.options(coef=(0.25,), capped=(False,)),
    }


_VTRACE = Spec(
    "vtrace",
    FAMILY,
    along_axis(_vtrace),
    oracle.vtrace,
    ESTIMATE,
    traits=_OVER_STEPS,
    log_ratio="log_ratios",
)
_REINFORCE = Spec(
    "reinforce_pp_advantages",
    FAMILY,
    lambda draw: _tokens(draw, gamma=DISCOUNTS, ddof=(0, 1)),
    oracle.reinforce_pp_advantages,
    ESTIMATE,
    traits=_OVER_TOKENS,
)
_REMAX = Spec(
    "remax_advantages", FAMILY, _remax, oracle.remax_advantages, ESTIMATE, traits=_OVER_TOKENS
)

SPECS = (
    Spec(
        "lambda_returns",
        FAMILY,
        along_axis(
            lambda draw: _steps(draw, "rewards", "next_values") | draw.options(lam=DISCOUNTS)
        ),
        oracle.lambda_returns,
        ("returns",),
        traits=_OVER_STEPS,
        shows_nan=("rewards",),
    ),
    Spec(
        "n_step_returns",
        FAMILY,
        along_axis(_n_step),
        oracle.n_step_returns,
        ("returns",),
        traits=_OVER_STEPS,
        shows_nan=("rewards",),
    ),
    Spec(
        "NStep",
        FAMILY,
        without(lambda draw: _n_step(draw, "values"), "axis"),
        oracle.n_step_estimate,
        ESTIMATE,
        traits=_OVER_STEPS,
        shows_nan=("rewards", "values"),
        as_function=on_trajectory,
    ),
    _VTRACE,
    replace(_VTRACE, name="VTrace", draw=without(_vtrace, "axis"), as_function=on_trajectory),
    Spec(
        "rewards_to_go",
        FAMILY,
        lambda draw: _tokens(draw, gamma=DISCOUNTS),
        oracle.rewards_to_go,
        ("returns",),
        traits=_OVER_TOKENS,
    ),
    _REINFORCE,
    replace(_REINFORCE, name="ReinforcePlusPlus", as_function=on_trajectory),
    _REMAX,
    replace(_REMAX, name="ReMax", as_function=on_trajectory),
    Spec(
        "kl_shaped_rewards",
        FAMILY,
        _shaped,
        oracle.kl_shaped_rewards,
        ("rewards",),
        traits=traits("mask", "empty"),
        log_ratio="log_probs",
    ),
    Spec(
        "overlong_penalty",
        FAMILY,
        _overlong,
        oracle.overlong_penalty,
        ("penalties",),
        traits=traits("empty"),
    ),
)
