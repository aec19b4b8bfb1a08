"""Recipes and bounds: each is named, fails until declared, and passes once it is."""

import pytest
import torch

import rlnn_torch as rl
from rlnn_conformance import check_function


def check(fn, spec, **options):
    return check_function(fn, spec, **{"engine": "torch", "examples": 4, **options})


def row_mean(x, mask):
    rows = (x * mask).sum(-1) / mask.sum(-1).clamp(min=1)
    return rows.sum() / mask.any(-1).sum().clamp(min=1)


def token_mean(x, mask):
    return (x * mask).sum() / mask.sum().clamp(min=1)


def clipped(ratio, adv):
    return -torch.minimum(ratio * adv, ratio.clamp(0.8, 1.2) * adv)


def gspo(logp, old_logp, adv, mask):
    log_ratio = ((logp - old_logp) * mask).sum(-1) / mask.sum(-1).clamp(min=1)
    return row_mean(clipped(log_ratio.exp()[:, None], adv), mask)


def sapo(logp, old_logp, adv, mask):
    tau = torch.where(adv > 0, 1.0, 1.05)
    return token_mean(-adv * 4 / tau * (tau * ((logp - old_logp).exp() - 1)).sigmoid(), mask)


def dr_grpo(logp, old_logp, adv, mask):
    return (clipped((logp - old_logp).exp(), adv) * mask).sum() / (len(mask) * 384)


def padded_dr_grpo(logp, old_logp, adv, mask):
    return (clipped((logp - old_logp).exp(), adv) * mask).mean()


def bounded_ratio(logp, old_logp, adv, mask):
    return token_mean(clipped((logp - old_logp).clamp(-2, 2).exp(), adv), mask)


def whitened_gae(rewards, values, next_values, terminated):
    advantages, returns = rl.gae(rewards, values, next_values, terminated=terminated)
    return rl.whiten(advantages, ddof=1, eps_on="std"), returns


def clamped_rewards(rewards, values, next_values, terminated):
    return rl.gae(rewards.clamp(-7.5, 12), values, next_values, terminated=terminated)


def clamped_whitening(x):
    return rl.whiten(x).clamp(-1.5, 1.5)


def capped_kl(log_probs, ref_log_probs, mask):
    return rl.reference_kl_penalty(log_probs, ref_log_probs, mask, cap=2.0)


def across_gaps(token_rewards, mask, gamma):
    return rl.rewards_to_go(token_rewards * mask, gamma=gamma) * mask


def guarded_cross_entropy(logits, target_probs):
    return -(target_probs * (logits.softmax(-1) + 1e-6).log()).sum(-1).mean()


def floored(x):
    return (x - x.mean()) / x.var(correction=0).clamp(min=1e-8).sqrt()


@pytest.mark.parametrize(
    ("fn", "spec", "names"),
    [
        (gspo, "ppo_policy_loss", ("gspo",)),
        (sapo, "ppo_policy_loss", ("sapo", "token_mean")),
        (dr_grpo, "ppo_policy_loss", ("dr_grpo(384)",)),
        (clamped_rewards, "gae", ("clamp(rewards, -7.5, 12)",)),
        *(
            pytest.param(*row, marks=pytest.mark.slow)
            for row in [
                (gspo, "policy_loss", ("gspo",)),
                (padded_dr_grpo, "ppo_policy_loss", ("dr_grpo",)),
                (bounded_ratio, "ppo_policy_loss", ("clamp(log_ratio, -2, 2)",)),
                (whitened_gae, "gae", ("whitened", "ddof=1", "eps_on_std")),
                (clamped_whitening, "whiten", ("clamp(result, -1.5, 1.5)",)),
                (capped_kl, "reference_kl_penalty", ("cap(token_kl, 2)",)),
                (across_gaps, "rewards_to_go", ("discounts_across_gaps",)),
                (guarded_cross_entropy, "categorical_value_loss", ("eps_in_log=1e-6",)),
                (floored, "whiten", ("eps_as_floor",)),
            ]
        ),
    ],
)
@pytest.mark.slow
def test_it_is_named_and_passes_once_declared(fn, spec, names):
    report = check(fn, spec, select="values_match_oracle", examples=12)
    assert (report.ok, report.conventions) == (False, names), report
    declared = check(fn, spec, convention=names)
    assert declared.ok, declared


@pytest.mark.slow
def test_a_declared_bound_is_held_to_its_limits():
    for wrong in ("clamp(rewards, -7.5, 13)", "cap(rewards, 12)", "clamp(values, -7.5, 12)"):
        assert not check(clamped_rewards, "gae", convention=wrong, select="values_m*").ok


@pytest.mark.parametrize(
    ("convention", "message"),
    [
        ("clamp(rewards, 1)", "low < high"),
        ("clamp(rewards, 2, 1)", "low < high"),
        ("cap(rewards, ten)", "low < high"),
        ("cap(reward, 1)", "did you mean 'rewards'"),
        ("cap(log_ratio, 1)", "bounds nothing of gae's"),
        ("gspo", "is for ppo_policy_loss"),
        ("dr_grpo(0)", "unknown convention"),
    ],
)
def test_a_bad_declaration_is_refused(convention, message):
    with pytest.raises(rl.ArgumentValueError, match=message):
        check(clamped_rewards, "gae", convention=convention)


def test_rounding_in_a_constant_group_fails_only_once_it_is_magnified():
    def centred(rewards):
        return rewards - rewards.mean(-1, keepdim=True)

    def scaled(rewards):
        return centred(rewards) / (rewards.std(-1, keepdim=True) + 1e-6)

    report = check(centred, "group_advantages", convention="dr_grpo", select="stated_values")
    assert [each.status for each in report.results] == ["warning"]
    assert not check(scaled, "group_advantages", select="stated_values").ok


@pytest.mark.filterwarnings("ignore:.*degrees of freedom")
@pytest.mark.parametrize(
    ("fn", "spec", "others", "promise"),
    [
        (lambda x: (x - x.mean()) / (x.std() + 1e-8), "whiten", ["sb3"], "no_singletons"),
        (
            lambda logits: -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1),
            "token_entropy",
            [],
            "finite_logits",
        ),
    ],
)
def test_an_edge_can_be_declared_impossible(fn, spec, others, promise):
    options = {"select": "values_match_oracle", "examples": 8}
    assert not check(fn, spec, convention=others, **options).ok
    assert check(fn, spec, convention=[*others, promise], **options).ok
    assert not check(lambda x: 2 * fn(x), spec, convention=[*others, promise], **options).ok
