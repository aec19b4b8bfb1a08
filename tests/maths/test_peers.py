"""Outputs and gradients recorded from other libraries."""

import inspect
import json
from types import SimpleNamespace

import numpy as np
import pytest
from folders import CASES_FOLDER

import rlnn_torch
from rlnn_core import TensorData
from rlnn_core.cli.main import main
from rlnn_core.presets import PRESETS

# JAX would compile each operation for each case's shapes.
pytestmark = pytest.mark.slow_on("jax")

CASES = json.loads((CASES_FOLDER / "peers.json").read_text())["cases"]
NOT_IN_RLNN = {
    *("verl.adv.opo", "verl.adv.gpg", "verl.adv.grpo_passk"),
    *("verl.loss.dppo_tv", "verl.loss.kl_cov", "rlax.retrace"),
}
PRESET_OF = {"google-tunix": "tunix", "stable_baselines3": "sb3"}
VERL_REDUCE = {
    "token-mean": "token_mean",
    "token-sum": "sum",
    "seq-mean-token-mean": "row_mean",
    "seq-mean-token-sum": "row_sum",
    "seq-mean-token-sum-norm": "row_sum",
}


def cases(*prefixes):
    chosen = [c for c in CASES if c["id"].startswith(prefixes) and c["id"] not in NOT_IN_RLNN]
    cases.seen.update(c["id"] for c in chosen)
    return pytest.mark.parametrize("raw", chosen, ids=lambda c: c["id"])


cases.seen = set()


@pytest.fixture
def case(raw, rl, native):
    """The inputs and options as attributes, with the peer's preset."""
    preset = rl.preset(PRESET_OF.get(raw["peer"], raw["peer"]))
    assert preset.version == raw["version"]
    arrays = {k: native(x) if isinstance(x, list) else x for k, x in raw["inputs"].items()}
    rest = {key: raw.get(key) for key in ("id", "outputs", "gradient", "options")}
    return SimpleNamespace(**arrays, **rest, preset=preset)


def same(got, expected, mask=1.0):
    valid = np.asarray(TensorData(mask))
    np.testing.assert_allclose(TensorData(got), np.array(expected) * valid, rtol=1e-5, atol=1e-6)


def same_loss(rl, fn, x, value, gradient):
    loss, got = rl.value_and_grad(fn, x)
    same(loss.value, value)
    same(got, gradient)
    return loss.metrics


@cases("verl.gae", "verl.reinforce_plus_plus", "verl.remax")
def test_verl_along_time(rl, case):
    if case.id == "verl.gae":
        estimator = rl.TokenGAE(**{**case.preset["masked_gae"], **case.options})
    elif case.id == "verl.remax":
        estimator = rl.ReMax()
    else:
        estimator = rl.ReinforcePlusPlus(
            **{**case.preset["reinforce_pp_advantages"], **case.options}
        )
    fields = {"values": "values", "baselines": "reward_baselines", "mask": "response_mask"}
    fields = {name: getattr(case, theirs, None) for name, theirs in fields.items()}
    estimate = estimator(rl.Trajectory(case.token_level_rewards, **fields))
    for name, got in estimate._asdict().items():
        same(got, case.outputs[name], case.response_mask)


@cases("verl.adv.")
def test_verl_groups(rl, case):
    variant = {
        "grpo": {},
        "dr_grpo": {"scale": "none"},
        "rloo": {"scale": "none", "baseline": "leave_one_out"},
        "reinforce_plus_plus_baseline": {"scale": "none", "whiten": True},
    }[case.id.split(".")[-1]]
    trajectory = rl.Trajectory(
        case.token_level_rewards, mask=case.response_mask, group_ids=case.index
    )
    estimator = rl.GroupAdvantage(**case.preset["group_advantages"], **variant)
    same(estimator(trajectory).advantages, case.outputs["advantages"])


@cases("verl.loss.")
def test_verl_policy_losses(rl, case):
    name, options = case.id.split(".")[-1], case.options
    low, high = options.get("clip_ratio_low", 0), options.get("clip_ratio_high", 0)
    settings = {"reduce": VERL_REDUCE[options["loss_agg_mode"]]}
    vanilla = rl.SurrogateLoss(rl.RatioClip(low, clip_eps_high=high, dual_clip=3.0), **settings)
    loss = {
        "gspo": rl.SurrogateLoss.gspo(clip_eps=low, clip_eps_high=high, ratio="row_token"),
        "cispo": rl.SurrogateLoss(rl.CISPO(min_ratio=1 - low, max_ratio=1 + high), **settings),
        "sapo": rl.SurrogateLoss(rl.SAPO(), **settings),
        "geo_mean": rl.SurrogateLoss.gmpo(clip_eps=low, clip_eps_high=high),
        "gpg": rl.SurrogateLoss(rl.Reinforce(), **settings),
    }.get(name, vanilla)
    weights = getattr(case, "rollout_is_weights", None)
    metrics = same_loss(
        rl,
        lambda x: loss(x, case.old_log_prob, case.advantages, case.response_mask, weights=weights),
        case.log_prob,
        case.outputs["loss"],
        case.gradient["log_prob"],
    )
    share = case.outputs.get("actor/pg_clipfrac", 0)
    if name == "geo_mean":  # Here alone, verl also counts tokens that keep their gradient.
        share = np.mean(
            np.array(case.gradient["log_prob"])[TensorData(case.response_mask).numpy() == 1] == 0
        )
    same(metrics["clip_fraction"], share)


@cases("verl.value_loss")
def test_verl_value_loss(rl, case):
    settings = {**case.preset["clipped_value_loss"], "clip_eps": case.options["cliprange_value"]}
    metrics = same_loss(
        rl,
        lambda x: rl.ClippedValueLoss(**settings)(x, case.values, case.returns, case.response_mask),
        case.vpreds,
        case.outputs["loss"],
        case.gradient["vpreds"],
    )
    same(metrics["clip_fraction"], case.outputs["clipfrac"])


@cases("verl.kl")
@pytest.mark.parametrize("estimator", ["k1", "k2", "k3"])
def test_verl_kl(rl, case, estimator):
    settings = (
        case.preset["reference_kl_penalty"] if estimator == "k3" else {"estimator": estimator}
    )

    def kl(x, reduce="sum"):
        return rl.reference_kl_penalty(x, case.ref_logprob, **{**settings, "reduce": reduce})

    same(kl(case.logprob, "none"), case.outputs[estimator])
    same(rl.value_and_grad(kl, case.logprob)[1], case.gradient["logprob"][estimator])


@cases("verl.agg")
@pytest.mark.parametrize("mode", VERL_REDUCE)
def test_verl_aggregation(rl, case, mode):
    settings = {"reduce": VERL_REDUCE[mode]}
    if mode.endswith("norm"):
        rows = rl.loss_denominator(case.loss_mask, reduce="row_sum")
        settings["denominator"] = rows * case.loss_mask.shape[-1]
    same_loss(
        rl,
        lambda x: rl.aggregate(x, case.loss_mask, **settings),
        case.loss_mat,
        case.outputs[mode],
        case.gradient["loss_mat"][mode],
    )


@cases("verl.rollout_is")
def test_verl_sampler_weights(rl, case):
    variants = {
        "token:2.0": {},
        "sequence:2.0": {"level": "row"},
        "token:0.7_2.0": {"low": 0.7, "outside": "zero"},
    }
    for name, variant in variants.items():
        settings = {**case.preset["sampler_weights"], **variant}
        got = rl.sampler_weights(case.log_ratio, case.log_ratio * 0, case.response_mask, **settings)
        same(got.weights, case.outputs[name])


@cases("rlax.truncated", "rlax.lambda", "rlax.n_step", "rlax.vtrace")
def test_rlax_along_time(rl, case):
    steps = {"terminated": case.discount_t == 0, "gamma": 0.9}
    lam = {"lam": case.options.get("lambda_")}
    if "vtrace" in case.id:
        settings = {**case.preset["vtrace"], **lam, "rho_max": case.options["clip_rho_threshold"]}
        log_ratios = rl.ENGINE.xp.log(case.rho_tm1)
        got = rl.vtrace(case.r_t, case.v_tm1, case.v_t, log_ratios, **steps, **settings)
        same(got.returns - case.v_tm1, case.outputs["errors"])
        same(got.advantages, case.outputs["pg_advantage"])
        return
    if "n_step" in case.id:
        got = rl.n_step_returns(case.r_t, case.v_t, **steps, **case.options)
    elif "lambda" in case.id:
        got = rl.lambda_returns(case.r_t, case.v_t, **steps, **lam)
    else:
        got = rl.gae(case.r_t, case.values[:-1], case.values[1:], **steps, **lam).advantages
    same(got, case.outputs["value"])


@cases("rlax.clipped")
def test_rlax_clipped_loss(rl, case):
    def loss(ratios):
        log_ratios = rl.ENGINE.xp.log(ratios)
        return rl.policy_loss(log_ratios, ratios * 0, case.adv_t, **case.preset["policy_loss"])

    gradient = case.gradient["prob_ratios_t"]
    same_loss(rl, loss, case.prob_ratios_t, case.outputs["value"], gradient)


def one_step(case, native):
    return native(case.r_t), {"terminated": native(False), "gamma": case.discount_t}


@cases("rlax.q_learning", "rlax.double_q")
def test_rlax_q_learning(rl, native, case):
    reward, step = one_step(case, native)
    if "double" in case.id:
        step["selector_q_values"] = case.q_t_selector
    target = rl.q_learning_target(
        reward, getattr(case, "q_t_value", getattr(case, "q_t", 0)), **step
    )
    same(target - case.q_tm1[case.a_tm1], case.outputs["value"])
    _, gradient = rl.value_and_grad(
        lambda q: rl.squared_value_loss(q[case.a_tm1], target), case.q_tm1
    )
    same(gradient, case.gradient["q_tm1"])


@cases("rlax.quantile")
def test_rlax_quantiles(rl, native, host, case):
    reward, step = one_step(case, native)
    best = int(host(case.dist_q_t_selector).mean(axis=0).argmax())
    target = rl.quantile_target(reward, case.dist_q_t[:, best], **step)
    same_loss(
        rl,
        lambda q: rl.quantile_value_loss(
            q[:, case.a_tm1], target, delta=case.options["huber_param"]
        ),
        case.dist_q_tm1,
        case.outputs["value"],
        case.gradient["dist_q_tm1"],
    )


@cases("rlax.categorical")
def test_rlax_categorical(rl, native, host, case):
    reward, step = one_step(case, native)
    masses = np.exp(host(case.q_logits_t))
    best = int((masses @ host(case.q_atoms_t) / masses.sum(axis=1)).argmax())
    target = rl.categorical_target(reward, case.q_logits_t[best], v_min=-2, v_max=2, **step)
    same_loss(
        rl,
        lambda logits: rl.categorical_value_loss(logits[case.a_tm1], target),
        case.q_logits_tm1,
        case.outputs["value"],
        case.gradient["q_logits_tm1"],
    )


@cases("sb3.")
def test_sb3(rl, case):
    xp = rl.ENGINE.xp
    got = rl.gae(
        case.rewards,
        case.values,
        xp.concat([case.values[1:], case.last_values[None]]),
        terminated=xp.concat([case.episode_starts[1:], case.dones[None]]),
        **{**case.preset["gae"], "gamma": case.options["gamma"], "lam": case.options["gae_lambda"]},
    )
    same(got.advantages, case.outputs["advantages"])
    same(got.returns, case.outputs["returns"])


@cases("grpo.")
def test_a_whole_grpo_batch_through_its_preset(rl, case):
    grouped = case.rewards.reshape(-1, case.group_size)
    advantages = rl.group_advantages(grouped, **case.preset["group_advantages"]).reshape(-1)
    same(advantages, case.outputs["advantages"])
    settings = {**case.preset["policy_loss"], "advantages_per": "row"}
    if "beta" in case.options:
        settings["kl_coef"] = case.options["beta"]
    if "cispo" in case.id:
        settings["surrogate"] = rl.CISPO(**case.preset["CISPO"])
    rest = (case.old_log_prob, advantages, case.mask)
    same_loss(
        rl,
        lambda x: rl.policy_loss(x, *rest, ref_log_probs=case.ref_log_prob, **settings),
        case.log_prob,
        case.outputs["loss"],
        case.gradient["log_prob"],
    )


def test_no_case_is_forgotten():
    assert cases.seen | NOT_IN_RLNN == {case["id"] for case in CASES}


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_holds_only_real_options(name):
    for piece, options in PRESETS[name].settings.items():
        assert set(options) <= set(inspect.signature(getattr(rlnn_torch, piece)).parameters), piece


def test_two_presets_are_compared(capsys):
    assert main(["presets", "trl", "verl"]) == 0
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert rows["group_advantages.eps"] == ["0.0001", "1e-06"]
    assert "group_advantages.ddof" not in rows
    assert main(["presets", "trll"]) == 2
    assert "did you mean 'trl'" in capsys.readouterr().err
