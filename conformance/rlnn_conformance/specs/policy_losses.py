"""Policy losses."""

from dataclasses import replace
from typing import Any

import numpy as np

from rlnn_conformance.inputs.real_draw import single
from rlnn_conformance.inputs.strategies import CHOICES, Case, Draw, without
from rlnn_conformance.oracle import policy_losses as oracle
from rlnn_conformance.oracle.balls import exactly
from rlnn_conformance.oracle.tables import Table
from rlnn_conformance.oracle.tokens import linear_log_probs
from rlnn_conformance.spec import Spec, Stated
from rlnn_conformance.specs.adapters import METRICS, as_loss, with_surrogate
from rlnn_conformance.specs.distributions import logits_and_choices
from rlnn_conformance.specs.kl import ESTIMATORS
from rlnn_conformance.specs.reductions import LOSS, masked_reduction
from rlnn_conformance.specs.tokens import from_hidden

_LEAST_LOG_PROB = -1e4
FAMILY = "PolicyLoss"
_ARRAYS = ("log_probs", "old_log_probs", "advantages")
_CLIPS = {"clip_eps": (0.1, 0.3), "clip_eps_high": (0.4,)}
_SURROGATES: dict[str, dict[str, tuple[float, ...]]] = {
    "RatioClip": {**_CLIPS, "dual_clip": (1.5,)},
    "LogRatioClip": _CLIPS,
    "CISPO": {"min_ratio": (0.8,), "max_ratio": (1.2,)},
    "SAPO": {"tau_pos": (2.0,), "tau_neg": (0.5,)},
    "Reinforce": {},
}


def _batch(draw: Draw) -> Case:
    return _around(draw, draw.log_probs(draw.shape()))


def _around(draw: Draw, log_probs: Table) -> Case:
    shape, by_row = log_probs.shape, draw.below(4) == 3
    return {
        "log_probs": log_probs,
        "old_log_probs": draw.near(log_probs),
        "advantages": draw.reals(shape[:-1] if by_row else shape),
        **masked_reduction(draw, shape),
        **({"advantages_per": "row"} if by_row else {}),
    }


def _ppo(draw: Draw) -> Case:
    return {**_batch(draw), **draw.options(**_SURROGATES["RatioClip"])}


def _decoupled(draw: Draw) -> Case:
    case = _batch(draw)
    stale = {"sampler_log_probs": draw.near(case["old_log_probs"])}
    return {**case, **stale, **draw.options(**_CLIPS, max_weight=(1.3, 2.0))}


def _any_axes(draw: Draw) -> Case:
    return _with_axes(draw, _batch(draw))


def _with_axes(draw: Draw, case: Case) -> Case:
    name = draw.choice(*_SURROGATES)
    case["surrogate"] = (name, draw.options(**_SURROGATES[name]))
    if name != "Reinforce":
        case |= draw.options(ratio=("row", "row_token"))
    if draw.below(2):
        case["weights"] = draw.weights(case["log_probs"].shape)
    if draw.below(2):
        case |= {
            "ref_log_probs": draw.near(case["log_probs"]),
            "kl_coef": draw.setting("kl_coef", 0.25),
        }
        case |= draw.options(kl_estimator=ESTIMATORS, kl_cap=(0.3,))
    return case


def _from_states(draw: Draw) -> Case:
    layer = without(from_hidden, "top_k", "top_p", "mask")(draw)
    log_probs = single(exactly(linear_log_probs)(**layer, entropy=True)[0])
    case = _with_axes(draw, _around(draw, np.maximum(log_probs, _LEAST_LOG_PROB)))
    return layer | {name: x for name, x in case.items() if name != "log_probs"}


def _call_policy_loss(fn: Any, **case: Any) -> tuple[Any, ...]:
    loss = fn(**with_surrogate(case))
    if not hasattr(loss, "metrics"):  # Someone's own may give the value alone, or a plain pair.
        return loss if isinstance(loss, tuple) else (loss,)
    return (loss.value, *(loss.metrics[name] for name in METRICS if name in loss.metrics))


def _reduced(draw: Draw, name: str) -> Case:
    shape = draw.shape()
    return {name: draw.reals(shape), **masked_reduction(draw, shape)}


def _critics(draw: Draw, case: Case) -> Case:
    shape = next(iter(case.values())).shape
    twin = draw.maybe(twin_q_values=draw.reals(shape))
    return {
        **case,
        "q_values": draw.reals(shape),
        **twin,
        "alpha": draw.setting("alpha", 0.5, 0.0, 2.0),
    }


def _discrete_sac(draw: Draw) -> Case:
    shape, count = draw.with_width(CHOICES)
    logits, _ = logits_and_choices(draw, (*shape, count))
    return _critics(draw, {"logits": logits, **masked_reduction(draw, shape)})


_ON_POLICY = {
    "log_probs": [[-1.0] * 3],
    "old_log_probs": [[-1.0] * 3],
    "advantages": [[3.0, -6.0, 0.0]],
}
_SLOPES = [[-1.0, 2.0, 0.0]]
_PPO = Spec(
    "ppo_policy_loss",
    FAMILY,
    _ppo,
    oracle.ppo_policy_loss,
    ("loss",),
    ("log_probs",),
    LOSS,
    log_ratio="log_probs",
    stated=(
        Stated("at a ratio of 1", _ON_POLICY, gradient=_SLOPES),
        Stated(
            "a ratio on a bound keeps its gradient",
            {**_ON_POLICY, "clip_eps": 0.0},
            gradient=_SLOPES,
            kink=True,
        ),
        Stated(
            "beyond the bound on log-ratios",
            {"log_probs": [[-1.0]], "old_log_probs": [[-101.0]], "advantages": [[-1.0]]},
            gradient=[[0.0]],
            kink=True,
        ),
    ),
)
_ANY = replace(
    _PPO,
    name="policy_loss",
    draw=_any_axes,
    oracle=oracle.policy_loss,
    outputs=("loss", *METRICS),
    metrics=len(METRICS),
    as_function=_call_policy_loss,
    effort=3,
    stated=tuple(
        Stated(
            f"{name} at a ratio of 1",
            {**_ON_POLICY, "surrogate": (name, settings)},
            gradient=_SLOPES,
            kink=True,
        )
        for name, settings in (
            ("RatioClip", {"clip_eps": 0.0}),
            ("LogRatioClip", {"clip_eps": 0.0}),
            ("CISPO", {"max_ratio": 1.0}),
            ("SAPO", {}),
        )
    ),
)

SPECS = (
    _PPO,
    _ANY,
    Spec(
        "linear_policy_loss",
        FAMILY,
        _from_states,
        oracle.linear_policy_loss,
        _ANY.outputs,
        ("hidden", "weight", "bias"),
        LOSS,
        as_function=_call_policy_loss,
        metrics=len(METRICS),
        layers=("weight",),
        shared=("weight", "bias"),
    ),
    replace(_ANY, name="SurrogateLoss", as_function=as_loss(_ARRAYS, METRICS), effort=1),
    replace(
        _PPO,
        name="ClippedPolicyLoss",
        oracle=oracle.clipped_policy_loss,
        outputs=_ANY.outputs,
        metrics=len(METRICS),
        as_function=as_loss(_ARRAYS, METRICS),
    ),
    replace(
        _PPO,
        name="decoupled_policy_loss",
        draw=_decoupled,
        oracle=oracle.decoupled_policy_loss,
        stated=(
            Stated(
                "a token whose weight is over the limit is dropped, and still counts",
                {**_ON_POLICY, "sampler_log_probs": [[-1.0, -3.0, -1.0]]},
                gradient=[[-1.0, 0.0, 0.0]],
            ),
        ),
    ),
    Spec(
        "reinforce_loss",
        FAMILY,
        without(_batch, "old_log_probs"),
        oracle.reinforce_loss,
        ("loss",),
        ("log_probs",),
        LOSS,
    ),
    Spec(
        "entropy_bonus",
        FAMILY,
        lambda draw: {**_reduced(draw, "entropy"), "coef": draw.setting("coef", 0.25)},
        oracle.entropy_bonus,
        ("loss",),
        ("entropy",),
        LOSS,
    ),
    Spec(
        "sac_actor_loss",
        FAMILY,
        lambda draw: _critics(draw, _reduced(draw, "log_probs")),
        oracle.sac_actor_loss,
        ("loss",),
        ("q_values", "log_probs", "twin_q_values"),
        LOSS,
        stated=(
            Stated(
                "tied critics leave the gradient with the first",
                {"log_probs": [[0.0]], "q_values": [[1.0]], "twin_q_values": [[1.0]], "alpha": 1.0},
                gradient=[[-1.0]],
                kink=True,
            ),
        ),
    ),
    Spec(
        "discrete_sac_actor_loss",
        FAMILY,
        _discrete_sac,
        oracle.discrete_sac_actor_loss,
        ("loss",),
        ("logits",),
        LOSS,
        shows_nan=("logits",),
    ),
    Spec(
        "td3_actor_loss",
        FAMILY,
        lambda draw: _reduced(draw, "q_values"),
        oracle.td3_actor_loss,
        ("loss",),
        ("q_values",),
        LOSS,
    ),
)
