"""The five network protocols, over modules that are each one matrix.

`w` holds the matrices by module. A loss returns its metrics, the minimised one as `loss`.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from rlnn_conformance.oracle import distributions, policy_losses, value_losses
from rlnn_conformance.oracle.balls import exactly
from rlnn_conformance.oracle.tables import Table, clamp, fill

Tables: TypeAlias = dict[str, Table]
CLIP_EPS, VALUE_COEF, ENTROPY_COEF, MAX_GRAD_NORM, ALPHA = 0.125, 0.75, 0.25, 0.25, 0.375
_STEP = 1e-6


def linear(weight: Table, *inputs: Table) -> Table:
    x = np.concatenate(inputs, axis=1)
    return fill((len(x), len(weight)), None, lambda at: math.fsum(x[at[0]] * weight[at[1]]))


def actor_critic(w: Tables, b: Tables) -> Tables:
    head, uniform = linear(w["actor"], b["observations"]), b["rewards"] * 0
    if b["actions"].ndim == 1:
        log_probs, entropy, *_ = exactly(distributions.categorical)(head, b["actions"], uniform)
    else:
        mean, log_std = np.hsplit(head, 2)
        log_probs, entropy, *_ = exactly(distributions.gaussian)(
            mean, log_std, b["actions"], b["noise"]
        )
    values = linear(w["critic"], b["observations"])[:, 0]
    return {"log_probs": log_probs, "entropy": entropy, "values": values, "value": values}


def ppo_loss(w: Tables, b: Tables) -> dict[str, Any]:
    now = actor_critic(w, b)
    arrays = {"log_probs": now["log_probs"], "old_log_probs": b["old_log_probs"]}
    policy, clip_fraction, approx_kl, _ = exactly(policy_losses.clipped_policy_loss)(
        **arrays, advantages=b["advantages"], clip_eps=CLIP_EPS
    )
    value = exactly(value_losses.clipped_value_loss)(
        values=now["values"], old_values=b["old_values"], returns=b["rewards"], clip_eps=CLIP_EPS
    )
    entropy = math.fsum(now["entropy"]) / len(now["entropy"])
    return {
        "loss": policy + VALUE_COEF * value - ENTROPY_COEF * entropy,
        "policy_loss": policy,
        "value_loss": value,
        "entropy": entropy,
        "approx_kl": approx_kl,
        "clip_fraction": clip_fraction,
    }


def q_function(w: Tables, b: Tables) -> Tables:
    table = linear(w["q"], b["observations"])
    chosen = fill(b["actions"].shape, None, lambda at: table[at[0], b["actions"][at]])
    return {"q_values": table, "q_value_at": chosen}


def td_loss(w: Tables, b: Tables) -> dict[str, Any]:
    chosen = q_function(w, b)["q_value_at"]
    loss = exactly(value_losses.squared_value_loss)(chosen, b["rewards"], 1.0, weights=b["weights"])
    return {"loss": loss, "td_errors": chosen - b["rewards"]}


def twin_q(w: Tables, b: Tables) -> Tables:
    first, second = (linear(w[q], b["observations"], b["actions"])[:, 0] for q in ("q1", "q2"))
    return {"q_value": first, "q1": first, "q2": second}


def twin_loss(w: Tables, b: Tables) -> dict[str, Any]:
    q = twin_q(w, b)
    one, two = (
        exactly(value_losses.squared_value_loss)(q[k], b["rewards"], 1.0) for k in ("q1", "q2")
    )
    return {"loss": one + two, "q1_loss": one, "q2_loss": two, "critic_loss": (one + two) / 2}


def stochastic_policy(w: Tables, b: Tables) -> Tables:
    mean, raw = np.hsplit(linear(w["actor"], b["observations"]), 2)
    log_std = fill(raw.shape, None, lambda at: clamp(raw[at], -20, 2))
    _, actions, log_probs, mode = exactly(distributions.tanh_gaussian)(
        mean, log_std, b["noise"], mean
    )
    return {"actions": actions, "log_probs": log_probs, "deterministic_action": mode}


def sac_loss(w: Tables, b: Tables) -> dict[str, Any]:
    drawn = stochastic_policy(w, b)
    q = twin_q(w, {**b, "actions": drawn["actions"]})
    loss = exactly(policy_losses.sac_actor_loss)(
        drawn["log_probs"], q["q1"], ALPHA, twin_q_values=q["q2"]
    )
    return {"loss": loss, "actor_loss": loss}


def deterministic_policy(w: Tables, b: Tables) -> Tables:
    head = linear(w["actor"], b["observations"])
    return {"act": fill(head.shape, None, lambda at: math.tanh(head[at]))}


def td3_loss(w: Tables, b: Tables) -> dict[str, Any]:
    q = twin_q(w, {**b, "actions": deterministic_policy(w, b)["act"]})
    loss = exactly(policy_losses.td3_actor_loss)(q["q1"])
    return {"loss": loss, "actor_loss": loss}


def slopes(loss: Callable[[Tables], Any], w: Tables, trained: tuple[str, ...]) -> list[list[float]]:
    """The differences of `loss` to the left and to the right, for each trained weight in turn."""
    sides: list[list[float]] = [[], []]
    centre = loss(w)
    for name in trained:
        for at in np.ndindex(*w[name].shape):
            for side, step in zip(sides, (-_STEP, _STEP), strict=True):
                moved = w[name].copy()
                moved[at] += step
                side.append(float(loss({**w, name: moved}) - centre) / step)
    return sides
