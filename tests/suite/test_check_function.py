"""`check_function`, on functions as their authors would write them."""

import json
import math
from dataclasses import dataclass

import pytest
import torch

import rlnn_torch as rl
from rlnn_conformance import check_function
from rlnn_conformance.specs import SPECS


def textbook_gae(r, v, next_v, *, terminated, truncated, gamma=0.99, lam=0.95, leak=False):
    with torch.no_grad():
        advantages, last = torch.zeros_like(r), 0
        for t in reversed(range(r.shape[-1])):
            alive = 1 - terminated[:, t]
            going = alive if leak else alive * (1 - truncated[:, t])
            last = r[:, t] + gamma * alive * next_v[:, t] - v[:, t] + gamma * lam * going * last
            advantages[:, t] = last
        return advantages, advantages + v


def leaky_gae(r, v, next_v, *, terminated, truncated, gamma=0.99, lam=0.95):
    return textbook_gae(
        r, v, next_v, terminated=terminated, truncated=truncated, gamma=gamma, lam=lam, leak=True
    )


def check(fn, spec, **options):
    return check_function(fn, spec, engine="torch", **{"examples": 6, **options})


def failed(report):
    return {result.check.partition(".")[2] for result in report.failures}


@pytest.mark.slow
def test_a_textbook_loop_passes_with_advice():
    report = check(textbook_gae, "gae")
    assert report.ok, report
    assert "gae.mismatched_shapes_are_refused" in {result.check for result in report.warnings}
    assert "It takes no mask, so it was tested without." in report.notes
    assert "Its next_v was given rlnn's next_values." in report.notes
    assert "Its leak matches nothing of rlnn's, and was never set." in report.notes
    assert "0/1 floats" in str(report)
    assert not check(textbook_gae, "gae", strict=True).ok


def test_a_failure_is_explained_and_its_snippet_reproduces_it():
    report = check(leaky_gae, "gae", select="values_match_oracle")
    (failure,) = report.failures
    for words in ("Promise: Outputs have", "truncated = [[", "Got:", "Expected:", "No known conv"):
        assert words in str(report)
    assert "rewards = [[0.0, 0.0, 0.0]]" in failure.message  # Shrunk to one row.
    with pytest.raises(AssertionError) as caught:
        exec(failure.snippet, {"fn": leaky_gae})
    assert str(caught.value) == failure.message
    assert json.loads(report.to_json())["ok"] is False


@pytest.mark.parametrize("name", SPECS)
@pytest.mark.slow
def test_rlnns_own_pass_as_foreign_with_every_option(name):
    own = getattr(rl, name)
    report = check(
        own if isinstance(own, type) else lambda *a, **k: own(*a, **k),
        name,
        examples=3,
        strict=True,
    )
    assert report.ok, report
    assert not any("takes no" in note for note in report.notes)


@pytest.mark.parametrize(
    ("fn", "spec", "conventions", "preset"),
    [
        (lambda x, mask=None: rl.whiten(x, mask, ddof=1), "whiten", ("ddof=1",), "verl"),
        (
            lambda rewards, ids: rl.group_advantages(rewards, ids, ddof=0, eps=1e-4),
            "group_advantages",
            ("ddof=0", "eps=1e-4"),
            "mlx-lm-lora",
        ),
        (
            lambda v, y, mask: 2 * rl.squared_value_loss(v, y, mask),
            "squared_value_loss",
            ("no_half",),
            "sb3",
        ),
        (
            lambda a, b, c, mask=None: rl.ppo_policy_loss(a, b, c, mask, reduce="row_mean"),
            "ppo_policy_loss",
            ("row_mean",),
            "tunix",
        ),
    ],
)
@pytest.mark.slow
def test_a_convention_is_named_and_can_be_declared(fn, spec, conventions, preset):
    report = check(fn, spec, select="values_match_oracle")
    assert (report.ok, report.conventions) == (False, conventions)
    assert preset in report.notes[-1]
    for declared in (conventions, preset):
        assert check(fn, spec, convention=declared).ok


def test_outputs_under_the_mask_may_be_declared_free():
    def to_go(rewards, mask, gamma=1.0):
        return rl.rewards_to_go(rewards, mask, gamma=gamma) + (mask == 0)

    assert check(to_go, "rewards_to_go").conventions == ("unmasked_outputs",)
    assert check(to_go, "rewards_to_go", convention="unmasked_outputs").ok


def test_faults_that_only_a_gradient_or_an_edge_shows():
    def ppo(log_probs, old_log_probs, advantages, mask, clip_eps=0.2):
        ratio = torch.exp(log_probs - old_log_probs)
        gains = torch.minimum(
            ratio * advantages, ratio.clamp(1 - clip_eps, 1 + clip_eps) * advantages
        )
        return -(gains * mask).sum() / mask.sum()

    report = check(ppo, "ppo_policy_loss")
    assert failed(report) >= {"nothing_counted_gives_zeros", "counts_of_zero_and_one_in_gradients"}
    assert {each.cause for each in report.failures} == {"it gives NaN or inf for an empty mask"}


@dataclass
class OwnGAE:
    gamma: float = 0.99
    lam: float = 0.95
    requires = ("values", "next_values", "terminated")

    def __call__(self, trajectory):
        return rl.GAE(self.gamma, self.lam)(trajectory)


class PlainTuner:
    def __init__(self, lr=0.1, sign=1):
        self.log_alpha, self.sign = torch.zeros((), requires_grad=True), sign
        self.adam = torch.optim.Adam([self.log_alpha], lr)

    def alpha(self):
        return math.exp(self.log_alpha.item())

    def update(self, log_probs, target_entropy):
        loss = -self.sign * self.log_alpha.exp() * (log_probs + target_entropy).mean()
        if loss.isfinite():
            self.adam.zero_grad()
            loss.backward()
            self.adam.step()
        return loss.item()


@pytest.mark.slow
def test_classes_and_instances_are_held_to_the_formula():
    for given, spec in [
        (OwnGAE, "GAE"),
        (OwnGAE(0.5, 0.25), "GAE"),
        (rl.ClippedPolicyLoss(0.1), "ClippedPolicyLoss"),
        (PlainTuner, "EntropyTuner"),
    ]:
        report = check(given, spec)
        assert report.ok, report
    assert not check(lambda trajectory: rl.GAE(0.5)(trajectory), "GAE").ok


@pytest.mark.parametrize(
    ("protocol", "sound", "unsound"),
    [
        ("AdvantageEstimator", rl.GroupAdvantage(), lambda t: rl.GAE()(t._replace(mask=None))),
        (
            "PolicyLoss",
            rl.SurrogateLoss.gspo(),
            lambda a, b, c, m: rl.Loss(rl.aggregate(a * c), {}),
        ),
        ("ValueLoss", rl.HuberValueLoss(), lambda v, o, r, m: rl.HuberValueLoss()(v, o, r)),
        ("EntropyTuner", PlainTuner(), PlainTuner(sign=-1)),
    ],
)
@pytest.mark.slow
def test_a_protocol_is_checked_whatever_the_formula(protocol, sound, unsound):
    assert check(sound, protocol).ok
    assert not check(unsound, protocol).ok


@pytest.mark.parametrize(
    ("fn", "spec", "options", "words"),
    [
        (textbook_gae, "gea", {}, "did you mean 'gae'"),
        (lambda r, v, nv, dones: 0, "gae", {}, "nothing matches terminated, dones"),
        (textbook_gae, "gae", {"convention": "ddof=1"}, "'ddof', which gae does not have"),
        (textbook_gae, "gae", {"convention": "vrel"}, "did you mean 'verl'"),
        (textbook_gae, "gae", {"names": {"lam": "lambda"}}, "names maps"),
        (lambda x: x.mean(), "aggregate", {"convention": {"reduce": "rowmean"}}, "reduce cannot"),
        (OwnGAE, "AdvantageEstimator", {}, "pass an instance"),
        (3, "gae", {}, "fn must be"),
    ],
)
def test_bad_input(fn, spec, options, words):
    with pytest.raises(rl.RlnnError, match=words):
        check(fn, spec, **options)


@pytest.mark.slow
def test_renamed_reordered_and_redefaulted_parameters_are_exercised():
    def like_verl(old_log_prob, log_prob, advantages, response_mask, clip_ratio=0.3):
        return rl.ppo_policy_loss(log_prob, old_log_prob, advantages, response_mask, clip_ratio), {}

    def without_mask(logp, old, adv, eps=0.2):
        return rl.ppo_policy_loss(logp, old, adv, None, eps)

    def ignores_lambda(r, v, nv, terminations, decay=0.95):
        return rl.gae(r, v, nv, terminated=terminations).advantages

    assert check(like_verl, "ppo_policy_loss").ok
    assert check(without_mask, "ppo_policy_loss").ok
    assert check(ignores_lambda, "gae").ok
    assert not check(ignores_lambda, "gae", names={"lam": "decay"}).ok


@pytest.mark.filterwarnings("ignore:std")
@pytest.mark.slow
def test_an_edge_does_not_hide_a_convention():
    def like_trl(r):
        return (r - r.mean(1, keepdim=True)) / (r.std(1, keepdim=True, correction=0) + 1e-4)

    def like_sb3(x):
        return (x - x.mean()) / (x.std() + 1e-8)

    def row_mean(x, mask):
        return (torch.where(mask, x, 0).sum(1) / mask.sum(1).clamp(min=1)).mean()

    assert check(like_trl, "group_advantages").conventions == ("ddof=0", "eps=1e-4")
    assert check(like_sb3, "whiten").conventions == ("ddof=1", "eps_on_std")
    assert check(row_mean, "aggregate").conventions == ("row_mean_with_empty_rows",)
    assert check(row_mean, "aggregate", convention="mlx-lm-lora").ok


@pytest.mark.slow
def test_following_the_advice_passes():
    def time_first(r, v, nv, *, terminated, truncated, mask):
        return rl.gae(r, v, nv, terminated=terminated, truncated=truncated, mask=mask, axis=0)

    def summed(x, mask=None, *, denominator=None):
        return rl.aggregate(x, mask, reduce="sum", denominator=denominator)

    def trl_kl(log_probs, ref_log_probs):
        return rl.reference_kl_penalty(log_probs, ref_log_probs, estimator="k3_ratio")

    for fn, spec in [(time_first, "gae"), (summed, "aggregate"), (trl_kl, "reference_kl_penalty")]:
        found = check(fn, spec).conventions
        assert len(found) == 1
        report = check(fn, spec, convention=found)
        assert report.ok, report


def test_a_missing_reward_taken_as_zero_is_a_failure():
    report = check(lambda rewards: rl.group_advantages(rewards.nan_to_num()), "group_advantages")
    assert failed(report) == {"missing_is_not_zero"}
